import asyncio
import random

import pytest

from provisioner.kube.delays import Delays
from tests.unit.kube.virtual_time import now, on_virtual_time


@pytest.mark.parametrize("seed", range(20))
@on_virtual_time
async def test_each_key_ends_once_at_its_time_unless_it_was_discarded(seed):
    chance, due, ended = random.Random(seed), {}, []

    def end(key):
        ended.append((due.pop(key, None), now()))

    delays = Delays(end)
    for _ in range(300):
        key = chance.randrange(20)
        assert (key in delays) == (key in due)
        delays.discard(key)
        due.pop(key, None)
        if chance.random() < 0.7:
            seconds = chance.randrange(15)
            delays.add(key, seconds)
            due[key] = now() + seconds
        await asyncio.sleep(chance.choice((0, 0, 0.5, 2)))
    await asyncio.sleep(20)
    assert len(ended) > 50 and all(expected == seen for expected, seen in ended) and not due


@on_virtual_time
async def test_a_key_that_keeps_changing_leaves_no_pile_of_delays_and_none_ends_after_clear():
    ended = []
    delays = Delays(ended.append)
    delays.add("steady", 1)
    for _ in range(1000):
        delays.discard("busy")
        delays.add("busy", 300)
    assert len(delays._heap) <= 4
    await asyncio.sleep(2)
    delays.clear()
    await asyncio.sleep(400)
    assert ended == ["steady"]
