import asyncio

import pytest

from provisioner.shared_listing import SharedListing
from tests.unit.kube.virtual_time import now, on_virtual_time


async def two_pages(advance):
    advance(["first"])
    await asyncio.sleep(1)
    return ["first", "second"]


@pytest.mark.parametrize(("needs_all_pages", "found"), [(True, ["first", "second"]), (False, ["first"])])
@on_virtual_time
async def test_a_part_of_the_listing_is_an_answer_only_where_that_is_enough(needs_all_pages, found):
    assert await SharedListing(two_pages).find(list, needs_all_pages=needs_all_pages) == found
    await asyncio.sleep(0)


@on_virtual_time
async def test_a_question_right_after_a_listing_was_abandoned_gets_a_new_one():
    listing = SharedListing(two_pages)
    await listing.find(list, needs_all_pages=False)
    assert await listing.find(list, needs_all_pages=True) == ["first", "second"] and now() == 1
