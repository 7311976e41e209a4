"""The ways in which the owner of a claim keeps its disk, and gets rid of the claim and the PV."""

import asyncio

from tests.simulation.controllers import VOLUMES, volume_name
from tests.simulation.faults import trace


def set_retain(world, claim):
    name = volume_name(claim)
    trace.info("A user sets %s to Retain", name)
    world.store.patch(VOLUMES, name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    world.judge.retained.add(name)


def remove_volume(world, claim):
    """Deletes the PV without waiting for any finalizer. Its disk stays, whatever the policy."""
    name = volume_name(claim)
    trace.info("A user takes the finalizers off %s, and deletes it", name)
    world.judge.retained.add(name)
    world.store.patch(VOLUMES, name, {"metadata": {"finalizers": None}})
    if world.volume_of(claim):
        world.store.delete(VOLUMES, name)


async def keep_with_retain(world, claim):
    """The PV goes once a sidecar has taken its finalizer off."""
    set_retain(world, claim)
    world.delete_claim(claim)
    await world.pause()
    world.store.delete(VOLUMES, volume_name(claim))


async def keep_by_hand(world, claim):
    remove_volume(world, claim)
    if world.happens(0.5):
        await world.pause()
    world.delete_claim(claim)


async def retain_just_after_the_release(world, claim):
    """The sidecar may see the release and not the new policy, but none of its requests is quicker than the user."""
    world.delete_claim(claim)
    world.store.set_phase(VOLUMES, volume_name(claim), "Released")
    await asyncio.sleep(0.0005)
    set_retain(world, claim)
