"""The two kinds of failure whose message is written for the operator."""


class UsageError(Exception):
    """A command cannot run as it was given. It ends with this message and no traceback."""


class Refusal(Exception):
    """One object cannot be served as it stands.

    `cause` says what is wrong and `remedy` what to change. Each is one or more whole sentences.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause = cause
        self.remedy = remedy
