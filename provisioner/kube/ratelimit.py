"""Budgets for requests, and delays between retries."""

import asyncio
import random
from collections.abc import Iterator
from contextvars import ContextVar

RETRYING = ContextVar("retrying", default=False)


class RateLimiter:
    """A token bucket that serves its callers in order. A rate of zero or less means no limit.

    Tasks that are RETRYING take one place in the line between them, however many they are.
    """

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second if per_second > 0 else 0.0
        self._slack = self._interval * max(burst - 1, 0)
        self._next = float("-inf")
        self._retries = asyncio.Lock()

    async def spend(self) -> None:
        if not self._interval:
            return
        if RETRYING.get():
            async with self._retries:
                await self._take_turn()
        else:
            await self._take_turn()

    def spare(self, most: int) -> int:
        """How many more could be spent now without a wait."""
        if not self._interval:
            return most
        now = asyncio.get_running_loop().time()
        return max(0, min(most, int((now - self._turn(now)) // self._interval) + 1))

    def charge(self, count: int) -> None:
        self._next = self._turn(asyncio.get_running_loop().time()) + count * self._interval

    def _turn(self, now: float) -> float:
        """When the next request may go. Idle time counts towards it, up to a burst."""
        return max(self._next, now - self._slack)

    async def _take_turn(self) -> None:
        now = asyncio.get_running_loop().time()
        turn = self._turn(now)
        self._next = turn + self._interval
        if turn > now:
            await asyncio.sleep(turn - now)


def backoff(first: float = 0.8, longest: float = 30) -> Iterator[float]:
    """Doubling delays, with jitter so that many sidecars do not return to a restarted server together."""
    while True:
        yield first * random.uniform(0.75, 1)
        first = min(first * 2, longest)
