"""A queue of keys to reconcile, and the one place that turns an outcome into "done" or "again after"."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from provisioner import metrics
from provisioner.kube.errors import ApiError
from provisioner.kube.ratelimit import RETRYING

K = TypeVar("K", bound=Hashable)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Requeue:
    """A reconcile's wish to run again: after so many seconds, or else after its key's next back-off."""

    after: float | None = None


class WorkQueue(Generic[K]):
    """A key is never worked on twice at once.

    Retries go behind new keys, and leave them a quarter of the workers, so that failing keys never delay a good one.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[Requeue | None]],
        workers: int,
        first_delay: float = 1,
        longest_delay: float = 300,
    ) -> None:
        self._reconcile, self._workers = reconcile, workers
        self._first_delay, self._longest_delay = first_delay, longest_delay
        self._name, self._metrics = name, metrics.QueueMetrics(name, self.__len__, self._ages)
        self._new: OrderedDict[K, float] = OrderedDict()
        self._retries: OrderedDict[K, float] = OrderedDict()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self._active: dict[K, tuple[asyncio.Task[None], float]] = {}
        self._active_retries = 0
        self._changed: set[K] = set()
        self._open = False

    def __len__(self) -> int:
        return len(self._new) + len(self._retries)

    @property
    def backlog(self) -> bool:
        """Whether new keys are waiting for a worker."""
        return bool(self._new)

    def failures(self, key: K) -> int:
        return self._failures.get(key, 0)

    def add(self, key: K) -> None:
        """Something changed that matters to this key: it runs as soon as possible, whatever its back-off."""
        if key in self._active:
            self._changed.add(key)
        elif key not in self._new:
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._metrics.adds.inc()
            (self._retries if key in self._failures else self._new).setdefault(key, time.monotonic())
            self._dispatch()

    def add_unless_waiting(self, key: K) -> None:
        """For resyncs and our own writes, which must not cut a back-off short."""
        if key not in self._timers and key not in self._failures:
            self.add(key)

    async def run(self) -> None:
        """Works until cancelled, and then cancels the work in hand."""
        self._open = True
        self._dispatch()
        try:
            await asyncio.Future()
        finally:
            self._open = False
            tasks = [task for task, _ in self._active.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for timer in self._timers.values():
                timer.cancel()

    async def drain(self) -> None:
        """Starts nothing new, and waits for the work in hand."""
        self._open = False
        if self._active:
            await asyncio.wait([task for task, _ in self._active.values()])

    def _ages(self) -> list[float]:
        now = time.monotonic()
        return [now - began for _, began in self._active.values()]

    def _dispatch(self) -> None:
        while self._open and len(self._active) < self._workers:
            retry = not self._new
            if retry and not (self._retries and self._active_retries < max(1, self._workers * 3 // 4)):
                return
            key, added = (self._retries if retry else self._new).popitem(last=False)
            now = time.monotonic()
            self._metrics.waited.observe(now - added)
            self._active_retries += retry
            self._active[key] = asyncio.create_task(self._work(key, retry)), now

    async def _work(self, key: K, retry: bool) -> None:
        RETRYING.set(retry)
        outcome: Requeue | None = Requeue()
        try:
            outcome = await self._reconcile(key)
        except ApiError as error:
            log.warning("%s (%s %s)", error, self._name, key)
        except Exception:
            log.exception("Unexpected failure (%s %s)", self._name, key)
        finally:
            self._active_retries -= retry
            self._metrics.worked.observe(time.monotonic() - self._active.pop(key)[1])
        if outcome is None:
            self._failures.pop(key, None)
        else:
            failures = self._failures[key] = self.failures(key) + 1
            delay = outcome.after
            if delay is None:
                delay = min(self._first_delay * 2 ** min(failures - 1, 60), self._longest_delay)
            self._metrics.retries.inc()
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
        if key in self._changed:
            self._changed.remove(key)
            self.add(key)
        self._dispatch()
