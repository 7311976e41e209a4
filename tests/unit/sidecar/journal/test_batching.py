import asyncio
import itertools
import random

import pytest

from provisioner.sidecar.journal.batching import BATCH, LONGEST_SECONDS, QUIET_SECONDS, RETRY_SECONDS, Arrival, Batcher
from tests.unit.kube.virtual_time import now, on_virtual_time

NEW, BACKLOG, RETRY = Arrival.FIRST_TRY, Arrival.BACKLOG, Arrival.RETRY


async def writes(arrivals):
    """The moments of the writes that these (moment, arrival) pairs lead to."""
    moments = []
    batcher = Batcher(lambda: moments.append(now()))
    for moment, arrival in arrivals:
        asyncio.get_running_loop().call_at(moment, batcher.add, arrival)
    await asyncio.sleep(arrivals[-1][0] + 10)
    return moments


@on_virtual_time
async def test_lone_claims_wait_for_no_timer():
    assert await writes([(0, NEW), (0.1, NEW), (5, NEW)]) == [0, 0.1, 5]


@on_virtual_time
async def test_the_tail_of_a_burst_is_written_as_soon_as_it_is_quiet():
    assert await writes([(0, NEW), (0.01, NEW), (0.02, NEW)]) == [0, pytest.approx(0.02 + QUIET_SECONDS)]


@on_virtual_time
async def test_a_full_batch_is_written_at_once():
    assert await writes([(1, BACKLOG)] * (2 * BATCH)) == [1, 1]


@on_virtual_time
async def test_retries_never_make_a_new_claim_wait():
    assert await writes([(0, RETRY), (0.01, RETRY), (0.02, NEW)]) == [0.02]


@pytest.mark.parametrize("gap", [0, 0.001, 0.02, 0.049])
@on_virtual_time
async def test_a_burst_costs_under_a_fifth_of_a_write_per_claim(gap):
    assert len(await writes([(number * gap, NEW) for number in range(500)])) <= 0.2 * 500


@pytest.mark.parametrize("seed", range(20))
@on_virtual_time
async def test_nothing_waits_longer_than_its_limit(seed):
    chance = random.Random(seed)
    limits = {NEW: LONGEST_SECONDS, BACKLOG: LONGEST_SECONDS, RETRY: RETRY_SECONDS}
    gaps = (chance.uniform(0.001, chance.choice([0.04, 0.04, 0.3, 2])) for _ in range(300))
    arrivals = [(round(moment, 6), chance.choice(list(Arrival))) for moment in itertools.accumulate(gaps)]
    moments = await writes(arrivals)
    assert len(moments) <= len(arrivals)
    for moment, arrival in arrivals:
        assert any(moment <= written <= moment + limits[arrival] + 1e-6 for written in moments), (moment, arrival)
