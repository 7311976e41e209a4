import asyncio
import random
from contextlib import asynccontextmanager
from itertools import permutations

import pytest

from provisioner.kube.fairness import CURRENT_SHARE, Priority
from provisioner.kube.workqueue import Requeue, WorkQueue
from tests.simulation.scenarios import metric
from tests.unit.kube.virtual_time import now, on_virtual_time


@asynccontextmanager
async def running(work, workers=4, **options):
    """A queue with delays from 1 s to 8 s, and the times at which each key was begun."""
    begun = {}

    async def reconcile(key):
        begun.setdefault(key, []).append(now())
        return await work(key)

    queue = WorkQueue("test", reconcile, workers, 1, 8, **options)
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


@on_virtual_time
async def test_planned_waits_are_no_failures_and_do_not_grow_the_back_off():
    outcomes = iter([*[Requeue(10)] * 6, Requeue(), Requeue(10, failed=True), Requeue(), None])

    async def work(key):
        return next(outcomes)

    async with running(work) as (queue, begun):
        queue.add("a")
        await asyncio.sleep(55)
        assert queue.failures("a") == 0
        await asyncio.sleep(100)
    assert begun["a"][6:] == [60, 61, 71, 75]


@on_virtual_time
async def test_retries_are_served_while_more_new_keys_arrive_than_the_workers_can_take():
    async def work(key):
        if len(begun[key]) > 1:
            return None
        await asyncio.sleep(4)
        return Requeue()

    async with running(work) as (queue, begun):
        for key in range(200):
            queue.add(key)
            await asyncio.sleep(0.5)
        assert queue.backlog
    assert all(begun[key][1] - begun[key][0] <= 9 for key in range(80))


@on_virtual_time
async def test_a_group_that_hangs_leaves_another_its_share_of_the_time_of_one_worker():
    async def work(key):
        await asyncio.sleep(10 if key[0] == "dead" else 0.01)
        return Requeue() if key[0] == "dead" else None

    async with running(work, workers=1, group_of=lambda key: key[0]) as (queue, begun):
        for group in ("dead", "good"):
            for number in range(500):
                queue.add((group, number), Priority.BULK)
        await asyncio.sleep(45)
    assert ("good", 499) in begun


@on_virtual_time
async def test_urgent_keys_go_ahead_of_a_round_and_lose_their_place_in_it():
    async with running(lambda key: asyncio.sleep(1), workers=1) as (queue, begun):
        for key in range(6):
            queue.add(key, Priority.ROUTINE)
        await asyncio.sleep(1.5)
        queue.add(4)
        await asyncio.sleep(10)
    assert begun == {0: [0], 1: [1], 4: [2], 2: [3], 3: [4], 5: [5]}


@on_virtual_time
async def test_a_round_reaches_its_last_key_though_new_rounds_and_urgent_keys_keep_coming():
    async with running(lambda key: asyncio.sleep(1), workers=1) as (queue, begun):
        for second in range(200):
            queue.add(f"urgent-{second}")
            for key in range(20):
                queue.add(key, Priority.ROUTINE)
            await asyncio.sleep(0.99)
    assert 19 in begun and "urgent-150" in begun


@on_virtual_time
async def test_ending_the_backoffs_retries_failures_at_once_with_short_delays_and_leaves_planned_waits():
    tries = []

    async def reconcile(key):
        tries.append((now(), key))
        return Requeue() if key == "failing" else Requeue(1000)

    queue = WorkQueue("test", reconcile, 2)
    queue.add("failing")
    queue.add("planned")
    task = asyncio.create_task(queue.run())
    await asyncio.sleep(100)
    tries.clear()
    queue.end_backoffs()
    await asyncio.sleep(2)
    task.cancel()
    await asyncio.wait([task])
    assert tries == [(100, "failing"), (101, "failing")]


