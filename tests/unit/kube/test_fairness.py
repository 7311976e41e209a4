import asyncio
import random

from provisioner.kube.fairness import FairSemaphore, Priority, Share
from tests.unit.kube.virtual_time import now, on_virtual_time


async def hold(semaphore, seconds, group="", priority=Priority.FIRST_TRY):
    """Returns when it got its slot."""
    async with semaphore.slot(Share("claims", priority, group)):
        began = now()
        await asyncio.sleep(seconds)
    return began


@on_virtual_time
async def test_one_group_may_use_every_slot_and_another_gets_the_next_that_is_free():
    semaphore = FairSemaphore(4)
    slow = asyncio.gather(*(hold(semaphore, 10, "slow") for _ in range(40)))
    await asyncio.sleep(1)
    assert await hold(semaphore, 0, "good") == 10
    assert (await slow)[:5] == [0, 0, 0, 0, 10]


@on_virtual_time
async def test_a_new_group_goes_first_but_gains_nothing_by_leaving_and_coming_back():
    semaphore = FairSemaphore(1)
    slow = asyncio.gather(*(hold(semaphore, 10, group) for group in "abcabc"))
    await asyncio.sleep(1)
    turns = [await hold(semaphore, 10, "new") for _ in range(2)]
    assert turns[0] == 10 and turns[1] >= 40
    await slow


@on_virtual_time
async def test_reserved_slots_go_at_once_to_a_group_that_holds_none():
    semaphore = FairSemaphore(4, reserved=2)
    slow = asyncio.gather(*(hold(semaphore, 10, "slow") for _ in range(4)))
    await asyncio.sleep(1)
    assert await hold(semaphore, 0, "good") == 1
    assert await slow == [0, 0, 10, 10]


@on_virtual_time
async def test_retries_of_any_number_of_groups_leave_room_for_a_first_try():
    semaphore = FairSemaphore(8)
    retries = asyncio.gather(*(hold(semaphore, 10, group, Priority.RETRY) for group in range(60)))
    await asyncio.sleep(15)
    assert await hold(semaphore, 0) == 15
    await retries


@on_virtual_time
async def test_no_slot_is_lost_or_given_twice_when_callers_are_cancelled():
    rng = random.Random(1)
    semaphore = FairSemaphore(3)
    inside = set()
    most_inside = 0

    async def use(number):
        nonlocal most_inside
        async with semaphore.slot(Share("", rng.choice(list(Priority)), rng.randrange(4))):
            inside.add(number)
            most_inside = max(most_inside, len(inside))
            try:
                await asyncio.sleep(rng.randrange(8))
            finally:
                inside.remove(number)

    tasks = []
    for number in range(2000):
        tasks.append(asyncio.create_task(use(number)))
        rng.choice(tasks[-10:]).cancel()
        await asyncio.sleep(rng.randrange(2))
    await asyncio.wait(tasks)
    assert most_inside == 3
    began = now()
    assert await asyncio.gather(*(hold(semaphore, 1) for _ in range(3))) == [began] * 3
