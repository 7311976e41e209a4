import asyncio
from itertools import islice

from provisioner.kube.ratelimit import RETRYING, RateLimiter, backoff
from tests.unit.kube.virtual_time import now, on_virtual_time


async def spend(budget, retrying=False):
    RETRYING.set(retrying)
    await budget.spend()
    return now()


@on_virtual_time
async def test_a_burst_goes_at_once_the_rest_in_order_and_a_quiet_time_saves_up_one_burst():
    budget = RateLimiter(2, 3)
    assert await asyncio.gather(*(spend(budget) for _ in range(5))) == [0, 0, 0, 0.5, 1]
    await asyncio.sleep(99)
    assert await asyncio.gather(*(spend(budget) for _ in range(4))) == [100, 100, 100, 100.5]


@on_virtual_time
async def test_a_negative_rate_is_no_limit():
    budget = RateLimiter(-1, 1)
    assert set(await asyncio.gather(*(spend(budget) for _ in range(100)))) == {0}


@on_virtual_time
async def test_a_thousand_retries_cost_a_new_request_one_turn():
    budget = RateLimiter(1, 1)
    retries = asyncio.gather(*(spend(budget, retrying=True) for _ in range(1000)))
    await asyncio.sleep(10.5)
    assert await spend(budget) == 12
    assert max(await retries) == 1000


def test_delays_double_with_jitter_up_to_the_longest():
    for delay, most in zip(islice(backoff(), 8), (0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30), strict=True):
        assert most * 0.75 <= delay <= most
