"""A queue in which thousands of routine keys never stand in front of an urgent one."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable

from provisioner.kube.workqueue import K, Requeue, WorkQueue

_LATER_SHARE = 10  # While both lanes have keys, one turn in this many goes to the slower, so that it cannot starve.


class Lanes(WorkQueue[K]):
    """`add` goes first, then `add_soon`, then `add_later`. The lanes give keys only to workers with no other."""

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[Requeue | None]],
        workers: int,
        first_delay: float,
        longest_delay: float,
    ) -> None:
        self._soon: OrderedDict[K, None] = OrderedDict()
        self._later: OrderedDict[K, None] = OrderedDict()
        self._turns = 0

        async def take_turn(key: K) -> Requeue | None:
            self._soon.pop(key, None)
            self._later.pop(key, None)
            try:
                return await reconcile(key)
            finally:
                self._feed(finishing=1)

        super().__init__(name, take_turn, workers, first_delay, longest_delay)

    def __len__(self) -> int:
        return super().__len__() + len(self._soon) + len(self._later)

    async def run(self) -> None:
        asyncio.get_running_loop().call_soon(self._feed)  # By then the queue is open.
        await super().run()

    def add_soon(self, keys: Iterable[K]) -> None:
        self._soon.update(dict.fromkeys(keys))
        self._feed()

    def add_later(self, keys: Iterable[K]) -> None:
        """A key that is still waiting keeps its place, so a round that outlasts its interval reaches every key."""
        self._later.update(dict.fromkeys(keys))
        self._feed()

    def _feed(self, finishing: int = 0) -> None:
        while self._open and (self._soon or self._later):
            if super().__len__() or len(self._active) - finishing >= self._workers:
                return
            self._turns += 1
            lane = (self._soon or self._later) if self._turns % _LATER_SHARE else (self._later or self._soon)
            self.add(lane.popitem(last=False)[0])
