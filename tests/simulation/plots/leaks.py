"""A disk is made, and the sidecar is not told so. It must get a PV or go."""

import asyncio
import time

from provisioner.devcluster.objects import APPS, CSI, SELECTED_NODE
from tests.simulation import faults
from tests.simulation.controllers import CLAIMS, VOLUMES
from tests.simulation.faults import Violation
from tests.simulation.leases import is_page, limit_pages
from tests.simulation.plots.steps import (
    HOUR,
    SERVED_SECONDS,
    answer_again,
    break_class,
    crash_and_delete,
    crash_when,
    deploy_and_wait,
    maybe_forget_history,
    unanswered_claim,
)
from tests.simulation.world import NODES, Mode


async def class_is_corrected(world):
    await deploy_and_wait(world, modes=list(Mode))
    break_class(world, world.rng.choice(("ABORTED", "UNAVAILABLE", "INTERNAL", "INVALID_ARGUMENT")))
    claim = world.create_claim("broken")
    await asyncio.sleep(world.rng.uniform(1, 60))
    world.set_class("broken", pool="working")
    await world.expect_served(claim, SERVED_SECONDS)
    await world.settle()


async def claim_changes_nodes(world):
    """A node makes the disk without saying so, and is then full. The claim gets a disk of that name elsewhere."""
    await deploy_and_wait(world, modes=[Mode.PER_NODE])
    first = world.backends[0]
    world.set_class("local", pool="local")
    first.mute_pools.add("local")
    claim = world.create_claim("local", node=NODES[0])
    await asyncio.sleep(world.rng.uniform(1.5, 10))
    first.broken_pools["local"] = "RESOURCE_EXHAUSTED"
    await world.expect_served(claim, HOUR)
    first.mute_pools.clear()
    world.mend_pools()
    await world.pause()
    world.delete_claim(claim)
    await world.settle()


async def error_after_making_the_disk(world):
    world.set_class("either", policy=world.vary("Delete", "Retain"))
    await deploy_and_wait(world, modes=list(Mode))
    world.odds.call_fails_late = 1
    claim = world.create_claim("either")
    await asyncio.sleep(world.rng.uniform(0.5, 5))
    world.delete_claim(claim)
    await world.pause()
    await world.settle()


async def crash_after_deletion(world):
    """Pages cannot be written for a while, so the entry outlasts the claim. The sidecar dies as the PV goes."""
    await deploy_and_wait(world, modes=list(Mode))
    claim = world.create_claim()
    await world.expect_served(claim, SERVED_SECONDS)
    failing_until = time.monotonic() + world.rng.uniform(5, 20)
    limit_pages(world, lambda *_: time.monotonic() < failing_until, status=503)
    world.delete_claim(claim)
    while world.volume_of(claim):
        await asyncio.sleep(0.1)
    await crash_and_delete(world, [])


async def long_outage(world):
    """Claims come and go while their back end is down. Hours later it is back, and so is the sidecar."""
    mode = world.vary(*Mode)
    await deploy_and_wait(world, modes=[mode])
    break_class(world, "UNAVAILABLE")
    claims = [world.create_claim("broken") for _ in range(2)]
    await asyncio.sleep(world.rng.uniform(1, 10))
    for claim in claims:
        world.delete_claim(claim)
    if mode is not Mode.ELECTED:  # Without a leader's Lease, the evidence is that the sidecar saw the claims go.
        await asyncio.sleep(60)
    world.kill_all()
    await asyncio.sleep(world.rng.uniform(2, 48) * HOUR)
    maybe_forget_history(world)
    world.mend_pools()
    world.start()
    await world.settle()


async def claim_moves_to_a_node_with_other_ids(world):
    """The first node's disk cannot be the one in use, so it need not wait for the claim to go."""
    world.set_class("either", policy=world.vary("Delete", "Retain"))
    await deploy_and_wait(world, modes=[Mode.PER_NODE])
    for backend in world.backends:
        backend.id_is_name = False
    claim = await unanswered_claim(world, "either", node=NODES[0])
    world.backends[1].mute_pools.clear()
    world.store.patch(CLAIMS, claim["metadata"]["name"], {"metadata": {"annotations": {SELECTED_NODE: NODES[1]}}}, APPS)
    await world.expect_bound(claim)
    await world.pause()
    answer_again(world)
    await world.settle()


async def crash_during_a_call(world):
    """After the plainest crash, the disk of a deleted claim goes, and a waiting claim gets its own."""
    world.set_locked_class()
    await deploy_and_wait(world, modes=list(Mode))
    claims = [await unanswered_claim(world, name) for name in ("good", "locked", "locked")]
    await world.pause()
    maybe_forget_history(world)
    await crash_and_delete(world, claims[:2])


async def crash_just_before_the_volume_is_written(world):
    """The entry is marked by then. The API server's history shows that no PV followed, so the disk goes."""
    await deploy_and_wait(world, modes=list(Mode))
    claim = world.create_claim()
    crash_when(world, "leases", lambda change: world.disks_of(claim) and is_page(change.new))
    await asyncio.sleep(5)
    world.judge.may_retain.clear()
    await crash_and_delete(world, [claim])


async def crash_beside_a_marked_entry(world):
    """Two large entries have lingered, and share a page. Only one of their calls has ever returned."""
    world.set_class("slow", pool="slow", padding="x" * 12_000)
    world.set_class("mute", pool="mute", padding="x" * 12_000)
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    served, unanswered = [await unanswered_claim(world, name) for name in ("slow", "mute")]
    for _ in range(4):  # Their writes move the large entries aside.
        await world.bound_claim()
    crash_when(world, VOLUMES, lambda change: change.old is None)
    world.backends[0].mute_pools.remove("slow")
    await world.expect_bound(served)
    world.store.compact()
    await crash_and_delete(world, [unanswered])


async def class_is_replaced_during_a_crash(world):
    """The disk has the old class's parameters, and the name that the new class's request needs."""
    world.set_class("changing", pool="first")
    await deploy_and_wait(world, modes=list(Mode))
    claim = await unanswered_claim(world, "changing")
    world.kill_all()
    world.set_class("changing", pool="second")
    await crash_and_delete(world, world.vary([], [claim]))


async def secret_is_away_during_recovery(world):
    world.set_locked_class()
    await deploy_and_wait(world, modes=list(Mode))
    claim = await unanswered_claim(world, "locked")
    world.kill_all()
    world.store.delete("secrets", "storage-login", CSI)
    world.delete_claim(claim)
    answer_again(world)
    world.start()
    await asyncio.sleep(world.rng.uniform(10, 200))
    world.set_secret("storage-login")
    await world.settle()


async def first_disk_is_too_small(world):
    world.set_class("short", pool="short")
    await deploy_and_wait(world)
    world.backends[0].short_pools.add("short")
    claim = world.create_claim("short")
    await world.pause()
    world.backends[0].short_pools.clear()
    await world.settle()
    if world.disks_of(claim)[0].size < 1 << 30:
        raise Violation(faults.WRONG_VOLUME, "the claim got a disk that is too small")
