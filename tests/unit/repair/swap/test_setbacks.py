"""What a move does when the cluster does not go along with it."""

import asyncio

import msgspec
import pytest

from provisioner.devcluster.objects import APPS
from provisioner.kube.api.types import PROVISIONED_BY
from provisioner.kube.transport import Reply
from provisioner.repair.replace.waiting import Patience
from provisioner.repair.swap.outcomes import Status
from provisioner.volumes.repairs import HELD, Operation
from tests.harness.labelling import volume
from tests.simulation.rest import address_of, answer
from tests.simulation.store import Refused
from tests.unit.repair.scenes import bound, pod, released
from tests.unit.repair.swap.world import CLAIMS, NAMES, POLICY, PVS, World, stages

OLD_DISKS = [f"pv-{name}" for name in NAMES]


class FewLooks(Patience):
    """A wait ends after some looks, so that no test depends on the clock."""

    async def until(self, look, seconds):
        for _ in range(5):
            if found := await self.persist(look):
                return found
        return None


def move(world, **limits):
    world.patience = FewLooks(api_server=0)
    return asyncio.run(world.run(Operation.MOVE, **limits))


def refusal(code, message):
    return Reply(code, msgspec.json.encode(Refused(code, message).status), retry_after="0")


def assert_undone(world, outcome):
    assert (outcome.status, world.handles()) == (Status.UNDONE, OLD_DISKS)
    assert set(OLD_DISKS) <= world.disks and HELD not in str(world.store.all(PVS))


@pytest.mark.parametrize("zone", ["a", None], ids=["running", "pending"])
@pytest.mark.parametrize(("gets_node", "status"), [(True, Status.DONE), (False, Status.NOT_READY)])
def test_a_pod_that_was_not_ready_must_get_a_node_before_the_move_is_done(zone, gets_node, status):
    class Unready(World):
        def _start_pod(self):
            if self.volume(NAMES[-1]) and "copy-" in str(self.volume(NAMES[-1])):
                self.put_pod("b" if gets_node else None)

        def put_pod(self, zone):
            if self.store.all("pods"):
                self.store.delete("pods", "db-0", APPS)
            phase = "Running" if zone else "Pending"
            self.store.create("pods", pod("db-0", NAMES, zone) | {"status": {"phase": phase}}, APPS)

    world = Unready()
    world.put_pod(zone)
    [outcome] = move(world)
    assert all(handle.startswith("copy-") for handle in world.handles())
    assert (outcome.status, stages(world)) == (status, [] if gets_node else ["waiting"])


def test_the_command_that_frees_the_old_disks_leaves_out_one_that_another_pv_has():
    world = World()
    twin = released("twin", "a", "other")
    twin["spec"]["csi"]["volumeHandle"] = "pv-data-db-0"
    world.store.create(PVS, twin)
    [outcome] = move(world)
    shared, own = (change.kept_volume for change in outcome.claims)
    assert outcome.status is Status.DONE
    assert own in outcome.free_old_disks and shared not in outcome.free_old_disks
    assert f"Another PV has the disk of PV {shared} too, so keep its policy Retain." in outcome.notes


def test_a_budget_that_lets_only_one_of_two_pods_go_undoes_the_move_without_waiting():
    class BudgetOfOne(World):
        async def exchange(self, request, authorization):
            if "/eviction" in request.target and not self.store.find("pods", "db-0", APPS):
                return refusal(429, "Cannot evict pod as it would violate the pod's disruption budget.")
            return await super().exchange(request, authorization)

    world = BudgetOfOne(more=[pod("reader", NAMES, "a", owner=("ReplicaSet", "reader"))])
    [outcome] = move(world, max_unavailable=2)
    assert_undone(world, outcome)
    assert "does not let pod reader be down together with pod db-0" in outcome.cause


@pytest.mark.parametrize(
    "is_refused",
    [lambda name, disk: name.startswith("pv-") and disk.startswith("copy-"), lambda name, _: "-kept-" in name],
    ids=["the new disk's", "the kept disk's"],
)
def test_a_pv_that_admission_refuses_is_found_while_there_is_a_way_back(is_refused):
    class WithAdmission(World):
        async def exchange(self, request, authorization):
            address = address_of(request.target)
            if (request.method, address.plural) == ("POST", PVS) and "dryRun" in address.query:
                return answer(self.store, request)
            return await super().exchange(request, authorization)

    def admit(plural, old, new):
        if plural == PVS and is_refused(new["metadata"]["name"], new["spec"]["csi"]["volumeHandle"]):
            raise Refused(403, "denied by a policy")

    world = WithAdmission()
    world.store.admission.append(admit)
    [outcome] = move(world)
    assert_undone(world, outcome)
    assert "denied by a policy" in outcome.cause


