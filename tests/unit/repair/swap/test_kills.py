"""A move and a rebind, killed after each of their writes in turn and run again, against the API server in memory.

The controllers here answer at once. tests/cluster has the real ones.
"""

import asyncio
import itertools
from contextlib import suppress
from copy import deepcopy

import msgspec
import pytest

from provisioner.devcluster.objects import APPS, ZONE, affinity
from provisioner.diagnose.state.kinds import KINDS
from provisioner.kube.api.types import PROVISIONED_BY, SELECTED_NODE
from provisioner.kube.transport import Reply
from provisioner.repair.move.copies import Copies
from provisioner.repair.rebind.given import GivenVolumes
from provisioner.repair.rebind.planning import Planner
from provisioner.repair.replace.records import read_records
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.replace.waiting import Patience
from provisioner.repair.swap.outcomes import outcome_of
from provisioner.repair.swap.render import ProgressDisplay
from provisioner.repair.swap.runner import Limits, Runner
from provisioner.volumes.repairs import HELD, REPAIR, Operation
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store
from tests.unit.repair.scenes import BASE, READY, database, placement_of, plan_move, released

PVS, CLAIMS, POLICY = "persistentvolumes", "persistentvolumeclaims", "persistentVolumeReclaimPolicy"
NAMES = ("data-db-0", "log-db-0")


class Killed(Exception):
    pass


class World(StoreTransport):
    """A StatefulSet's pod with two claims in zone a, and their former disks in zone c."""

    def __init__(self, restores_in="b"):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self.restores_in, self.writes_left = restores_in, -1
        self.disks = {f"{prefix}-{name}" for prefix in ("pv", "former") for name in NAMES}
        former = [released(f"former-{name}", "c", name) for name in NAMES]
        for obj in deepcopy(BASE + database("a", ("data", "log")) + former):
            plural, namespace = KINDS[obj["kind"]].resource.plural, obj["metadata"].get("namespace", "")
            stored = self.store.create(plural, obj, namespace)
            stored["metadata"]["uid"] = obj["metadata"].get("uid", stored["metadata"]["uid"])
            stored["status"] = obj.get("status", {})
        [self.pod] = self.store.all("pods")

    async def exchange(self, request, authorization):
        if request.method == "GET":
            return await super().exchange(request, authorization)
        if "dryRun" in request.target or b'"All"' in request.body:
            return Reply(200, b"{}")
        if "/eviction" in request.target:
            assert all(HELD in str(self.volume(name)) for name in NAMES), "evicted without a hold"
            reply = Reply(200, msgspec.json.encode(self.store.delete("pods", "db-0", APPS)))
        else:
            reply = await super().exchange(request, authorization)
        for _ in range(2):
            self._snapshot_and_restore()
            self._bind_and_reclaim()
        self._start_pod()
        self.writes_left -= 1
        if self.writes_left == 0:
            raise Killed
        return reply

    def volume(self, claim):
        return self.store.find(PVS, f"pv-{claim}")

    def handles(self):
        return [self.volume(name)["spec"]["csi"]["volumeHandle"] for name in NAMES]

    def _snapshot_and_restore(self):
        for snapshot in self.store.all("volumesnapshots"):
            name = snapshot["metadata"]["name"]
            if "status" not in snapshot:
                assert name.endswith("first") or not self.store.all("pods"), "the last snapshot lacks writes"
                self.store.patch("volumesnapshots", name, {"status": {"readyToUse": True}}, APPS)
        for claim in self.store.all(CLAIMS):
            meta = claim["metadata"]
            if "dataSource" in claim["spec"] and "volumeName" not in claim["spec"]:
                assert meta["annotations"][SELECTED_NODE] == "b-1"
                pv = released(f"copy-{meta['uid']}", self.restores_in, meta["name"], "Delete")
                pv["spec"]["claimRef"]["uid"], pv["metadata"]["annotations"] = meta["uid"], {PROVISIONED_BY: "mock"}
                self.disks.add(self.store.create(PVS, pv)["metadata"]["name"])
                self.store.patch(CLAIMS, meta["name"], {"spec": {"volumeName": pv["metadata"]["name"]}}, APPS)

    def _bind_and_reclaim(self):
        claims = {claim["metadata"]["uid"]: claim for claim in self.store.all(CLAIMS)}
        for pv in self.store.all(PVS):
            pv["status"] = {"phase": "Bound" if pv["spec"]["claimRef"]["uid"] in claims else "Released"}
            if (pv["status"]["phase"], pv["spec"][POLICY]) == ("Released", "Delete"):
                self.disks.remove(pv["spec"]["csi"]["volumeHandle"])
                self.store.delete(PVS, pv["metadata"]["name"])
        for claim in claims.values():
            if name := claim["spec"].get("volumeName"):
                claim["status"] = {"phase": "Bound" if self.store.find(PVS, name) else "Lost"}

    def _start_pod(self):
        volumes = [self.volume(name) for name in NAMES]
        if not self.store.all("pods") and all(volumes) and HELD not in str(volumes):
            [zone] = {affinity(pv)[0][ZONE][0] for pv in volumes}
            self.store.create(
                "pods", self.pod | {"spec": self.pod["spec"] | {"nodeName": f"{zone}-1"}, "status": READY}, APPS
            )

    def objects(self):
        return [obj | {"kind": kind} for kind in KINDS for obj in self.store.all(KINDS[kind].resource.plural)]

    async def run(self, operation, timeout=1):
        """Finishes what there is, or else begins."""
        replacer = Replacer(client_of(self), Patience(api_server=1, binding=1))
        source = Copies if operation is Operation.MOVE else GivenVolumes
        runner = Runner(replacer, operation, source, Limits(timeout, 1), ProgressDisplay())
        if records := await read_records(replacer.client):
            return await runner.resume([(record, outcome_of(record)) for record in records])
        if operation is Operation.MOVE:
            jobs = plan_move(self.objects(), to_zone="b")
        else:
            jobs = Planner(placement_of(self.objects()), APPS, {name: f"former-{name}" for name in NAMES}).plan()
        return await runner.carry_out([job for job in jobs if job.members])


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


def stages(world):
    return [record.stage for record in asyncio.run(read_records(client_of(world)))]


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
