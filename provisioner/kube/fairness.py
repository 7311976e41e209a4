"""How anything scarce is shared: workers, the driver's call slots, the API rate limit and connections.

Each piece of work belongs to a Share, which names its queue, its priority and its group (a StorageClass, say).
A free slot goes first to a queue, then to one of that queue's priorities, and then to one of that priority's groups.
At each step, the one that holds the fewest slots wins, and among those the one that has used them for the shortest
time, or else the newest. Within a share, the first to come is served first.

So a share that has work waiting always gets a turn, and calls that hang cost their own share, not the others.
Time that a share did not use is not saved up for later.

The work queue sets CURRENT_SHARE for each reconcile, so the code between it and a semaphore passes nothing along.
"""

import asyncio
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from enum import IntEnum, auto
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct, field

T = TypeVar("T", bound=Hashable)


class Priority(IntEnum):
    """The lower the number, the more urgent the work."""

    FIRST_TRY = auto()
    RETRY = auto()
    BULK = auto()  # Something changed that concerns many keys at once.
    ROUTINE = auto()  # A periodic refresh.


class Share(NamedTuple):
    queue: str = ""
    priority: Priority = Priority.FIRST_TRY
    group: Hashable = ""


CURRENT_SHARE = ContextVar("share", default=Share())  # noqa: B039 (a Share is immutable)
_WEIGHTS = {Priority.FIRST_TRY: 8, Priority.RETRY: 8, Priority.BULK: 4, Priority.ROUTINE: 1}
_SHORTEST_TURN_SECONDS = 0.001


class _Account(Struct):
    """What a queue, a priority or a group uses. It is forgotten when its parent has no work that waits or runs."""

    weight: int = 1
    used: float = 0  # Seconds, divided by the weight.
    held: int = 0
    waiting: int = 0
    children: dict[Hashable, "_Account"] = field(default_factory=dict)

    @property
    def idle(self) -> bool:
        return not self.held and not self.waiting

    def child(self, name: Hashable, weight: int = 1) -> "_Account":
        if name not in self.children:
            self.children[name] = _Account(weight)
        return self.children[name]

    def least_used(self) -> float:
        """Of the children that have work. One that was idle starts from here, and so has saved up nothing."""
        return min((child.used for child in self.children.values() if not child.idle), default=0)

    def rank(self) -> tuple[float, float]:
        return self.held / self.weight, self.used


