"""One listing for all who need one at the same time.

A listing may take many calls, so a burst of questions would drown the server if each had its own. Only a listing that
began after a question was asked can show that something is absent. Nothing is kept once a listing has no reader.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")
# Lists everything and returns it. On the way, it may hand what it has so far to the function that it is given.
Read = Callable[[Callable[[T], None]], Coroutine[Any, Any, T]]


class _Listing(Generic[T]):
    """It begins when it is made, and is abandoned when its last reader leaves."""

    def __init__(self, read: Read[T]) -> None:
        self.readers = 0
        self._so_far: T | None = None
        self._advanced = asyncio.Event()
        self.task = asyncio.create_task(read(self._advance))
        self.task.add_done_callback(lambda _: self._advanced.set())

    async def search(self, search: Callable[[T], R], needs_all_pages: bool) -> R:
        while not self.task.done():
            if not needs_all_pages and self._so_far is not None and (found := search(self._so_far)):
                return found
            await self._advanced.wait()
        return search(self.task.result())

    def _advance(self, so_far: T) -> None:
        self._so_far = so_far
        self._advanced.set()
        self._advanced.clear()


class SharedListing(Generic[T]):
    """Both methods raise what `read` raises."""

    def __init__(self, read: Read[T]) -> None:
        self._read = read
        self._latest: _Listing[T] | None = None

    async def fresh(self) -> T:
        """The result of a listing that began after this call."""
        if older := self._running():
            await asyncio.wait([older.task])
        return await self._join(lambda everything: everything, needs_all_pages=True)

    async def find(self, search: Callable[[T], R], *, needs_all_pages: bool) -> R:
        """What `search` finds in the listing that is running or, if that is nothing, in the next one."""
        if self._running() and (found := await self._join(search, needs_all_pages)):
            return found
        return await self._join(search, needs_all_pages)

    def _running(self) -> _Listing[T] | None:
        return self._latest if self._latest and not self._latest.task.done() else None

    async def _join(self, search: Callable[[T], R], needs_all_pages: bool) -> R:
        listing = self._latest = self._running() or _Listing(self._read)
        listing.readers += 1
        try:
            return await listing.search(search, needs_all_pages)
        finally:
            listing.readers -= 1
            if not listing.readers:
                listing.task.cancel()
                if self._latest is listing:
                    self._latest = None
