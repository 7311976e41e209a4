"""A move and a rebind, killed after each of their writes in turn and run again, against the API server in memory."""

import asyncio
import itertools
from contextlib import suppress

import pytest

from provisioner.devcluster.objects import APPS
from provisioner.volumes.repairs import REPAIR, Operation
from tests.unit.repair.scenes import READY
from tests.unit.repair.swap.world import CLAIMS, NAMES, POLICY, PVS, Killed, World, stages


@pytest.mark.parametrize(
    ("operation", "restores_in", "zone", "prefix", "policy", "new_disks"),
    [
        (Operation.MOVE, "b", "b", "copy-", "Delete", 2),
        (Operation.MOVE, "c", "a", "pv-", "Delete", 0),
        (Operation.REBIND, "", "c", "former-", "Retain", 0),
    ],
    ids=["move", "undone move", "rebind"],
)
def test_after_a_kill_at_any_write_a_second_run_ends_the_same(operation, restores_in, zone, prefix, policy, new_disks):
    for kill_at in itertools.count(1):
        world = World(restores_in)
        before, world.writes_left = set(world.disks), kill_at
        with suppress(Killed):
            asyncio.run(world.run(operation))
            break
        asyncio.run(world.run(operation))

        volumes = world.store.all(PVS)
        assert before <= world.disks and len(world.disks) == len(before) + new_disks
        assert sorted(pv["spec"]["csi"]["volumeHandle"] for pv in volumes) == sorted(world.disks)
        assert all(handle.startswith(prefix) for handle in world.handles())
        assert [world.volume(name)["spec"][POLICY] for name in NAMES] == [policy] * 2
        assert [pod["spec"]["nodeName"] for pod in world.store.all("pods")] == [f"{zone}-1"]
        assert (world.store.all("secrets"), world.store.all("volumesnapshots")) == ([], [])
        assert len(world.store.all(CLAIMS)) == 2 and REPAIR not in str(volumes + world.store.all(CLAIMS))
    assert kill_at > 25


@pytest.mark.parametrize("stage", ["copying", "committed"])
def test_a_copy_is_never_used_once_someone_has_lifted_the_hold(stage):
    """They have mended only the affinity, so the PVs still have our marks."""
    world = World()
    affinities = {name: world.volume(name)["spec"]["nodeAffinity"] for name in NAMES}
    while stages(world) != [stage]:
        world.store.watchers["secrets"][:] = [lambda _: setattr(world, "writes_left", 1)]
        with suppress(Killed):
            asyncio.run(world.run(Operation.MOVE))
    world.store.watchers["secrets"].clear()
    for name in NAMES:
        held = world.store.delete(PVS, f"pv-{name}")
        world.store.create(PVS, held | {"spec": held["spec"] | {"nodeAffinity": affinities[name]}})
    asyncio.run(world.run(Operation.MOVE))
    assert (world.handles(), stages(world)) == ([f"pv-{name}" for name in NAMES], [])
    assert not [disk for disk in world.disks if disk.startswith("copy-")]


def test_a_pod_that_does_not_come_back_stays_counted_until_it_does(monkeypatch):
    monkeypatch.setattr("provisioner.repair.swap.sequence._LEAST_WAIT_FOR_PODS", 0)
    monkeypatch.setitem(READY, "conditions", READY["conditions"])
    world = World()
    READY["conditions"] = []
    for _ in range(2):
        asyncio.run(world.run(Operation.MOVE, timeout=0.1))
        assert stages(world) == ["waiting"]
    world.store.patch("pods", "db-0", {"status": world.pod["status"]}, APPS)
    asyncio.run(world.run(Operation.MOVE))
    assert stages(world) == []
