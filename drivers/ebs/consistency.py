"""Tools for an API whose reads lag behind its writes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from grpc import StatusCode

from ..spec import Status

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    # The longest that one call waits for a state, or for another call.
    wait: float = 60.0
    # How long a write is assumed to stay hidden from reads, at most.
    lag: float = 30.0
    first_poll: float = 0.5
    slowest_poll: float = 3.0

    def polls(self, seconds: float) -> Iterator[None]:
        """Yield at once, then at growing intervals, the last time when `seconds` are up."""
        deadline, pause = time.monotonic() + seconds, self.first_poll
        yield
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, self.slowest_poll)
            yield


class Recent(Generic[T]):
    """The last few thousand facts that this process knows and EC2 may not show yet."""

    def __init__(self, limit: int = 10_000) -> None:
        self._limit = limit
        self._items: dict[str, T] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> T | None:
        with self._lock:
            return self._items.get(key)

    def set(self, key: str, value: T | None) -> None:
        with self._lock:
            self._items.pop(key, None)
            if value is not None:
                self._items[key] = value
            if len(self._items) > self._limit:
                del self._items[next(iter(self._items))]


class Turns:
    """Lets one call at a time work on each name."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._turns: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    @contextmanager
    def take(self, name: str) -> Iterator[None]:
        with self._lock:
            turn = self._turns.setdefault(name, threading.Semaphore())
        if not turn.acquire(timeout=self._patience):
            raise Status(StatusCode.ABORTED, f"Another call is still working on {name!r}. Try again.")
        try:
            yield
        finally:
            turn.release()
