"""Tools for an API whose reads lag behind its writes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from grpc import StatusCode
from tenacity import RetryError, Retrying, retry_always, stop_after_delay, wait_exponential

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

    def polls(self, seconds: float) -> Iterator[object]:
        """Yield at once, and then at growing intervals until `seconds` are up."""
        retrying = Retrying(
            retry=retry_always,
            stop=stop_after_delay(seconds),
            wait=wait_exponential(multiplier=self.first_poll, exp_base=1.5, max=self.slowest_poll),
        )
        with suppress(RetryError):
            for attempt in retrying:
                yield attempt
                attempt.retry_state.set_result(None)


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


class NamedLocks:
    """Lets one call at a time work on each name."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._locks: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._table_lock = threading.Lock()

    @contextmanager
    def hold(self, name: str) -> Iterator[None]:
        with self._table_lock:
            lock = self._locks.setdefault(name, threading.Semaphore())
        if not lock.acquire(timeout=self._timeout):
            raise Status(StatusCode.ABORTED, f"Another call is still working on {name!r}. Try again.")
        try:
            yield
        finally:
            lock.release()
