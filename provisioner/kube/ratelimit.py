"""Budgets for requests, and delays between retries."""

import asyncio
import random
from collections.abc import Iterator


class Budget:
    """A token bucket that serves its callers in order. A rate of zero or less means no limit."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second if per_second > 0 else 0.0
        self._slack = self._interval * max(burst - 1, 0)
        self._next = float("-inf")

    async def spend(self) -> None:
        if self._interval:
            now = asyncio.get_running_loop().time()
            turn = max(self._next, now - self._slack)
            self._next = turn + self._interval
            if turn > now:
                await asyncio.sleep(turn - now)


def backoff(first: float = 0.8, longest: float = 30) -> Iterator[float]:
    """Doubling delays, with jitter so that many sidecars do not return to a restarted server together."""
    while True:
        yield first * random.uniform(0.75, 1)
        first = min(first * 2, longest)