class FairLine(Generic[T]):
    """Items that wait for one of `slots` slots. Each slot that is taken must be given back with `release`.

    Retries leave a quarter of the slots to other work, and the last `reserved` slots go only to shares that hold none.
    """

    def __init__(self, slots: int = sys.maxsize, reserved: int = 0) -> None:
        self._slots = slots
        self._reserved = reserved
        self._most_retries = max(1, slots * 3 // 4)
        self._running_retries = 0
        self._root = _Account()
        self._items: dict[Share, OrderedDict[T, float]] = {}  # Each with the time since which it waits.
        self._shares: dict[T, Share] = {}
        self._known_accounts: dict[Share, tuple[_Account, _Account, _Account]] = {}

    def __len__(self) -> int:
        return len(self._shares)

    def share_of(self, item: T) -> Share | None:
        return self._shares.get(item)

    def has_waiting(self, priority: Priority) -> bool:
        return any(share.priority is priority for share in self._items)

    def add(self, item: T, share: Share, since: float = 0) -> None:
        """An item that already waits goes to the end of the new share, and keeps its `since`."""
        if earlier := self._shares.get(item):
            since = self._items[earlier][item]
            self.discard(item)
        items = self._items.setdefault(share, OrderedDict())
        self._shares[item] = self._shares[next(iter(items))] if items else share  # One copy serves all its items.
        items[item] = since
        for account in self._join(share):
            account.waiting += 1

    def discard(self, item: T) -> None:
        if share := self._shares.get(item):
            self._stop_waiting(item, share)
            self._forget_idle_accounts(share)

    def take(self) -> tuple[T, Share, float] | None:
        """The item whose turn it is, with its share and its `since`. None if no item may have a slot just now."""
        share = self._next_share()
        if share is None:
            return None
        item, since = next(iter(self._items[share].items()))
        self._stop_waiting(item, share)
        self._hold(share)
        return item, share, since

    def take_without_waiting(self, share: Share) -> bool:
        """A short cut for `add` and `take`. It gets a slot only if nobody waits."""
        if self._items or not self._admits(share):
            return False
        self._join(share)
        self._hold(share)
        return True

    def release(self, share: Share, seconds: float = 0) -> None:
        """Gives back a slot that was held for so long."""
        self._root.held -= 1
        for account in self._accounts(share):
            account.held -= 1
            account.used += max(seconds, _SHORTEST_TURN_SECONDS) / account.weight
        if share.priority is Priority.RETRY:
            self._running_retries -= 1
        self._forget_idle_accounts(share)

    def _join(self, share: Share) -> tuple[_Account, _Account, _Account]:
        """The accounts of a share that has new work. Those that were idle have caught up with the others."""
        accounts = self._accounts(share)
        parent = self._root
        for account in accounts:
            if len(parent.children) > 1 and account.idle:
                account.used = max(account.used, parent.least_used())
            parent = account
        return accounts

    def _stop_waiting(self, item: T, share: Share) -> None:
        del self._shares[item]
        items = self._items[share]
        del items[item]
        if not items:
            del self._items[share]
        for account in self._accounts(share):
            account.waiting -= 1

    def _hold(self, share: Share) -> None:
        self._root.held += 1
        for account in self._accounts(share):
            account.held += 1
        if share.priority is Priority.RETRY:
            self._running_retries += 1

    def _next_share(self) -> Share | None:
        if not self._items or self._root.held >= self._slots:
            return None
        admitted = [share for share in reversed(self._items) if self._admits(share)]
        if len(admitted) == 1:
            return admitted[0]
        return min(admitted, key=lambda share: [account.rank() for account in self._accounts(share)], default=None)

    def _admits(self, share: Share) -> bool:
        if share.priority is Priority.RETRY and self._running_retries >= self._most_retries:
            return False
        free = self._slots - self._root.held
        return free > self._reserved or (free > 0 and not self._accounts(share)[-1].held)

    def _accounts(self, share: Share) -> tuple[_Account, _Account, _Account]:
        accounts = self._known_accounts.get(share)
        if accounts is None:
            queue = self._root.child(share.queue)
            priority = queue.child(share.priority, _WEIGHTS[share.priority])
            accounts = self._known_accounts[share] = (queue, priority, priority.child(share.group))
        return accounts

    def _forget_idle_accounts(self, share: Share) -> None:
        if not self._root.held and not self._shares:
            self._forget_children(self._root)
            return
        queue, priority, _ = self._accounts(share)
        if priority.idle:
            self._forget_children(queue if queue.idle else priority)

    def _forget_children(self, account: _Account) -> None:
        account.children.clear()
        self._known_accounts.clear()


class FairSemaphore:
    """A semaphore that is fair between shares, by FairLine's rules. Use it as `async with semaphore.slot():`."""

    def __init__(self, slots: int, reserved: int = 0) -> None:
        self._line: FairLine[asyncio.Event] = FairLine(slots, reserved)

    @asynccontextmanager
    async def slot(self, share: Share | None = None) -> AsyncIterator[None]:
        """Without a share, it is that of the reconcile which calls."""
        share = share or CURRENT_SHARE.get()
        clock = asyncio.get_running_loop().time
        if not self._line.take_without_waiting(share):
            await self._wait_for_turn(share)
        began = clock()
        try:
            yield
        finally:
            self._release(share, clock() - began)

    async def _wait_for_turn(self, share: Share) -> None:
        granted = asyncio.Event()
        self._line.add(granted, share)
        self._grant()
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self._release(share, 0)
            else:
                self._line.discard(granted)
            raise

    def _release(self, share: Share, seconds: float) -> None:
        self._line.release(share, seconds)
        self._grant()

    def _grant(self) -> None:
        while turn := self._line.take():
            granted, _, _ = turn
            granted.set()