def test_a_copy_whose_claim_goes_just_before_it_is_retained_is_not_used():
    class LosesTheCopy(World):
        async def exchange(self, request, authorization):
            address = address_of(request.target)
            if request.method == "PATCH" and address.name.startswith("copy-") and b"Retain" in request.body:
                self.store.delete(CLAIMS, self.store.get(PVS, address.name)["spec"]["claimRef"]["name"], APPS)
                self.disks.remove(address.name)  # A sidecar has seen the PV Released, with the policy Delete.
            return await super().exchange(request, authorization)

    world = LosesTheCopy()
    [outcome] = move(world)
    assert_undone(world, outcome)
    assert "deleted the temporary claim" in outcome.cause


def test_no_further_group_is_tried_once_the_api_server_has_stayed_away():
    class GoesAway(World):
        async def exchange(self, request, authorization):
            if address_of(request.target).plural == "secrets":  # The run has read the records before it goes.
                return await super().exchange(request, authorization)
            unanswered.append(address_of(request.target).name)
            return refusal(503, "unavailable")

    unanswered = []
    outcomes = move(GoesAway(more=bound("second", "a") + bound("third", "a")))
    assert [outcome.status for outcome in outcomes] == [Status.REFUSED, Status.POSTPONED, Status.POSTPONED]
    assert set(unanswered) == {"pv-data-db-0"}


def test_no_move_begins_under_an_immediate_class_with_an_available_pv_that_fits():
    world = World()
    world.store.patch("storageclasses", "fast", {"volumeBindingMode": "Immediate"})
    world.store.create(PVS, volume("spare", storageClassName="fast"))
    version = world.store.version
    [outcome] = move(world)
    assert (outcome.status, world.store.version) == (Status.REFUSED, version)
    assert "Available PV spare" in outcome.cause


def test_a_pv_that_kubernetes_binds_in_place_of_the_copy_is_neither_used_nor_deleted():
    """It has become Available since the plan."""

    class BindsSpare(World):
        def _snapshot_and_restore(self):
            unbound = [claim["metadata"] for claim in self.store.all(CLAIMS) if "volumeName" not in claim["spec"]]
            if unbound and not self.store.find(PVS, "spare"):
                name, uid = unbound[0]["name"], unbound[0]["uid"]
                spare = released("spare", "b", name, "Delete")
                spare["spec"]["claimRef"]["uid"] = uid
                annotations = {PROVISIONED_BY: "mock", "pv.kubernetes.io/bound-by-controller": "yes"}
                spare["metadata"]["annotations"] = annotations
                self.store.create(PVS, spare)
                self.store.patch(CLAIMS, name, {"spec": {"volumeName": "spare"}}, APPS)
            super()._snapshot_and_restore()

    world = BindsSpare()
    world.disks.add("spare")
    world.store.patch("storageclasses", "fast", {"volumeBindingMode": "Immediate"})
    [outcome] = move(world)
    assert_undone(world, outcome)
    assert "spare" in world.disks and world.store.get(PVS, "spare")["spec"][POLICY] == "Retain"


@pytest.mark.parametrize("failures", [[], ["The pool is full."]], ids=["alone", "after a real failure"])
def test_a_conflict_of_the_pv_controller_is_not_quoted_as_what_holds_up_a_restore(failures, capsys):
    conflict = (
        'Error saving claim: Operation cannot be fulfilled on persistentvolumeclaims "copy": the object has been '
        "modified; please apply your changes to the latest version and try again"
    )
    warnings = [
        {"metadata": {"name": f"e-{minute}"}, "message": message, "lastTimestamp": f"2026-01-01T00:0{minute}:00Z"}
        for minute, message in enumerate([*failures, conflict])
    ]

    class NeverRestores(World):
        def _snapshot_and_restore(self):
            for snapshot in self.store.all("volumesnapshots"):
                self.store.patch(
                    "volumesnapshots", snapshot["metadata"]["name"], {"status": {"readyToUse": True}}, APPS
                )

        async def exchange(self, request, authorization):
            if "/events" in request.target:
                return Reply(200, msgspec.json.encode({"metadata": {}, "items": warnings}))
            return await super().exchange(request, authorization)

    [outcome] = move(NeverRestores())
    assert outcome.cause == " ".join(["The time ran out while restoring the snapshot.", *failures])
    progress = capsys.readouterr().err
    assert "restoring the snapshot" in progress and "Error saving claim" not in progress
