"""What may go wrong in a history, and what it means for a history to fail."""

import logging
from dataclasses import dataclass, fields

trace = logging.getLogger("simulation")


class Violation(Exception):
    """An invariant does not hold. `kind` is one of the constants below."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


LEAK = "leak"
WRONG_DELETION = "wrong deletion"
SECOND_DISK = "second disk"
NEEDLESS_RETAIN = "needless Retain"
NEEDLESS_DISK = "needless disk"
TWO_LEADERS = "two leaders"
WRONG_PLACE = "wrong place"
WRONG_VOLUME = "wrong PV"
HELD_SOURCE = "held source"
EXPOSED_SECRET = "exposed secret"
STARVATION = "starvation"
UNFINISHED = "unfinished"
COST = "cost"
EXCEPTION = "exception"


@dataclass
class Odds:
    """The chance of each fault, for each request, call or delivery."""

    crash: float = 0  # Just before or just after a write or a call.
    request_refused: float = 0
    request_slow: float = 0
    reply_lost: float = 0
    watch_lags: float = 0
    watch_breaks: float = 0
    call_slow: float = 0  # The driver works on after the sidecar's timeout.
    call_refused: float = 0  # The driver fails, and has done nothing.
    call_fails_late: float = 0  # The driver does the work, and then fails or its reply is lost.

    @classmethod
    def random(cls, rng):
        """About half the faults are off. Some bugs show only when the other faults keep out of the way."""
        most = {"crash": 0.05, "request_refused": 0.15, "request_slow": 0.1, "reply_lost": 0.15}
        chosen = [field.name for field in fields(cls) if rng.random() < 0.5]
        return cls(**{name: round(rng.random() * most.get(name, 0.5), 3) for name in chosen})
