"""A snapshot is restored or a claim is cloned, and the source is deleted meanwhile."""

import asyncio

from tests.simulation.controllers import VOLUMES
from tests.simulation.plots.steps import (
    answer_again,
    crash_and_delete,
    deploy_and_wait,
    unanswered_claim,
)
from tests.simulation.world import NODES, Mode


async def _source(world):
    """Everything is on one node, as per-node mode needs it."""
    return world.create_snapshot() if world.vary(True, False) else await world.bound_claim(node=NODES[0])


async def slow_copy_outlives_its_claim(world):
    """The driver is still copying after many calls. Without the source, no call could find the disk any more."""
    world.set_class("copying", pool="copying")
    await deploy_and_wait(world, "--retry-interval-max=5s")
    world.backends[0].copying_pools.add("copying")
    source = await _source(world)
    copy = world.create_claim("copying", node=NODES[0], source=source)
    await asyncio.sleep(world.rng.uniform(5, 120))
    world.delete_claim(copy)
    world.delete_source(source)
    await asyncio.sleep(world.rng.uniform(10, 120))
    world.backends[0].copying_pools.clear()
    await world.settle()


async def source_is_deleted_while_its_copy_waits(world):
    """Once there is room, the copy must be made or the source must be let go."""
    world.set_class("full", immediate=True, pool="full")
    await deploy_and_wait(world)
    world.break_pool("full", "RESOURCE_EXHAUSTED")
    source = await _source(world)
    world.create_claim("full", source=source)
    await asyncio.sleep(world.rng.uniform(1, 30))
    world.delete_source(source)
    await world.pause()
    world.mend_pools()
    await world.settle()


async def crash_during_a_copy(world):
    world.set_class("mute", pool="mute")
    await deploy_and_wait(world)
    source = await _source(world)
    copies = [await unanswered_claim(world, "mute", node=NODES[0], source=source) for _ in range(2)]
    world.delete_source(source)
    await crash_and_delete(world, copies[: world.rng.randint(0, 2)])


async def source_goes_as_its_copy_begins(world):
    """The sidecar has read the source, and has not yet put its finalizer on it."""
    world.set_class("mute", pool="mute")
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    source = await _source(world)
    world.backends[0].mute_pools.add("mute")
    world.before_write[f"{source['kind'].lower()}s"] = lambda: world.delete_source(source)
    world.create_claim("mute", node=NODES[0], source=source)
    await asyncio.sleep(30)
    answer_again(world)
    await world.settle()


async def source_is_cloned_behind_a_late_watch(world):
    """The clone is bound before the sidecar's cache shows the PV of its source."""
    await deploy_and_wait(world, modes=list(Mode))
    world.late_watches.add(VOLUMES)
    source = await world.bound_claim(node=NODES[0])
    await world.bound_claim(node=NODES[0], source=source)
    await world.pause()
    world.late_watches.clear()
    await world.settle()
