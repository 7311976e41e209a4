"""What the cluster reports outranks the model, and a tick needs evidence."""

import shlex

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI, DRIVER, claim, named, node, pod, storage_class
from tests.unit.diagnose.scenes import ago, attachment, bound, controller, lease, stored, volume, warning

HOUR = 3600
CLUSTER = [*objects.zonal_nodes("ab"), storage_class("now", immediate=True), storage_class("late")]
YOUNG = stored(claim("data", "now"), phase="Pending")
OLD = stored(claim("data", "now"), HOUR, "Pending")
ELECTING = stored(controller("--leader-election"))
SCALED_DOWN = ELECTING | {"spec": ELECTING["spec"] | {"replicas": 0}}


def waiting(reason):
    return {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": reason}}}]}


def failed(message):
    return [YOUNG, warning(YOUNG, "ProvisioningFailed", message)]


CRASHING = stored(pod("c-1", labels={"app": "controller"}, namespace=CSI), 0, "Running", waiting("CrashLoopBackOff"))
WAITING = stored(claim("data", "late"), HOUR, "Pending")
REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "2 Insufficient cpu."}]}
POINTER = " See: csi-provisioner explain pvc/data -n apps"
STUCK_CLAIMS = {
    "expired Lease": ([YOUNG, lease(HOUR)], "has expired", "reach the driver's socket"),
    "no leader yet": ([YOUNG, ELECTING, lease(0, "other")], "has become the leader", "logs deployment/controller"),
    "scaled down": ([YOUNG, SCALED_DOWN], "has 0 replicas", "--replicas=1 -n csi"),
    "crashing": ([YOUNG, ELECTING, CRASHING, lease(0)], "CrashLoopBackOff", "describe pod/c-1 -n csi"),
    "long wait": ([OLD, lease(0)], "has waited 60 minutes", "Events expire"),
    "missing Secret": (failed(f'secrets "key" not found.{POINTER}'), '"key" not found.', "Create that Secret"),
    "misspelt parameter": (failed("code = InvalidArgument desc = tpye"), "tpye", "class's parameters"),
    "an error that we do not know": (failed("the moon is full"), "the moon is full", "logs"),
    "its pod is refused": ([WAITING, stored(pod("web", ["data"]), status=REFUSED)], "Insufficient cpu", "requests"),
    "a finalizer holds it": (
        [stored(claim("data", "now"), deletionTimestamp=ago(HOUR), finalizers=["example.com/hold"])],
        "finalizer example.com/hold",
        "owns the finalizer",
    ),
}


@pytest.mark.parametrize(("scene", "cause", "remedy"), STUCK_CLAIMS.values(), ids=STUCK_CLAIMS)
def test_a_claim_that_the_model_finds_sound_is_stuck_if_the_cluster_says_so(ask, scene, cause, remedy):
    ran = ask([*CLUSTER, *scene], "explain", "pvc/data")
    assert (ran.status, ran.json["state"]) == (1, "Stuck")
    assert cause in ran.json["summary"] and remedy in ran.json["wayOut"]
    assert "csi-provisioner explain" not in ran.out


UNPROVEN_CLAIMS = {
    "young, with a leader": [YOUNG, ELECTING, lease(0)],
    "a Lease left by a sidecar that no longer elects": [YOUNG, controller(), lease(HOUR)],
    "an old dump": [OLD, lease(HOUR), lease(HOUR, "a-1", "kube-node-lease")],
    "an event about an earlier claim": [YOUNG, warning(stored(YOUNG, uid="earlier"), "ProvisioningFailed", "no")],
    "no pod yet": [WAITING],
    "an old claim of a new pod": [stored(claim("data", "late", node="a-1"), HOUR), stored(pod("web", ["data"]))],
}


@pytest.mark.parametrize("scene", UNPROVEN_CLAIMS.values(), ids=UNPROVEN_CLAIMS)
def test_a_pending_claim_with_nothing_against_it_is_not_stuck_and_gets_no_tick(ask, scene):
    ran = ask([*CLUSTER, *scene], "explain", "pvc/data", output="text")
    assert ran.status == 0 and ran.out.splitlines()[1].startswith("! ")


def test_a_bound_claim_and_a_running_pod_get_their_tick_even_if_the_sidecar_is_dead(ask):
    scene = [*CLUSTER, *bound("data"), stored(pod("it", ["data"], nodeName="a-1"), HOUR, "Running"), lease(HOUR)]
    for name in ("pvc/data", "pod/it", "pv/pv-data"):
        assert ask(scene, "explain", name, output="text").out.splitlines()[1].startswith("✓ ")


def placed(age=0, phase="Pending", status=None, on="a-1", **metadata):
    return stored(pod("it", ["data"], nodeName=on), age, phase, status, **metadata)


