import asyncio
import random
from contextlib import asynccontextmanager

from provisioner.kube.workqueue import Requeue, WorkQueue
from tests.unit.kube.virtual_time import now, on_virtual_time


@asynccontextmanager
async def running(work, workers=4):
    """A queue with delays from 1 s to 8 s, and the times at which each key was begun."""
    begun = {}

    async def reconcile(key):
        begun.setdefault(key, []).append(now())
        return await work(key)

    queue = WorkQueue("test", reconcile, workers, 1, 8)
    task = asyncio.create_task(queue.run())
    try:
        yield queue, begun
    finally:
        task.cancel()
        await asyncio.wait([task])


async def failing(key):
    return Requeue()


@on_virtual_time
async def test_delays_double_up_to_the_longest_and_start_afresh_after_a_success():
    outcomes = iter([*[Requeue()] * 5, None, Requeue(), Requeue(30), None])

    async def work(key):
        return next(outcomes)

    async with running(work) as (queue, begun):
        queue.add("a")
        await asyncio.sleep(100)
        queue.add("a")
        await asyncio.sleep(100)
    assert begun["a"] == [0, 1, 3, 7, 15, 23, 100, 101, 131]


@on_virtual_time
async def test_a_change_cuts_a_back_off_short_and_a_resync_does_not():
    async with running(failing) as (queue, begun):
        queue.add("a")
        await asyncio.sleep(4)
        queue.add_unless_waiting("a")
        await asyncio.sleep(1)
        queue.add("a")
        await asyncio.sleep(5)
    assert begun["a"] == [0, 1, 3, 5]


@on_virtual_time
async def test_a_key_is_never_worked_on_twice_at_once_and_no_change_is_lost():
    rng, active, changed, overlaps = random.Random(1), set(), set(), []

    async def work(key):
        overlaps.append(key in active or len(active) >= 4)
        active.add(key)
        changed.discard(key)
        await asyncio.sleep(rng.random())
        active.remove(key)
        return Requeue() if rng.random() < 0.3 else None

    async with running(work) as (queue, _):
        for _ in range(2000):
            changed.add(key := rng.randrange(8))
            queue.add(key)
            await asyncio.sleep(rng.random() / 5)
        await asyncio.sleep(1000)
    assert len(overlaps) > 1000 and not any(overlaps) and not changed


@on_virtual_time
async def test_slow_failing_keys_leave_a_worker_for_a_new_one():
    async def work(key):
        await asyncio.sleep(10)
        return Requeue()

    async with running(work) as (queue, begun):
        for key in range(100):
            queue.add(key)
        await asyncio.sleep(1005)
        queue.add("good")
        await asyncio.sleep(1)
    assert begun["good"] == [1005]


@on_virtual_time
async def test_a_crash_in_one_key_is_retried_and_stops_no_other():
    async def work(key):
        if key == "bad":
            raise ZeroDivisionError

    async with running(work, workers=1) as (queue, begun):
        queue.add("bad")
        queue.add("good")
        await asyncio.sleep(2)
    assert begun == {"bad": [0, 1], "good": [0]}


@on_virtual_time
async def test_draining_finishes_the_work_in_hand_and_starts_no_more():
    async with running(lambda key: asyncio.sleep(10), workers=1) as (queue, begun):
        queue.add("a")
        queue.add("b")
        await asyncio.sleep(1)
        await queue.drain()
        assert now() == 10
        await asyncio.sleep(100)
    assert begun == {"a": [0]}
