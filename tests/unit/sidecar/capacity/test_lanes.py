import asyncio

from provisioner.sidecar.capacity.lanes import Lanes


async def order_of(count, fill, during=lambda lanes, key: None):
    """The first keys that one worker takes."""
    taken, enough = [], asyncio.Event()

    async def reconcile(key):
        taken.append(key)
        during(lanes, key)
        if len(taken) == count:
            enough.set()

    lanes = Lanes("test", reconcile, 1, 1, 1)
    fill(lanes)
    running = asyncio.create_task(lanes.run())
    await asyncio.wait_for(enough.wait(), 30)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    return taken[:count]


async def test_urgent_keys_go_first_and_lose_their_place_in_the_round():
    def during(lanes, key):
        if key == 1:
            lanes.add_soon([4])
            lanes.add(3)

    assert await order_of(7, lambda lanes: lanes.add_later(range(7)), during) == [0, 1, 3, 4, 2, 5, 6]


async def test_a_round_reaches_its_last_key_though_new_rounds_keep_starting():
    def start_round(lanes, key=None):
        lanes.add_later(range(50))

    assert 49 in await order_of(55, start_round, start_round)


async def test_the_round_goes_on_while_other_keys_keep_coming():
    taken = await order_of(60, lambda lanes: lanes.add_later(range(5)), lambda lanes, key: lanes.add_soon("abc"))
    assert [key for key in taken if key not in list("abc")] == [0, 1, 2, 3, 4]


async def test_every_worker_is_busy_from_the_start():
    together = asyncio.Barrier(4)

    async def reconcile(key):
        await together.wait()

    lanes = Lanes("test", reconcile, 3, 1, 1)
    lanes.add_later(range(3))
    assert len(lanes) == 3
    running = asyncio.create_task(lanes.run())
    await asyncio.wait_for(together.wait(), 30)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
