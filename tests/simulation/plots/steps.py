"""The steps and the bounds that many plots share."""

import asyncio

from tests.simulation import faults
from tests.simulation.backend import TIMEOUT
from tests.simulation.faults import trace
from tests.simulation.world import Mode

HOUR = 3600
# The wait for one call that hangs, and then the claim's own requests and call.
SERVED_SECONDS = TIMEOUT + 5
# The Lease's duration, a standby's next two looks at it, and the claim's own time.
TAKEOVER_SECONDS = 60 + 2 * 20 + SERVED_SECONDS
BROKEN = ("ABORTED", "UNAVAILABLE", "INTERNAL", "hang")


async def deploy_and_wait(world, *arguments, modes=(Mode.SINGLE, Mode.ELECTED)):
    world.deploy(world.vary(*modes), *arguments)
    await asyncio.sleep(10)


def break_class(world, how=None, **parameters):
    world.set_class("broken", pool="broken", **parameters)
    world.break_pool("broken", how or world.vary(*BROKEN))


async def unanswered_claim(world, class_name="good", **options):
    """Returns once the claim's disk is made. No sidecar hears of that before `answer_again`."""
    pool = world.store.get("storageclasses", class_name)["parameters"].get("pool")
    for backend in world.backends:
        backend.mute_pools.add(pool)
    claim = world.create_claim(class_name, **options)
    await world.within(SERVED_SECONDS, lambda: world.disks_of(claim), faults.STARVATION, "no disk was made")
    return claim


def answer_again(world):
    for backend in world.backends:
        backend.mute_pools.clear()


def maybe_forget_history(world):
    """An API server remembers the changes of only a few minutes, and none from before its restart."""
    if world.vary(True, False):
        trace.info("The API server forgets its history")
        world.store.compact()


def crash_when(world, plural, condition):
    """All sidecars die with the first change for which the condition holds."""

    def crash(change):
        if condition(change):
            world.store.watchers[plural].remove(crash)
            world.kill_all()

    world.store.watchers[plural].append(crash)


async def until_gone(world, claim):
    await world.within(60, lambda: not world.volume_of(claim), faults.STARVATION, "a PV did not go")


async def crash_and_delete(world, claims):
    world.kill_all()
    for claim in claims:
        world.delete_claim(claim)
    answer_again(world)
    world.start()
    await world.settle()
