"""When to write: at once for a lone claim, and once for many in a burst."""

import asyncio
from collections.abc import Callable

BATCH = 48  # Fewer than the workers, who wait for the write.
QUIET_SECONDS = 0.05  # Entries further apart than this are lone.
PATIENT_SECONDS = 0.25
LONGEST_SECONDS = 0.5
STRIKE_SECONDS = 1.0


class Pacer:
    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._waiting = 0
        self._last_arrival = float("-inf")
        self._latest = self._quiet = float("inf")
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = float("inf")

    def entry(self, patient: bool, more_to_come: bool) -> None:
        """A retry is `patient`: it travels with others, and never makes a new claim look like part of a burst."""
        now = asyncio.get_running_loop().time()
        self._waiting += 1
        lone = not patient and not more_to_come and now - self._last_arrival > QUIET_SECONDS
        if not patient:
            self._last_arrival = now
            self._quiet = float("inf") if more_to_come else now + QUIET_SECONDS
        if lone or self._waiting >= BATCH:
            self.now()
        else:
            self._within(PATIENT_SECONDS if patient else LONGEST_SECONDS)

    def remove(self) -> None:
        """Strikes travel with the next entries, if those come in time."""
        self._within(STRIKE_SECONDS)

    def now(self) -> None:
        self._waiting, self._latest, self._quiet = 0, float("inf"), float("inf")
        self._flush()

    def _within(self, seconds: float) -> None:
        self._latest = min(self._latest, asyncio.get_running_loop().time() + seconds)
        self._arm()

    def _arm(self) -> None:
        due = min(self._latest, self._quiet)
        if due < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = asyncio.get_running_loop().call_at(due, self._ring), due

    def _ring(self) -> None:
        rang_for, self._timer, self._timer_at = self._timer_at, None, float("inf")
        if min(self._latest, self._quiet) <= rang_for:
            self.now()
        else:
            self._arm()
