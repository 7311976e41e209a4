import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, DRIVER_ZONE, ZONE
from provisioner.errors import Refusal
from provisioner.kube.api.types import Meta
from provisioner.repair.move.eligibility import SnapshotClass
from tests.harness.labelling import volume
from tests.unit.repair.scenes import BASE, bound, database, plan_move, pod

CORDONED_B = objects.node("b-1", {ZONE: "b", DRIVER_ZONE: "b"}, [DRIVER_ZONE], unschedulable=True)


def moves(jobs):
    return {
        change.name: change.to_zone if job.outcome.status == "planned" else job.outcome.status
        for job in jobs
        for change in job.outcome.claims
    }


def test_the_claims_of_one_pod_move_together_also_while_it_is_scaled_away():
    made = database("aa", ("data", "log"))
    [job] = plan_move(BASE + made, "data-db-1", to_zone="b")
    assert (moves([job]), job.outcome.pods, job.target.node) == ({"data-db-1": "b", "log-db-1": "b"}, ["db-1"], "b-1")
    [job] = plan_move(BASE + [obj for obj in made if obj["kind"] != "Pod"], "data-db-1", to_zone="b")
    assert (moves([job]), job.outcome.pods) == ({"data-db-1": "b", "log-db-1": "b"}, [])


def test_emptying_a_zone_keeps_a_stateful_set_spread_even_if_the_zone_has_no_nodes_left():
    nodes = [obj for obj in BASE if obj["metadata"]["name"] != "a-1"]
    jobs = plan_move(nodes + database("aaab"), from_zone="a")
    assert moves(jobs) == {"data-db-0": "c", "data-db-1": "b", "data-db-2": "c"}


def test_each_pod_is_judged_with_those_before_it_in_their_new_zones():
    jobs = plan_move(BASE + database("ab", affinity=objects.apart({"app": "db"})), to_zone="c")
    assert moves(jobs) == {"data-db-0": "c", "data-db-1": "refused"}


def test_the_claim_of_a_replica_that_was_scaled_away_needs_no_zone_of_its_own():
    made = database("bc", affinity=objects.apart({"app": "db"})) + bound("data-db-2", "a")
    assert moves(plan_move(BASE + made, from_zone="a")) == {"data-db-2": "b"}


def test_without_a_target_only_what_keeps_a_pod_from_running_moves():
    split = [*bound("one", "a"), *bound("two", "b"), pod("stuck", ["one", "two"], owner=None)]
    assert moves(plan_move(BASE + CORDONED_B + split + database("c"))) == {"two": "a", "data-db-0": "unchanged"}


def test_a_claim_that_nothing_names_avoids_a_cordoned_zone():
    assert moves(plan_move(BASE + CORDONED_B + bound("idle", "a"), from_zone="a")) == {"idle": "c"}


def test_a_change_of_class_stays_in_the_zone_and_leaves_the_pods_other_claims():
    made = [*BASE, objects.storage_class("slow"), *database("b", ("data", "log"))]
    [job] = plan_move(made, "log-db-0", class_name="slow")
    assert (moves([job]), job.members[0].class_name) == ({"log-db-0": "b"}, "slow")
    assert moves(plan_move(made, "log-db-0", class_name="fast"))["log-db-0"] == "unchanged"


def in_order(made):
    made[0]["spec"]["podManagementPolicy"] = "OrderedReady"
    return [obj for obj in made if obj["metadata"]["name"] != "db-0"]


def owned_by_its_pod(made):
    made[0]["metadata"]["ownerReferences"] = [{"kind": "Pod", "name": "p"}]
    return made


DATA = bound("data-db-1", "a")
TWO_PODS = [pod(name, ["data-db-1"], "a", ("ReplicaSet", "web-1")) for name in ("web-1-x", "web-1-y")]
SECRET_BY_CLAIM = {"csi.storage.k8s.io/node-stage-secret-name": "${pvc.name}"}


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        (bound("data-db-1", "a", accessModes=["ReadWriteMany"]), "is ReadWriteMany"),
        (bound("data-db-1", "a", source={"nfs": {"server": "s", "path": "/"}}), "not a CSI volume"),
        (owned_by_its_pod(bound("data-db-1", "a")), "an eviction would delete it"),
        ([objects.claim("data-db-1", "fast") | {"status": {"phase": "Pending"}}], "is Pending and not Bound"),
        ([*DATA, pod("loner", ["data-db-1"], "a", None)], "loner has no controller"),
        ([*DATA, pod("batch", ["data-db-1"], "a", ("Job", "batch"))], "belongs to Job batch"),
        ([*DATA, *TWO_PODS], "must all be down at once"),
        (database("aa", nodeSelector={ZONE: "a"}), "Pod db-1 could not run there"),
        (database("aa", nodeName="a-1"), "its nodeName is a-1"),
        (in_order(database("aa")), "while pod db-0 is not ready"),
        ([*DATA, objects.storage_class("fast", allowed=[{ZONE: ["a"]}])], "allowedTopologies of class fast"),
        ([*DATA, objects.storage_class("fast", "other.example.com")], "cannot restore a snapshot"),
        ([*DATA, objects.storage_class("fast", parameters=SECRET_BY_CLAIM)], "finds a Secret by each claim"),
        (
            [*DATA, objects.storage_class("fast", immediate=True), volume("spare", storageClassName="fast")],
            "PV spare would be taken for the copy",
        ),
    ],
)
def test_what_is_refused(made, cause):
    [job] = plan_move(BASE + made, "data-db-1", to_zone="b")
    assert (job.outcome.status, job.members) == ("refused", ())
    assert cause in job.outcome.cause


def test_the_snapshot_class_is_never_guessed():
    def plan(*classes, **wish):
        return plan_move(BASE + DATA, to_zone="b", snapshot_classes=classes, **wish)[0]

    one, two = (SnapshotClass(Meta(name=name), DRIVER) for name in ("one", "two"))
    default = SnapshotClass(
        Meta(name="usual", annotations={"snapshot.storage.kubernetes.io/is-default-class": "true"}), DRIVER
    )
    assert "no VolumeSnapshotClass" in plan().outcome.cause
    assert "--snapshot-class" in plan(one, two).outcome.remedy
    assert plan(one, two, snapshot_class="two").members[0].snapshot_class == "two"
    assert plan(one, default).members[0].snapshot_class == "usual"


def test_emptying_a_zone_names_a_misspelt_zone_and_a_regional_volume():
    regional = bound("wide", "a")
    regional[1]["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"] += ["b"]
    assert moves(plan_move(BASE + regional, from_zone="a")) == {"wide": "unchanged"}
    with pytest.raises(Refusal, match="No node and no PV is in zone 'aa'"):
        plan_move(BASE + regional, from_zone="aa")