DOWN = node("down", {}, [], taints=[{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}])
STUCK_PODS = {
    "mount fails": ([placed(), warning(placed(), "FailedMount", "bad superblock")], "bad superblock"),
    "attach fails": ([placed(), attachment("pv-data", "a-1", attachError={"message": "no slot"})], "no slot"),
    "image": ([placed(status=waiting("ImagePullBackOff"))], "main is in ImagePullBackOff"),
    "never starts": ([placed(HOUR)], "has not started in 60 minutes"),
    "node down": ([*DOWN, placed(phase="Running", on="down")], "node down is unreachable"),
    "no scheduler": ([stored(pod("it", schedulerName="typo"), HOUR)], "for the scheduler typo"),
    "gated": ([stored(pod("it", schedulingGates=[{"name": "quota"}]), HOUR)], "gate quota"),
    "only an event": ([pod("it"), warning(pod("it"), "FailedScheduling", "no licence")], "no licence"),
    "ended, not gone": ([placed(phase="Succeeded", deletionTimestamp=ago(HOUR))], "deletion hangs"),
    "finalizer": ([placed(deletionTimestamp=ago(HOUR), finalizers=["a/b"])], "finalizer a/b"),
}


@pytest.mark.parametrize(("scene", "cause"), STUCK_PODS.values(), ids=STUCK_PODS)
def test_a_pod_that_the_model_finds_sound_is_stuck_if_the_cluster_says_so(ask, scene, cause):
    ran = ask([*CLUSTER, *bound("data"), *scene], "explain", "pod/it")
    assert ran.status == 1 and cause in ran.json["summary"] and ran.json["wayOut"]


@pytest.mark.parametrize("young", [placed(), placed(deletionTimestamp=ago(0)), stored(pod("it"), phase="Pending")])
def test_a_pod_that_is_just_starting_or_stopping_is_not_stuck_and_not_confirmed(ask, young):
    ran = ask([*CLUSTER, *bound("data"), young], "explain", "pod/it")
    assert (ran.status, ran.json["confirmed"]) == (0, False)


def released(age=HOUR, phase="Released", policy="Delete", name="v", **metadata):
    owner = {"namespace": APPS, "name": "data", "uid": "earlier"}
    made = volume(name, claimRef=owner, persistentVolumeReclaimPolicy=policy)
    return stored(made, HOUR, phase, {"lastPhaseTransitionTime": ago(age), "message": "no deleter"}, **metadata)


VOLUMES = {
    "just released": ([released(0)], 0, "about to be deleted"),
    "retained": ([released(policy="Retain")], 0, "it is kept"),
    "not deleted": ([released()], 1, f"for the sidecar of {DRIVER} to delete it"),
    "sidecar dead": ([released(0), lease(HOUR)], 1, "has expired"),
    "stale attachment": ([released(), attachment("v", "gone")], 1, "VolumeAttachment v-on-gone"),
    "driver refuses": ([released(0), warning(released(), "VolumeFailedDelete", "has snapshots")], 1, "has snapshots"),
    "failed": ([released(phase="Failed")], 1, "no deleter"),
    "deleted while bound": ([released(phase="Bound", deletionTimestamp=ago(0))], 1, "still bound to claim apps/data"),
    "finalizer": ([released(policy="Retain", deletionTimestamp=ago(HOUR), finalizers=["a/b"])], 1, "finalizer a/b"),
}


@pytest.mark.parametrize(("scene", "status", "words"), VOLUMES.values(), ids=VOLUMES)
def test_a_pv_says_why_it_is_still_there(ask, scene, status, words):
    ran = ask([*CLUSTER, *scene], "explain", "pv/v", output="text")
    assert ran.status == status and words in ran.out


def test_a_name_stays_one_word_in_a_command_to_copy(ask):
    name = "x$(touch y)"
    command = ask([released(policy="Retain", name=name)], "explain", f"pv/{name}").json["wayOut"].split("`")[1]
    assert f"'pv/{name}'" in command and shlex.split(command)[:4] == [
        "csi-provisioner",
        "rebind",
        "pvc/data",
        f"pv/{name}",
    ]


def test_the_sidecars_flags_come_from_its_workload_and_the_command_line_wins(ask):
    scene = [*CLUSTER, YOUNG, controller("--volume-name-prefix=disk")]
    said = ask(scene, "explain", "pvc/data").json
    assert said["request"]["name"].startswith("disk-") and "deployment/controller" in " ".join(said["notes"])
    assert ask(scene, "explain", "pvc/data", "--volume-name-prefix=own").json["request"]["name"].startswith("own-")


def test_a_per_node_sidecar_asks_only_for_its_own_node(ask):
    said = ask([*CLUSTER, YOUNG], "explain", "pvc/data", "--node-deployment").json
    assert len(said["request"]["accessibilityRequirements"]["requisite"]) == 1
    ran = ask(
        [*CLUSTER, YOUNG], "explain", "pvc/data", "--node-deployment", "--node-deployment-immediate-binding=false"
    )
    assert ran.status == 1 and "leave such claims alone" in ran.json["summary"]


def test_a_source_in_another_namespace_needs_a_grant(ask):
    def grant(namespace):
        users = [{"group": "", "kind": "PersistentVolumeClaim", "namespace": namespace}]
        spec = {"from": users, "to": [{"group": "", "kind": "PersistentVolumeClaim"}]}
        return named("ReferenceGrant", "g", "other", spec=spec)

    source = {"kind": "PersistentVolumeClaim", "name": "old", "namespace": "other"}
    scene = [*CLUSTER, claim("data", "now", dataSourceRef=source)]
    command = ("explain", "pvc/data", "--feature-gates=CrossNamespaceVolumeDataSource=true")
    assert "No ReferenceGrant" in ask([*scene, grant("elsewhere")], *command).json["summary"]
    assert ask([*scene, grant(APPS)], *command).status == 0
