"""A disk is in use, or its owner has kept it, and something makes it look like one to delete."""

import asyncio

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS
from tests.simulation import leases, other_sidecar, owners
from tests.simulation.backend import TIMEOUT
from tests.simulation.channel import Pod
from tests.simulation.controllers import CLAIMS, VOLUMES, volume_name
from tests.simulation.faults import trace
from tests.simulation.plots.steps import (
    HOUR,
    SERVED_SECONDS,
    answer_again,
    crash_when,
    deploy_and_wait,
    maybe_forget_history,
    unanswered_claim,
    until_gone,
)
from tests.simulation.world import AZURE, NODES, Mode


async def _keep(world, claim):
    await world.expect_bound(claim)
    await world.rng.choice((owners.keep_by_hand, owners.keep_with_retain))(world, claim)


async def disk_is_kept_by_hand_after_a_crash(world):
    """The sidecar dies as it writes the PV, so its entry stays and it records no event."""
    await deploy_and_wait(world, modes=list(Mode))
    crash_when(world, VOLUMES, lambda change: change.old is None)
    claim = await world.bound_claim()
    await owners.keep_by_hand(world, claim)
    maybe_forget_history(world)
    world.start()
    await world.settle()


async def disk_is_kept_during_a_roll_back(world):
    """After a crash, a sidecar that keeps no journal serves the claim. Its event lasts for an hour."""
    await deploy_and_wait(world)
    claim = await unanswered_claim(world)
    world.kill_all()
    answer_again(world)
    other_sidecar.take_the_lease(world)
    other_sidecar.serve(world, claim)
    await _keep(world, claim)
    maybe_forget_history(world)
    await asyncio.sleep(world.vary(1, 2 * HOUR))
    world.start()
    await world.settle()


async def disk_is_kept_beside_a_paused_sidecar(world):
    """Its successor serves the claim. Without leader election, nothing tells the paused one that it was replaced."""

    async def serve_and_keep():
        world.mend_pools()
        if len(world.pods) == 1:
            world.add_pod(Pod("successor", paused.pod.backend, paused.pod.arguments))
        await _keep(world, claim)
        await until_gone(world, claim)
        await asyncio.sleep(world.rng.choice((15, 200)))
        world.store.compact()
        if world.vary(True, False):  # The connections of its watches have died meanwhile, and it does not know yet.
            world.late_watches |= {CLAIMS, VOLUMES}

    await deploy_and_wait(world)
    paused = world.judge.leader or world.processes["only"]
    claim = world.create_claim()
    world.judge.may_retain.add(volume_name(claim))
    match world.vary("between two tries", "in a call", "at the start"):
        case "between two tries":
            world.break_pool(None, "PERMISSION_DENIED")
            await asyncio.sleep(5)
        case "in a call":
            world.backends[0].slow_pools.add(None)
            await asyncio.sleep(world.rng.uniform(1, TIMEOUT + 1))
        case "at the start":
            await asyncio.sleep(world.rng.uniform(0, 0.1))
    await paused.pause_while(serve_and_keep())
    await asyncio.sleep(60)
    world.late_watches.clear()
    await world.settle()


async def namespace_is_restored(world):
    """The backup was taken during the call. Since then the disk was used and kept."""
    await deploy_and_wait(world)
    claim = await unanswered_claim(world)
    backup = world.store.all("leases")
    answer_again(world)
    await _keep(world, claim)
    await until_gone(world, claim)
    await world.pause()
    world.kill_all()
    for event in world.store.all("events"):  # As in a new cluster, since backup tools leave events out.
        world.store.delete("events", event["metadata"]["name"], event["metadata"]["namespace"])
    await asyncio.sleep(world.rng.uniform(60, 600))
    maybe_forget_history(world)
    leases.restore(world, backup)
    world.start()
    await world.settle()


async def restart_while_attached(world):
    """A released volume is still attached, and the new run cannot list VolumeAttachments at first."""
    await deploy_and_wait(world, modes=[Mode.SINGLE, Mode.PER_NODE])
    claim = world.create_claim()
    await world.expect_served(claim, SERVED_SECONDS)
    world.attach(claim)
    world.kill_all()
    world.delete_claim(claim)
    world.forbidden.add("volumeattachments")
    world.start()
    await world.expect_served(world.create_claim(), SERVED_SECONDS)
    await asyncio.sleep(5)
    world.forbidden.clear()
    await world.pause()
    world.store.delete("volumeattachments", volume_name(claim))
    await world.settle()


async def retain_behind_a_late_watch(world):
    await deploy_and_wait(world, modes=list(Mode))
    claim = await world.bound_claim()
    asyncio.get_running_loop().call_later(0.0001, world.late_watches.add, VOLUMES)
    await owners.retain_just_after_the_release(world, claim)
    await asyncio.sleep(world.rng.uniform(5, 60))
    world.late_watches.clear()
    await world.settle()


async def attachment_behind_a_late_watch(world):
    await deploy_and_wait(world, modes=list(Mode))
    claim = await world.bound_claim()
    world.late_watches.add("volumeattachments")
    world.attach(claim)
    world.delete_claim(claim)
    await asyncio.sleep(world.rng.uniform(5, 60))
    world.late_watches.clear()
    await world.pause()
    world.store.delete("volumeattachments", volume_name(claim))
    await world.settle()


def _write_second_volume(world, claim, spelling=str):
    [disk] = world.disks_of(claim)
    rescued = world.store.create(CLAIMS, objects.claim("rescued", "good"), APPS)
    trace.info("A user writes a second PV for %s", disk)
    world.judge.retained.add(volume_name(rescued))
    other_sidecar.write_volume(world, rescued, disk, "Retain", spelling(disk.id))


async def second_volume_behind_a_late_watch(world):
    """A released disk waits for its detach, and meanwhile gets a PV that the sidecar's watch does not show."""
    await deploy_and_wait(world, modes=list(Mode))
    claim = await world.bound_claim()
    world.attach(claim)
    await asyncio.sleep(1)
    world.delete_claim(claim)
    await asyncio.sleep(5)
    world.late_watches.add(VOLUMES)
    _write_second_volume(world, claim)
    await world.pause()
    world.store.delete("volumeattachments", volume_name(claim))
    await asyncio.sleep(world.rng.uniform(5, 60))
    world.late_watches.clear()
    await world.settle()


async def second_volume_spells_the_id_otherwise(world):
    world.use_driver(AZURE)
    await deploy_and_wait(world)
    claim, lone = await world.bound_claim(), await world.bound_claim()
    _write_second_volume(world, claim, str.lower)
    await world.pause()
    world.delete_claim(claim)
    world.delete_claim(lone)
    await world.settle()


async def _retained_disk_that_is_offered_again(world):
    world.set_class("reused", policy="Retain", pool="reused")
    await deploy_and_wait(world, "--extra-create-metadata")
    world.backends[0].reusing_pools.add("reused")
    claim = await world.bound_claim("reused", name="data", node=NODES[0])
    world.delete_claim(claim)
    await asyncio.sleep(5)
    return claim


async def claim_is_made_again_for_its_retained_disk(world):
    await _retained_disk_that_is_offered_again(world)
    await world.expect_served(world.create_claim("reused", "data", NODES[0]), SERVED_SECONDS)
    await world.settle()


async def larger_claim_is_offered_a_retained_disk(world):
    old = await _retained_disk_that_is_offered_again(world)
    world.store.delete(VOLUMES, volume_name(old))
    await until_gone(world, old)
    world.create_claim("reused", "data", NODES[0], size="2Gi")
    await asyncio.sleep(60)
