"""Keys that wait for their time, on one timer. A timer for each would take 17 MiB for 25,000 failing claims."""

import asyncio
import heapq
from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class _Delay(NamedTuple, Generic[K]):
    due: float
    serial: int  # Keys that are due together keep their order.
    key: K


class Delays(Generic[K]):
    """Calls `ended` with each key when its time has come. It holds at most two delays for each key that waits."""

    def __init__(self, ended: Callable[[K], None]) -> None:
        self._ended = ended
        self._loop = asyncio.get_running_loop()
        self._serials = count()
        self._by_key: dict[K, _Delay[K]] = {}
        self._heap: list[_Delay[K]] = []  # Those that were discarded stay in here for a while.
        self._timer: asyncio.Handle | None = None

    def __contains__(self, key: K) -> bool:
        return key in self._by_key

    def add(self, key: K, seconds: float) -> None:
        delay = self._by_key[key] = _Delay(self._loop.time() + seconds, next(self._serials), key)
        heapq.heappush(self._heap, delay)
        if self._heap[0] is delay:
            self._set_timer()

    def discard(self, key: K) -> None:
        if self._by_key.pop(key, None) and len(self._heap) > 2 * len(self._by_key):
            self._heap = sorted(self._by_key.values())
            self._set_timer()

    def clear(self) -> None:
        self._by_key.clear()
        self._heap.clear()
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(self._heap[0].due, self._end_those_due) if self._heap else None

    def _end_those_due(self) -> None:
        now = max(self._loop.time(), self._heap[0].due)  # A timer may fire a hair before its time.
        try:
            while self._heap and self._heap[0].due <= now:
                delay = heapq.heappop(self._heap)
                if self._by_key.get(delay.key) is delay:
                    del self._by_key[delay.key]
                    self._ended(delay.key)
        finally:
            self._set_timer()
