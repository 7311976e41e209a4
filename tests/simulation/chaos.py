"""The plot that mixes all faults at random, while users create, move, retain and delete."""

import asyncio

from provisioner.devcluster.objects import APPS, SELECTED_NODE
from tests.simulation.controllers import CLAIMS, VOLUMES, volume_name
from tests.simulation.faults import Odds, trace
from tests.simulation.world import NODES, Mode


async def chaos(world):
    rng = world.rng
    mode = rng.choice(list(Mode))
    world.odds = Odds.random(rng)
    trace.info("%s", world.odds)
    world.set_class("kept", policy="Retain")
    world.set_class("changing", pool="first")
    world.set_class("immediate", immediate=True)
    world.set_class("large", padding="x" * 35_000)  # Its entries are moved to other pages.
    if world.happens(0.1):
        world.add_zones(12)  # So many are stored apart from the entries.
    world.deploy(mode, f"--worker-threads={rng.choice((1, 100))}")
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
    claim = world.create_claim(rng.choice(("good", "changing", "immediate", "kept", "large")))
    await world.pause()
    fate = rng.choice(
        (_keep, _move, _delete, _delete, _replace, _retain, _retain_late, _delete_volume_first, _detach_late)
    )
    await fate(world, claim)


async def _keep(world, claim):
    pass


async def _move(world, claim):
    """In per-node mode only the sidecar takes a claim off its node."""
    if len(world.backends) == 1:
        patch = {"metadata": {"annotations": {SELECTED_NODE: world.rng.choice(NODES)}}}
        world.store.patch(CLAIMS, claim["metadata"]["name"], patch, APPS)


async def _delete(world, claim):
    world.delete_claim(claim)


async def _replace(world, claim):
    world.delete_claim(claim)
    world.create_claim(name=claim["metadata"]["name"])


async def _retain(world, claim):
    name = volume_name(claim)
    if world.volume_of(claim):
        trace.info("A user sets %s to Retain", name)
        world.store.patch(VOLUMES, name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
        world.judge.retained.add(name)
        world.delete_claim(claim)
        await world.pause()
        world.store.delete(VOLUMES, name)


async def _retain_late(world, claim):
    """The sidecar may see the release and not the new policy, but none of its requests is quicker than the user."""
    name = volume_name(claim)
    if not world.volume_of(claim):
        return
    world.delete_claim(claim)
    world.store.set_phase(VOLUMES, name, "Released")
    trace.info("A user sets %s to Retain, just after its release", name)
    await asyncio.sleep(0.0005)
    world.store.patch(VOLUMES, name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    world.judge.retained.add(name)


async def _delete_volume_first(world, claim):
    if world.volume_of(claim) and world.volume_of(claim)["status"]["phase"] == "Bound":
        trace.info("A user deletes PV %s", volume_name(claim))
        world.store.delete(VOLUMES, volume_name(claim))
        await world.pause()
    world.delete_claim(claim)


async def _detach_late(world, claim):
    name = volume_name(claim)
    if world.volume_of(claim):
        world.attach(claim)
        await asyncio.sleep(60)  # An attachment that is newer than the watch's lag is not promised to be seen.
        world.delete_claim(claim)
        await world.pause()
        world.store.delete("volumeattachments", name)


async def _accident(world):
    await world.pause()
    await world.pause()
    process = world.rng.choice(list(world.processes.values()))
    match world.rng.choice(("kill", "stop", "cut off", "class")):
        case "kill":
            process.kill()
        case "stop":
            await process.stop()
        case "cut off":
            trace.info("%s is cut off from the API server", process.name)
            process.cut_off = True
            await asyncio.sleep(world.rng.uniform(5, 120))
            process.cut_off = False
        case "class":
            world.set_class("changing", pool="second")
