"""When new entries are written: at once for a lone claim, and together in a burst."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

BATCH = 48  # Fewer than the workers, who wait for the write.
QUIET_SECONDS = 0.05  # Entries that are further apart than this are not part of a burst.
RETRY_SECONDS = 0.25
LONGEST_SECONDS = 0.5


class Arrival(Enum):
    FIRST_TRY = auto()
    BACKLOG = auto()  # A first try, with more waiting for a worker.
    RETRY = auto()  # It travels with others, and never makes a new claim look like part of a burst.


class Batcher:
    """Calls `flush` when the entries that have arrived should be written."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._loop = asyncio.get_running_loop()
        self._waiting = 0
        self._last_first_try = float("-inf")
        self._deadline = float("inf")
        self._quiet_at = float("inf")
        self._timer: asyncio.TimerHandle | None = None

    def add(self, arrival: Arrival) -> None:
        now = self._loop.time()
        lone = arrival is Arrival.FIRST_TRY and now - self._last_first_try > QUIET_SECONDS
        self._waiting += 1
        if arrival is not Arrival.RETRY:
            self._last_first_try = now
            self._quiet_at = now + QUIET_SECONDS if arrival is Arrival.FIRST_TRY else float("inf")
        self._deadline = min(self._deadline, now + (RETRY_SECONDS if arrival is Arrival.RETRY else LONGEST_SECONDS))
        if self._timer:
            self._timer.cancel()
        if lone or self._waiting >= BATCH:
            self._end_batch()
        else:
            self._timer = self._loop.call_at(min(self._deadline, self._quiet_at), self._end_batch)

    def _end_batch(self) -> None:
        self._waiting = 0
        self._deadline = float("inf")
        self._quiet_at = float("inf")
        self._flush()
