"""A cluster in memory for a move or a rebind. Its controllers answer at once. tests/cluster has the real ones."""

import asyncio
from copy import deepcopy

import msgspec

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
from provisioner.volumes.repairs import HELD, Operation
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store
from tests.unit.repair.scenes import BASE, READY, database, placement_of, plan_move, released

PVS, CLAIMS, POLICY = "persistentvolumes", "persistentvolumeclaims", "persistentVolumeReclaimPolicy"
NAMES = ("data-db-0", "log-db-0")


class Killed(Exception):
    pass


class World(StoreTransport):
    """A StatefulSet's pod with two claims in zone a, and their former disks in zone c."""

    patience = Patience(api_server=1, binding=1)

    def __init__(self, restores_in="b", more=()):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self.restores_in, self.writes_left = restores_in, -1
        self.disks = {f"{prefix}-{name}" for prefix in ("pv", "former") for name in NAMES}
        former = [released(f"former-{name}", "c", name) for name in NAMES]
        for obj in deepcopy(BASE + database("a", ("data", "log")) + former + list(more)):
            plural, namespace = KINDS[obj["kind"]].resource.plural, obj["metadata"].get("namespace", "")
            stored = self.store.create(plural, obj, namespace)
            stored["metadata"]["uid"] = obj["metadata"].get("uid", stored["metadata"]["uid"])
            stored["status"] = obj.get("status", {})
        self.pod = self.store.get("pods", "db-0", APPS)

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
                writers = [pod for pod in self.store.all("pods") if "nodeName" in pod["spec"]]
                assert name.endswith("first") or not writers, "the last snapshot lacks writes"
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
            if "claimRef" not in pv["spec"]:
                pv["status"] = {"phase": "Available"}
                continue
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

    async def run(self, operation, timeout=1, max_unavailable=1):
        """Finishes what there is, or else begins. Returns the outcomes."""
        replacer = Replacer(client_of(self), self.patience)
        source = Copies if operation is Operation.MOVE else GivenVolumes
        runner = Runner(replacer, operation, source, Limits(timeout, max_unavailable), ProgressDisplay())
        if records := await read_records(replacer.client):
            begun = [(record, outcome_of(record)) for record in records]
            await runner.resume(begun)
            return [outcome for _, outcome in begun]
        if operation is Operation.MOVE:
            jobs = plan_move(self.objects(), to_zone="b", max_unavailable=max_unavailable)
        else:
            jobs = Planner(placement_of(self.objects()), APPS, {name: f"former-{name}" for name in NAMES}).plan()
        await runner.carry_out([job for job in jobs if job.members])
        return [job.outcome for job in jobs]


def stages(world):
    return [record.stage for record in asyncio.run(read_records(client_of(world)))]
