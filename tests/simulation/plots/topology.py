"""Nodes come and go, or differ in their keys, and a disk must still lie where it can be used."""

import asyncio

from provisioner.devcluster import objects
from provisioner.devcluster.objects import ZONE
from tests.simulation import faults
from tests.simulation.faults import Violation
from tests.simulation.places import volume_admits
from tests.simulation.plots.steps import (
    SERVED_SECONDS,
    deploy_and_wait,
)
from tests.simulation.world import AZURE, ZONES

_RACK = "topology.mock.csi.example.com/rack"
_HOST = "topology.mock.csi.example.com/host"


def _add_node(world, name, zone, **more_keys):
    keys = {world.driver.zone_key: zone, **more_keys}
    world.add_nodes(objects.node(name, {ZONE: zone, **keys}, list(keys), world.driver.name))


def _expect_room(world, claim):
    nodes = [node["metadata"]["labels"] for node in world.store.all("nodes")]
    if not any(volume_admits(world.volume_of(claim), labels) for labels in nodes):
        raise Violation(faults.WRONG_PLACE, f"no node can use {world.disks_of(claim)}")


async def nodes_are_replaced_while_a_claim_fails(world):
    world.set_class("now", immediate=True, pool="broken")
    await deploy_and_wait(world, "--retry-interval-max=5s")
    world.break_pool("broken", "INTERNAL")
    claim = world.create_claim("now")
    for number in range(world.rng.randint(4, 6)):
        await asyncio.sleep(10)
        world.remove_nodes()
        _add_node(world, f"node-{number}", f"zone-{number}")
    await asyncio.sleep(10)
    world.mend_pools()
    await world.expect_served(claim, SERVED_SECONDS)
    _expect_room(world, claim)
    await world.settle()


async def key_has_a_preset(world):
    """The PVs get the standard label. The judge asks whether they admit a later node that lacks the driver."""
    world.use_driver(AZURE)
    world.set_class("pinned", immediate=world.vary(True, False), allowed=[{ZONE: [world.rng.choice(ZONES)]}])
    await deploy_and_wait(world)
    for name in ("good", "pinned"):
        await world.expect_served(world.create_claim(name), SERVED_SECONDS)


async def class_names_a_key_of_few_nodes(world):
    """As for an Outpost. A request without that key would get a disk somewhere else in the zone."""
    for number in range(3):
        _add_node(world, f"plain-{number}", "a")
    _add_node(world, "racked", "a", **{_RACK: "r1"})
    world.set_class("racked", immediate=True, allowed=[{world.driver.zone_key: ["a"], _RACK: ["r1"]}])
    await deploy_and_wait(world)
    for claim in [world.create_claim("racked") for _ in range(2)]:
        await world.expect_served(claim, SERVED_SECONDS)


async def zonal_disk_outlives_its_nodes(world):
    """The class names only a zone, the nodes have a key of their own too, and the driver echoes the request."""
    world.remove_nodes()
    _add_node(world, "old", "a", **{_HOST: "old"})
    world.set_class(
        "zonal", immediate=world.vary(True, False), allowed=[{world.driver.zone_key: ["a"]}], pool="echoing"
    )
    await deploy_and_wait(world)
    world.backends[0].echoing_pools.add("echoing")
    world.controllers.nodes = ["old"]
    claim = await world.bound_claim("zonal")
    world.remove_nodes()
    _add_node(world, "new", "a", **{_HOST: "new"})
    _expect_room(world, claim)
