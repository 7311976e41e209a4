"""The two kinds of failure whose message is written for the operator."""


class UsageError(Exception):
    """A command cannot run as it was given. It ends with this message and no traceback."""


class Refusal(Exception):
    """One object cannot be served as it stands. The message names the cause and the way out."""
