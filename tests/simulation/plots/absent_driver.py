"""A replica loses its driver or its API server. The Go sidecar would exit, and ours must do no worse."""

import asyncio

from tests.simulation import faults
from tests.simulation.channel import Health
from tests.simulation.faults import Violation
from tests.simulation.plots.steps import (
    SERVED_SECONDS,
    TAKEOVER_SECONDS,
    break_class,
    deploy_and_wait,
)
from tests.simulation.world import RETRY_SECONDS, Mode

# A frozen driver shows only when a Probe is due, and has timed out.
_NOTICED_SECONDS = 45


def _take_driver_away(world, pod):
    pod.set_driver(world.vary(Health.DEAD, Health.FROZEN))


async def leader_is_cut_off(world):
    """The standby takes over. The former leader still reaches its driver, and has a claim to retry."""
    await deploy_and_wait(world, modes=[Mode.ELECTED])
    former = world.judge.leader
    break_class(world, "UNAVAILABLE")
    claim = world.create_claim("broken")
    await world.pause()
    former.cut_off = True
    await asyncio.sleep(TAKEOVER_SECONDS + RETRY_SECONDS)
    former.cut_off = False
    world.mend_pools()
    await world.expect_served(claim, RETRY_SECONDS + SERVED_SECONDS)


async def leader_loses_its_driver(world):
    await deploy_and_wait(world, modes=[Mode.ELECTED])
    _take_driver_away(world, world.judge.leader.pod)
    await world.expect_served(world.create_claim(), _NOTICED_SECONDS + TAKEOVER_SECONDS)
    await world.settle()


async def standby_has_no_driver(world):
    """The leader is down for longer than its Lease lasts, and must find that Lease free when it is back."""
    await deploy_and_wait(world, modes=[Mode.ELECTED])
    leader = world.judge.leader
    [standby] = [pod for pod in world.pods if pod is not leader.pod]
    _take_driver_away(world, standby)
    await asyncio.sleep(_NOTICED_SECONDS)
    await leader.pause_while(asyncio.sleep(TAKEOVER_SECONDS))
    if world.judge.leader is not leader:
        raise Violation(faults.STARVATION, "a replica without a driver took the Lease")
    await world.expect_served(world.create_claim(), TAKEOVER_SECONDS)


async def node_has_no_driver(world):
    world.set_class("immediate", immediate=True)
    await deploy_and_wait(world, modes=[Mode.PER_NODE])
    _take_driver_away(world, world.rng.choice(world.pods))
    await asyncio.sleep(_NOTICED_SECONDS)
    for claim in [world.create_claim("immediate") for _ in range(8)]:
        await world.expect_served(claim, 60 + SERVED_SECONDS)


async def driver_returns(world):
    """What has failed for minutes has a long back-off by then."""
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    released = await world.bound_claim()
    world.pods[0].set_driver(Health.DEAD)
    claim = world.create_claim()
    world.delete_claim(released)
    await asyncio.sleep(world.rng.uniform(150, 250))
    world.pods[0].set_driver(Health.WELL)

    def caught_up():
        return world.volume_of(claim) and not world.volume_of(released)

    await world.within(5, caught_up, faults.STARVATION, "the work that waited for the driver was not done")


async def claim_goes_while_the_driver_is_away(world):
    """Its disk would be kept for ever, and nobody has asked for it."""
    world.set_class("kept", policy="Retain")
    await deploy_and_wait(world, modes=[Mode.SINGLE, Mode.PER_NODE])
    for pod in world.pods:
        pod.set_driver(Health.DEAD)
    await asyncio.sleep(1)
    claim = world.create_claim("kept")
    await asyncio.sleep(world.rng.uniform(1, 4))
    world.delete_claim(claim)
    await asyncio.sleep(world.rng.uniform(1, 4))
    for pod in world.pods:
        pod.set_driver(Health.WELL)
    await world.settle()
    if world.disks_of(claim):
        raise Violation(faults.NEEDLESS_DISK, "a disk was made for a claim that went before any call")
