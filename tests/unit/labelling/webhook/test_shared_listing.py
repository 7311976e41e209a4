import asyncio

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.labelling.webhook.csi_disks import ListedVolumes
from provisioner.shared_listing import SharedListing


class PagedDriver:
    """Serves one disk a page, from the disks that it had when the listing began, and a page only when allowed."""

    def __init__(self, disks):
        self.disks = list(disks)
        self.pages_asked = 0
        self.failure = None
        self._allowed = asyncio.Semaphore(0)

    async def allow(self, pages):
        for _ in range(pages):
            self._allowed.release()
        await settle()

    async def call(self, _method, request, reply):
        self.pages_asked += 1
        rest = request.starting_token or "".join(self.disks)
        await self._allowed.acquire()
        if self.failure:
            raise self.failure
        return reply(entries=[reply.Entry(volume=pb.Volume(volume_id=rest[0]))], next_token=rest[1:])


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


async def start(search):
    task = asyncio.create_task(search)
    await settle()
    return task


def ids(task):
    return [volume.volume_id for volume in task.result()]


async def test_concurrent_reviews_share_one_listing_and_each_stops_at_its_page():
    driver = PagedDriver("abcde")
    listing = ListedVolumes(driver)
    early, late = await start(listing.with_id("a")), [await start(listing.with_id("c")) for _ in range(20)]
    await driver.allow(1)
    assert (ids(early), any(task.done() for task in late)) == (["a"], False)
    assert ids(await start(listing.with_id("a"))) == ["a"]
    await driver.allow(2)
    assert [ids(task) for task in late] == [["c"]] * 20
    await driver.allow(5)
    assert driver.pages_asked == 4, "The page that was on its way is the last"


async def test_a_disk_made_after_the_listing_began_is_found_by_the_next():
    driver = PagedDriver("ab")
    listing = ListedVolumes(driver)
    missing = await start(listing.with_id("x"))
    driver.disks.append("c")
    new = [await start(listing.with_id("c")) for _ in range(2)]
    await driver.allow(2)
    assert (ids(missing), new[0].done()) == ([], False)
    await driver.allow(3)
    assert (ids(new[0]), ids(new[1]), driver.pages_asked) == (["c"], ["c"], 5)


async def test_a_review_that_gives_up_does_not_end_the_listing_and_a_failure_is_not_kept():
    driver = PagedDriver("ab")
    listing = ListedVolumes(driver)
    impatient, patient = await start(listing.with_id("b")), await start(listing.with_id("b"))
    impatient.cancel()
    driver.failure = CallFailed("ListVolumes", "UNAVAILABLE", "down")
    await driver.allow(1)
    with pytest.raises(CallFailed):
        patient.result()
    driver.failure = None
    await driver.allow(2)
    assert ids(await start(listing.with_id("b"))) == ["b"]


async def test_a_fresh_listing_began_after_the_question_and_serves_all_who_waited_for_it():
    store, began_with, allowed = ["a"], [], asyncio.Semaphore(0)

    async def read(_):
        began_with.append(list(store))
        await allowed.acquire()
        return began_with[-1]

    listing = SharedListing(read)
    first = await start(listing.fresh())
    store.append("b")
    later = [await start(listing.fresh()) for _ in range(5)]
    allowed.release()
    allowed.release()
    assert await first == ["a"]
    assert await asyncio.gather(*later) == [["a", "b"]] * 5
    assert len(began_with) == 2
