"""The limit on requests to the API server, and delays between retries."""

import asyncio
import random
from collections.abc import Iterator

from provisioner.kube.fairness import CURRENT_SHARE, FairLine

_EARLY_SECONDS = 1e-6  # A timer may fire a hair before its time.


class RateLimiter:
    """A token bucket. When it is empty, the callers' shares take turns. A rate of zero or less means no limit."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second if per_second > 0 else 0.0
        self._slack = self._interval * max(burst - 1, 0)
        self._next = float("-inf")
        self._line: FairLine[asyncio.Event] = FairLine()
        self._timer: asyncio.TimerHandle | None = None

    async def spend(self) -> None:
        """Returns when one request may be sent."""
        if not self._interval:
            return
        if not self._line and self._take_token():
            return
        granted = asyncio.Event()
        self._line.add(granted, CURRENT_SHARE.get())
        self._wake_at_next_token()
        try:
            await granted.wait()
        finally:
            self._line.discard(granted)

    def _take_token(self) -> bool:
        now = asyncio.get_running_loop().time()
        # Idle time counts towards the next request, up to a burst.
        due = max(self._next, now - self._slack)
        if due > now + _EARLY_SECONDS:
            return False
        self._next = due + self._interval
        return True

    def _wake_at_next_token(self) -> None:
        if self._line and self._timer is None:
            self._timer = asyncio.get_running_loop().call_at(self._next, self._on_token)

    def _on_token(self) -> None:
        self._timer = None
        while self._line and self._take_token() and (turn := self._line.take()):
            granted, share, _ = turn
            self._line.release(share)
            granted.set()
        self._wake_at_next_token()


def backoff(first: float = 0.8, longest: float = 30) -> Iterator[float]:
    """Doubling delays, with jitter so that many sidecars do not return to a restarted server together."""
    while True:
        yield first * random.uniform(0.75, 1)
        first = min(first * 2, longest)
