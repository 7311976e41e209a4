"""One ListVolumes listing for all the reviews that need one at the same time.

A listing takes a call for every 500 disks, so a restore that creates many PVs at once would drown the driver if each
review had its own. A review joins the listing that is running. If its disk is not in that one, the disk may be newer
than the listing, so the review also waits for the next. Nothing is kept once a listing has no reader.
"""

import asyncio
from collections.abc import Callable, Mapping

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.listing import list_volumes

# Picks what a review is looking for from the volumes by their ids.
_Search = Callable[[Mapping[str, pb.Volume]], list[pb.Volume]]


class _Listing:
    """It begins when it is made, and is abandoned when its last reader leaves."""

    def __init__(self, driver: Driver) -> None:
        self._volumes: dict[str, pb.Volume] = {}
        self._readers = 0
        self._advanced = asyncio.Event()
        self._task = asyncio.create_task(list_volumes(driver, on_page=self._add))
        self._task.add_done_callback(self._ended)

    @property
    def running(self) -> bool:
        return self._readers > 0 and not self._task.done()

    async def search(self, search: _Search, *, needs_all_pages: bool) -> list[pb.Volume]:
        self._readers += 1
        try:
            while not self._task.done():
                if not needs_all_pages and (found := search(self._volumes)):
                    return found
                await self._advanced.wait()
            self._task.result()
            return search(self._volumes)
        finally:
            self._readers -= 1
            if not self._readers:
                self._task.cancel()
                self._volumes.clear()

    def _add(self, page: list[pb.Volume]) -> None:
        self._volumes |= {volume.volume_id: volume for volume in page}
        self._advanced.set()
        self._advanced.clear()

    def _ended(self, _task: object) -> None:
        self._advanced.set()


class SharedListing:
    """Both methods raise CallFailed."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._latest: _Listing | None = None

    async def with_id(self, volume_id: str) -> list[pb.Volume]:
        """Returns as soon as a page has it."""

        def search(volumes: Mapping[str, pb.Volume]) -> list[pb.Volume]:
            return [volumes[volume_id]] if volume_id in volumes else []

        return await self._search(search, needs_all_pages=False)

    async def matching(self, wanted: Callable[[str], bool]) -> list[pb.Volume]:
        def search(volumes: Mapping[str, pb.Volume]) -> list[pb.Volume]:
            return [volume for volume_id, volume in volumes.items() if wanted(volume_id)]

        return await self._search(search, needs_all_pages=True)

    async def _search(self, search: _Search, *, needs_all_pages: bool) -> list[pb.Volume]:
        if self._latest and self._latest.running:
            found = await self._latest.search(search, needs_all_pages=needs_all_pages)
            if found:
                return found
        if not (self._latest and self._latest.running):
            self._latest = _Listing(self._driver)
        return await self._latest.search(search, needs_all_pages=needs_all_pages)
