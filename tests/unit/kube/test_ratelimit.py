import asyncio
from itertools import islice

from provisioner.kube.fairness import CURRENT_SHARE, Priority, Share
from provisioner.kube.ratelimit import RateLimiter, backoff
from tests.unit.kube.virtual_time import now, on_virtual_time


async def spend(limiter, queue="claims", priority=Priority.FIRST_TRY):
    CURRENT_SHARE.set(Share(queue, priority))
    await limiter.spend()
    return now()


@on_virtual_time
async def test_a_burst_goes_at_once_the_rest_in_order_and_a_quiet_time_saves_up_one_burst():
    limiter = RateLimiter(2, 3)
    assert await asyncio.gather(*(spend(limiter) for _ in range(5))) == [0, 0, 0, 0.5, 1]
    await asyncio.sleep(99)
    assert await asyncio.gather(*(spend(limiter) for _ in range(4))) == [100, 100, 100, 100.5]


@on_virtual_time
async def test_a_negative_rate_is_no_limit():
    limiter = RateLimiter(-1, 1)
    assert set(await asyncio.gather(*(spend(limiter) for _ in range(100)))) == {0}


@on_virtual_time
async def test_a_thousand_retries_cost_a_new_request_one_turn():
    limiter = RateLimiter(1, 1)
    retries = asyncio.gather(*(spend(limiter, priority=Priority.RETRY) for _ in range(1000)))
    await asyncio.sleep(10.5)
    assert await spend(limiter) <= 12
    assert max(await retries) == 1000


@on_virtual_time
async def test_deletions_first_tries_and_retries_each_keep_a_share_of_the_rate():
    limiter = RateLimiter(1, 1)
    deletions = asyncio.gather(*(spend(limiter, "volumes") for _ in range(1000)))
    first_tries = asyncio.gather(*(spend(limiter) for _ in range(1000)))
    retries = asyncio.gather(*(spend(limiter, priority=Priority.RETRY) for _ in range(1000)))
    served = [sum(at <= 100 for at in times) for times in await asyncio.gather(deletions, first_tries, retries)]
    assert served == [51, 25, 25]


@on_virtual_time
async def test_a_caller_that_gives_up_costs_no_token():
    limiter = RateLimiter(1, 1)
    await spend(limiter)
    impatient = asyncio.create_task(spend(limiter))
    await asyncio.sleep(0.5)
    impatient.cancel()
    assert await spend(limiter) == 1


def test_delays_double_with_jitter_up_to_the_longest():
    for delay, most in zip(islice(backoff(), 8), (0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30), strict=True):
        assert most * 0.75 <= delay <= most
