"""A queue of keys to reconcile, and the one place that turns an outcome into "done" or "again after".

At any moment a key is in at most one of three places: waiting for a worker, running, or waiting for a timer.
A key that is added while it runs, runs again afterwards, so no change is missed.

Workers are shared between priorities, and between the groups of each priority, by the rules in fairness.py.
A key whose last reconcile failed has the priority RETRY until one succeeds, however it was added.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from provisioner import metrics
from provisioner.kube.delays import Delays
from provisioner.kube.errors import ApiError
from provisioner.kube.fairness import CURRENT_SHARE, FairLine, Priority, Share

K = TypeVar("K", bound=Hashable)
log = logging.getLogger(__name__)
_MOST_DOUBLINGS = 60


class Requeue(Struct, frozen=True):
    """A reconcile's wish to run again.

    `Requeue()` is a failure, which is retried after the key's next back-off. `Requeue(seconds)` is a planned wait,
    which leaves the back-off as it is. `Requeue(seconds, failed=True)` is a failure with a delay of its own.
    """

    after: float | None = None
    failed: bool = False


class _Running(NamedTuple):
    task: asyncio.Task[None]
    began: float


class WorkQueue(Generic[K]):
    """`group_of` names the group of a key, such as its StorageClass, whenever the key starts to wait for a worker."""

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[Requeue | None]],
        workers: int,
        first_delay: float = 1,
        longest_delay: float = 300,
        group_of: Callable[[K], Hashable] = lambda _: "",
    ) -> None:
        self._name = name
        self._reconcile = reconcile
        self._first_delay = first_delay
        self._longest_delay = longest_delay
        self._group_of = group_of
        self._clock = asyncio.get_running_loop().time
        self._line: FairLine[K] = FairLine(workers)
        self._running: dict[K, _Running] = {}
        self._added_while_running: dict[K, Priority] = {}
        self._delays = Delays[K](self.add)
        self._failures: dict[K, int] = {}
        self._open = False
        self._metrics = metrics.QueueMetrics(name, self.__len__, self._ages)

    def __len__(self) -> int:
        return len(self._line)

    @property
    def backlog(self) -> bool:
        """Whether first tries are waiting for a worker."""
        return self._line.has_waiting(Priority.FIRST_TRY)

    def failures(self, key: K) -> int:
        return self._failures.get(key, 0)

    def add(self, key: K, priority: Priority = Priority.FIRST_TRY) -> None:
        """Something changed that matters to this key: it runs at its next turn, whatever its back-off.

        A key that already waits for a worker keeps its place, unless the new priority is more urgent.
        """
        if key in self._running:
            self._added_while_running[key] = min(priority, self._added_while_running.get(key, priority))
            return
        if key in self._failures:
            priority = Priority.RETRY
        waiting_in = self._line.share_of(key)
        if waiting_in and waiting_in.priority <= priority:
            return
        self._delays.discard(key)
        if not waiting_in:
            self._metrics.adds.inc()
        self._line.add(key, Share(self._name, priority, self._group_of(key)), since=self._clock())
        self._dispatch()

    def add_unless_waiting(self, key: K, priority: Priority = Priority.FIRST_TRY) -> None:
        """For resyncs and our own writes, which must not cut a back-off or a planned wait short."""
        if key not in self._delays and key not in self._failures:
            self.add(key, priority)

    def end_backoffs(self) -> None:
        """What made keys fail may have passed: each runs at its next turn, and its delays start again."""
        for key in list(self._failures):
            if key in self._delays:
                self.add(key)
        self._failures.clear()

    async def run(self) -> None:
        """Works until cancelled, and then cancels the work in hand."""
        self._open = True
        self._dispatch()
        try:
            await asyncio.Future()
        finally:
            self._open = False
            tasks = [running.task for running in self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._delays.clear()

    async def drain(self) -> None:
        """Starts nothing new, and waits for the work in hand."""
        self._open = False
        if self._running:
            await asyncio.wait([running.task for running in self._running.values()])

    def _ages(self) -> list[float]:
        now = self._clock()
        return [now - running.began for running in list(self._running.values())]

    def _dispatch(self) -> None:
        while self._open and (turn := self._line.take()):
            key, share, added_at = turn
            now = self._clock()
            self._metrics.waited.observe(now - added_at)
            self._running[key] = _Running(asyncio.create_task(self._work(key, share)), now)

    async def _work(self, key: K, share: Share) -> None:
        CURRENT_SHARE.set(share)
        outcome: Requeue | None = Requeue()
        try:
            outcome = await self._reconcile(key)
        except ApiError as error:
            log.warning("%s (%s %s)", error, self._name, key)
        except Exception:
            log.exception("Unexpected failure (%s %s)", self._name, key)
        finally:
            seconds = self._clock() - self._running.pop(key).began
            self._metrics.worked.observe(seconds)
            self._line.release(share, seconds)
        if outcome is None:
            self._failures.pop(key, None)
        else:
            self._schedule(key, outcome)
        if key in self._added_while_running:
            self.add(key, self._added_while_running.pop(key))
        self._dispatch()

    def _schedule(self, key: K, requeue: Requeue) -> None:
        delay = requeue.after
        if delay is None:
            doublings = min(self.failures(key), _MOST_DOUBLINGS)
            delay = min(self._first_delay * 2**doublings, self._longest_delay)
        if requeue.after is None or requeue.failed:
            self._failures[key] = self.failures(key) + 1
            self._metrics.retries.inc()
        self._delays.add(key, delay)