@pytest.mark.parametrize("outcome", [None, Requeue(), Requeue(100), Requeue(100, failed=True)], ids=repr)
@on_virtual_time
async def test_a_change_during_a_reconcile_runs_it_again_at_once_and_only_once_however_it_ends(outcome):
    outcomes = iter([outcome, None])

    async with running(lambda key: asyncio.sleep(2, next(outcomes))) as (queue, begun):
        queue.add("a")
        await asyncio.sleep(1)
        queue.add("a")
        queue.add("a")
        await asyncio.sleep(200)
    assert begun["a"] == [0, 2]


@pytest.mark.parametrize("priorities", list(permutations([Priority.FIRST_TRY, Priority.ROUTINE])))
@pytest.mark.parametrize("key", ["running", "waiting"])
@on_virtual_time
async def test_a_key_that_is_added_twice_gets_the_more_urgent_priority(key, priorities):
    seen = {}

    async def work(key):
        seen[key] = CURRENT_SHARE.get().priority
        await asyncio.sleep(2)

    async with running(work, workers=1) as (queue, _):
        queue.add("running", Priority.BULK)
        await asyncio.sleep(1)
        for priority in priorities:
            queue.add(key, priority)
        await asyncio.sleep(10)
    assert seen[key] == Priority.FIRST_TRY


@on_virtual_time
async def test_a_resync_adds_an_idle_key_and_leaves_a_planned_wait_and_a_running_retry_alone():
    async def work(key):
        await asyncio.sleep(2)
        return Requeue(100) if key == "planned" else Requeue()

    async with running(work) as (queue, begun):
        for _ in range(2):
            queue.add_unless_waiting("planned")
            queue.add_unless_waiting("failing")
            await asyncio.sleep(4)
    assert begun == {"planned": [0], "failing": [0, 3, 7]}


@on_virtual_time
async def test_ending_the_backoffs_does_not_repeat_a_retry_that_is_running():
    outcomes = iter([Requeue(), None])

    async with running(lambda key: asyncio.sleep(2, next(outcomes))) as (queue, begun):
        queue.add("a")
        await asyncio.sleep(4)
        queue.end_backoffs()
        await asyncio.sleep(10)
    assert begun["a"] == [0, 3]


@on_virtual_time
async def test_a_key_is_still_retried_after_more_failures_than_a_float_can_double():
    async with running(failing) as (queue, begun):
        queue._first_delay = 1.0
        queue.add("a")
        await asyncio.sleep(8 * 1050)
    assert len(begun["a"]) > 1050


@on_virtual_time
async def test_a_queue_that_is_cancelled_ends_its_work_and_begins_none():
    ended = []

    async def work(key):
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            ended.append(now())

    async with running(work, workers=1) as (queue, begun):
        queue.add("a")
        await asyncio.sleep(1)
    assert ended == [2]
    queue.add("b")
    await asyncio.sleep(1)
    assert begun == {"a": [0]}


@on_virtual_time
async def test_adds_retries_waits_and_work_are_measured():
    def measured():
        names = ("adds_total", "retries_total", "queue_duration_seconds_sum", "work_duration_seconds_sum")
        return [metric(f"workqueue_{name}", name="test") for name in names]

    async with running(lambda key: asyncio.sleep(2, Requeue(100, failed=key == "a")), workers=1) as (queue, _):
        await asyncio.sleep(0)
        before = measured()
        queue.add("a")
        queue.add("b", Priority.BULK)
        await asyncio.sleep(1)
        queue.add("b")
        assert metric("workqueue_depth", name="test") == metric("workqueue_unfinished_work_seconds", name="test") == 1
        await asyncio.sleep(10)
    assert [new - old for new, old in zip(measured(), before, strict=True)] == pytest.approx([2, 1, 2, 4])


@on_virtual_time
async def test_a_reconcile_runs_in_the_share_of_its_group_and_as_a_retry_after_a_failure():
    shares = []

    async def work(key):
        shares.append(CURRENT_SHARE.get())
        return Requeue()

    async with running(work, group_of=str.upper) as (queue, _):
        queue.add("a", Priority.BULK)
        await asyncio.sleep(2)
    assert shares == [("test", Priority.BULK, "A"), ("test", Priority.RETRY, "A")]
