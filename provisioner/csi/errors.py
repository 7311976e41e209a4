"""What a failed call says about the volume."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from urllib.parse import quote

_UNKNOWN_OUTCOME = frozenset({"CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "ABORTED"})
_SHORTEST_SECRET = 4  # Shorter values are switches such as "on", and occur in any text.
_GO_JSON = {ord(sign): f"\\u{ord(sign):04x}" for sign in "<>&"}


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


def _spellings(value: str) -> Iterator[str]:
    yield from (value, *value.splitlines(), repr(value)[1:-1].replace('"', '\\"'), quote(value, safe=""))
    yield b64encode(value.encode()).decode()
    for only_ascii in (True, False):
        escaped = json.dumps(value, ensure_ascii=only_ascii)[1:-1]
        yield from (escaped, escaped.translate(_GO_JSON))


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Some drivers quote the request in their errors, as it is or escaped."""
    values = {value for secret in secrets for value in (secret, secret.strip()) if len(value) >= _SHORTEST_SECRET}
    forms = {form for value in values for form in _spellings(value) if len(form.strip()) >= _SHORTEST_SECRET}
    hidden = sorted(forms, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, hidden)), "[secret]", text) if hidden else text
