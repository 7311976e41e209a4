"""What a failed call says about the volume."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from urllib.parse import quote

_NON_FINAL_CODES = frozenset({"CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "ABORTED"})
# gRPC reports its own failures as statuses too, and only their text tells them from a driver's. These are the texts of
# our gRPC library, and those of a Go driver's when it cannot send a reply that its handler has already made. They are
# matched from the start, because a driver may quote the same words from a call to its own back end.
_MADE_BY_GRPC = re.compile(
    r"""
    (Stream\ removed\ \()?
    ( ((CLIENT|SERVER):\ )?(Received|Sent|Decompressed)\ message\ larger\ than\ max
    | (Received\ )?RST_STREAM | GOAWAY\ received | Stream\ removed | Socket\ closed | No\ status\ received
    | Received\ http2\ header\ with\ status | received\ (initial\ |trailing\ )?metadata\ size\ exceeds
    | Deadline\ Exceeded$ | CANCELLED$ | Cancelling\ all\ calls | Channel\ closed
    | failed\ to\ connect\ to\ all | (recvmsg|sendmsg): | Connection\ reset | Broken\ pipe
    | (grpc:\ )?trying\ to\ send\ message\ larger\ than\ max | grpc:\ error\ while\ marshaling
    | Failed\ to\ serialize\ response
    )
    """,
    re.VERBOSE,
)
_SHORTEST_SECRET = 4  # Shorter values are switches such as "on", and occur in any text.
_GO_JSON = {ord(sign): f"\\u{ord(sign):04x}" for sign in "<>&"}


class NotReady(Exception):
    """The driver cannot be used yet, for the reason in the message."""


class Denied(NotReady):
    """This process may not open the socket."""


class CallFailed(Exception):
    """A call to the driver failed. `code` is the name of a gRPC status.

    If the call was not `sent`, the driver cannot have acted on it. If it was sent but not `answered`, the status was
    made on the way (a deadline, a broken stream, a reply that is too large or cannot be decoded), and says nothing
    about what the driver did.
    """

    def __init__(self, method: str, code: str, detail: str, *, sent: bool = True, answered: bool = True) -> None:
        super().__init__(f"{method} failed with {code}: {detail}")
        self.method = method
        self.code = code
        self.detail = detail
        self.sent = sent
        self.answered = sent and answered

    @property
    def final(self) -> bool:
        """Whether the driver itself said that it has finished with this call. If not, it may yet make the volume."""
        return self.answered and self.code not in _NON_FINAL_CODES


def made_by_grpc(detail: str) -> bool:
    """Whether a status comes from the gRPC library or the connection, and not from the driver's own code."""
    return _MADE_BY_GRPC.match(detail) is not None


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
