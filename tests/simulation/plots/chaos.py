"""The plot that mixes all faults at random, while users create, copy, move, keep and delete."""

import asyncio

from provisioner.devcluster.objects import APPS, SELECTED_NODE
from tests.simulation import owners
from tests.simulation.channel import Health
from tests.simulation.controllers import CLAIMS, VOLUMES, exists, selected_node, volume_name
from tests.simulation.faults import Odds, trace
from tests.simulation.world import AZURE, ZONES, Mode

_CLASSES = ("good", "changing", "immediate", "kept", "large", "locked", "pinned")


async def chaos(world):
    rng = world.rng
    mode = rng.choice(list(Mode))
    world.odds = Odds.random(rng)
    trace.info("%s", world.odds)
    if world.happens(0.25):
        world.use_driver(AZURE)
    world.set_locked_class()
    world.set_class("kept", policy="Retain")
    world.set_class("changing", pool="first")
    world.set_class("immediate", immediate=True)
    world.set_class("large", padding="x" * 35_000)  # Its entries are moved to other pages.
    if mode is Mode.PER_NODE:  # A node may take any Immediate claim, so only the scheduler can keep one in a zone.
        world.set_class("pinned", allowed=[{world.driver.zone_key: ZONES[:1]}])
    else:
        world.set_class("pinned", immediate=world.happens(0.5), allowed=[{world.driver.zone_key: ZONES[:1]}])
    if world.happens(0.1):
        world.add_zones(12)  # So many are stored apart from the entries.
    world.deploy(mode, f"--worker-threads={rng.choice((1, 100))}")
    if mode is Mode.PER_NODE and world.happens(0.5):
        for backend in world.backends:
            backend.id_is_name = False
    lives = [_life_of_a_claim(world) for _ in range(rng.randint(1, 3))]
    accidents = [_accident(world) for _ in range(rng.randint(0, 2))]
    await asyncio.gather(*lives, *accidents)
    await world.settle()
    if world.judge.stored_entries():  # A node's disk waits for the PV of another node's to go.
        for claim in world.store.all(CLAIMS):
            world.delete_claim(claim)
        await world.settle()


async def _life_of_a_claim(world):
    rng = world.rng
    await world.pause()
    claim = world.create_claim(rng.choice(_CLASSES))
    await world.pause()
    usual_fates = (_stay, _move, _delete, _delete, _replace, _restore_a_snapshot)
    fates_of_a_volume = (
        owners.keep_with_retain,
        owners.keep_by_hand,
        owners.retain_just_after_the_release,
        _delete_volume_first,
        _detach_late,
        _clone,
    )
    fate = rng.choice(usual_fates + fates_of_a_volume if world.is_bound(claim) else usual_fates)
    await fate(world, claim)


async def _stay(world, claim):
    pass


async def _restore_a_snapshot(world, claim):
    """In per-node mode, any node may release a snapshot that does not name its node."""
    if len(world.backends) == 1:
        world.delete_claim(claim)
        await _copy(world, world.create_snapshot())


async def _clone(world, claim):
    await _copy(world, claim, selected_node(exists(world.store, claim["metadata"])))


async def _copy(world, source, node=None):
    copy = world.create_claim(node=node, source=source)
    await world.pause()
    if world.happens(0.5):
        world.delete_source(source)
        await world.pause()
    if world.happens(0.5):
        world.delete_claim(copy)


async def _move(world, claim):
    """In per-node mode only the sidecar takes a claim off its node."""
    storage_class = world.store.get("storageclasses", claim["spec"]["storageClassName"])
    if len(world.backends) == 1 and selected_node(claim):
        patch = {"metadata": {"annotations": {SELECTED_NODE: world.controllers.node_for(storage_class)}}}
        world.store.patch(CLAIMS, claim["metadata"]["name"], patch, APPS)


async def _delete(world, claim):
    world.delete_claim(claim)


async def _replace(world, claim):
    world.delete_claim(claim)
    world.create_claim(name=claim["metadata"]["name"])


async def _delete_volume_first(world, claim):
    trace.info("A user deletes PV %s", volume_name(claim))
    world.store.delete(VOLUMES, volume_name(claim))
    await world.pause()
    world.delete_claim(claim)


async def _detach_late(world, claim):
    world.attach(claim)
    world.delete_claim(claim)
    await world.pause()
    world.store.delete("volumeattachments", volume_name(claim))


async def _accident(world):
    await world.pause()
    await world.pause()
    process = world.rng.choice(list(world.processes.values()))
    match world.rng.choice(("kill", "stop", "pause", "cut off", "driver", "class")):
        case "kill":
            process.kill()
        case "stop":
            await process.stop()
        case "pause":
            await process.pause_while(asyncio.sleep(world.rng.uniform(1, 120)))
        case "driver":
            process.pod.set_driver(world.rng.choice((Health.DEAD, Health.FROZEN)))
            await asyncio.sleep(world.rng.uniform(1, 120))
            process.pod.set_driver(Health.WELL)
        case "cut off":
            trace.info("%s is cut off from the API server", process.name)
            process.cut_off = True
            await asyncio.sleep(world.rng.uniform(5, 120))
            process.cut_off = False
        case "class":
            world.set_class("changing", pool="second")
