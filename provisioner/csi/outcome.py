"""What a failed call says about the volume."""

import re
from collections.abc import Iterable

_UNKNOWN_OUTCOME = frozenset({"CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "ABORTED"})
_SHORTEST_SECRET = 4  # Shorter values are switches such as "on", and occur in any text.


class CallFailed(Exception):
    """`code` is the name of a gRPC status. If the call was not `sent`, the driver cannot have acted on it."""

    def __init__(self, method: str, code: str, detail: str, sent: bool = True) -> None:
        super().__init__(f"{method} failed with {code}: {detail}")
        self.method, self.code, self.detail, self.sent = method, code, detail, sent

    @property
    def final(self) -> bool:
        """Whether the driver has finished with this call. If not, it may yet make the volume."""
        return self.code not in _UNKNOWN_OUTCOME


def go_spelling(code: str) -> str:
    """The status as Go prints it, which is what dashboards match."""
    return {"OK": "OK", "CANCELLED": "Canceled"}.get(code) or code.title().replace("_", "")


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Some drivers quote the request in their errors, as it is or escaped."""
    values = {secret.strip() for secret in secrets}
    forms = {form for value in values for form in (value, repr(value)[1:-1].replace('"', '\\"'), *value.splitlines())}
    hidden = sorted((form for form in forms if len(form) >= _SHORTEST_SECRET), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, hidden)), "[secret]", text) if hidden else text
