"""Healthy work competes with work that is slow, stuck or plentiful."""

import asyncio

from tests.simulation import faults
from tests.simulation.backend import TIMEOUT
from tests.simulation.faults import Violation
from tests.simulation.plots.steps import (
    SERVED_SECONDS,
    break_class,
    deploy_and_wait,
)
from tests.simulation.world import ZONES, Mode


async def steady_arrivals(world):
    """Each disk is there only at the second call, and claims come faster than first calls end."""
    await deploy_and_wait(world, "--worker-threads=2")
    world.set_class("slow", pool="slow")
    world.backends[0].slow_pools.add("slow")
    claims = []
    for _ in range(12):
        claims.append(world.create_claim("slow"))
        await asyncio.sleep(world.rng.uniform(1, 3))
    await world.expect_served(claims[0], 1)
    await world.expect_served(claims[1], SERVED_SECONDS)


async def mass_deletion(world):
    """At one request in two seconds, deletions, first tries and retries all go forward."""
    await deploy_and_wait(world, "--kube-api-qps=0.5", "--kube-api-burst=20")
    old = [world.create_claim() for _ in range(12)]
    await asyncio.sleep(10)
    for claim in old:
        world.delete_claim(claim)
    await asyncio.sleep(3)
    world.set_class("slow", pool="slow")
    world.backends[0].slow_pools.add("slow")
    await world.expect_served(world.create_claim("slow"), TIMEOUT + 12)
    if not any(map(world.volume_of, old)):
        raise Violation(faults.EXCEPTION, "the deletions ended too early to have been in the way")
    await world.settle()


async def capacity_hangs(world):
    """GetCapacity hangs for one class, in so many zones that a retry is always due."""
    world.add_zones(8)
    await deploy_and_wait(world, "--enable-capacity", "--capacity-ownerref-level=-1")
    break_class(world, "hang")
    await asyncio.sleep(world.rng.uniform(10, 200))
    world.set_class("new")

    def published():
        return (
            sum(obj["storageClassName"] == "new" for obj in world.store.all("csistoragecapacities")) == len(ZONES) + 8
        )

    await world.within(8 * TIMEOUT, published, faults.STARVATION, "a healthy class did not get its capacity objects")


async def cost_beside_stuck_claims(world):
    """Each write of a page sends all of it to etcd, so stuck entries must get out of the way of new ones."""
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    break_class(world, "UNAVAILABLE", padding="x" * 15_000)
    for _ in range(4):
        world.create_claim("broken")
    await asyncio.sleep(world.rng.uniform(10, 20))
    written = []
    world.store.watchers["leases"].append(lambda change: written.append(len(str(change.new))))
    for _ in range(3):
        await world.expect_served(world.create_claim(), SERVED_SECONDS)
    if sum(written) > 3 * 15_000:
        raise Violation(faults.COST, f"three claims wrote {sum(written)} bytes of pages")
