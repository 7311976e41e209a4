"""No command shows a tick beside something that is stuck or was not judged, and a sound cluster gets its ticks."""

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, DRIVER_ZONE, HOSTNAME, ZONE, claim, named, pod, storage_class
from tests.unit.diagnose.scenes import (
    ago,
    attachment,
    bound,
    capacity,
    deployment,
    in_place,
    lease,
    stored,
    volume,
    warning,
)

NODES = objects.zonal_nodes("ab")
CLASSES = [
    storage_class("late"),
    storage_class("now", immediate=True),
    storage_class("local", "kubernetes.io/no-provisioner"),
]
CLAIM, VOLUME = map(stored, bound("data", in_place(ZONE, "a"), storageClassName="late"))
CLAIM["spec"]["storageClassName"] = "late"
VOLUME["spec"]["claimRef"]["uid"] = CLAIM["metadata"]["uid"]
STARTING = stored(pod("web", ["data"], nodeName="a-1"), phase="Pending")
RUNNING = stored(STARTING, phase="Running")
SOUND = [*NODES, *CLASSES, CLAIM, VOLUME, RUNNING]
MOUNT_FAILS = [STARTING, warning(STARTING, "FailedMount", "wrong fs type")]
NEWER_EVENT = named("Event", "web.1", APPS, type="Warning", reason="FailedMount", note="wrong fs type") | {
    "apiVersion": "events.k8s.io/v1",
    "regarding": {"kind": "Pod", "namespace": APPS, "name": "web"},
}
REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "cannot allocate all claims"}]}
RESIZE_FAILED = {"type": "ControllerResizeError", "status": "True", "message": "too large"}
NOT_READY = {"conditions": [{"type": "Ready", "status": "False"}]}
CREATING = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "ContainerCreating"}}}]}
NO_DRIVER = [named("CSINode", "a-1", spec={"drivers": None})]
SICK_NODE = objects.node(
    "a-1", {ZONE: "a", DRIVER_ZONE: "a"}, [DRIVER_ZONE], taints=[{"key": "node.kubernetes.io/not-ready"}]
)
DATABASE = stored(objects.stateful_set("db", "late", 1))
SNAPSHOT_SOURCE = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"}
UNFINISHED = {
    "apiVersion": "snapshot.storage.k8s.io/v1",
    "kind": "VolumeSnapshot",
    "metadata": {"name": "nightly", "namespace": APPS},
    "status": {"readyToUse": False},
}
WITH_CAPACITY = named("CSIDriver", DRIVER, spec={"storageCapacity": True})


def new_pod(class_name="late", **claim_spec):
    return [claim("new", class_name, **claim_spec), pod("new", ["new"])]


def without_uid(obj):
    return obj | {"metadata": {key: value for key, value in obj["metadata"].items() if key != "uid"}}


# Each has the objects that are laid over the sound cluster, the command, the mark, and words of the answer.
CASES = {
    "a claim that its pod cannot mount": (MOUNT_FAILS, "explain pvc/data", "!", "wrong fs type"),
    "a PV that its pod cannot mount": (MOUNT_FAILS, "explain pv/pv-data", "!", "wrong fs type"),
    "doctor beside such a pod": (MOUNT_FAILS, "doctor", "!", "pod/apps/web"),
    "a claim whose PV cannot be attached": (
        [attachment("pv-data", "a-1", attachError={"message": "no such disk"})],
        "explain pvc/data",
        "✗",
        "no such disk",
    ),
    "a resize that has failed": (
        [CLAIM | {"status": {"phase": "Bound", "conditions": [RESIZE_FAILED]}}],
        "explain pvc/data",
        "✗",
        "too large",
    ),
    "an inline in-tree disk whose driver is missing": (
        [pod("new", volumes=[{"name": "disk", "awsElasticBlockStore": {"volumeID": "vol-1"}}])],
        "explain pod/new",
        "✗",
        "ebs.csi.aws.com",
    ),
    "a claim whose PV has failed": ([stored(VOLUME, phase="Failed")], "explain pvc/data", "✗", "Failed"),
    "a warning in the newer Events API": ([STARTING, NEWER_EVENT], "explain pod/web", "✗", "wrong fs type"),
    "a lost claim": ([stored(CLAIM, phase="Lost")], "explain pvc/data", "!", "binds to"),
    "a claim without its driver": ([*NO_DRIVER, STARTING], "explain pvc/data", "✗", DRIVER),
    "a PV without its driver": (NO_DRIVER, "explain pv/pv-data", "✗", DRIVER),
    "one cause for all three": ([*NO_DRIVER, STARTING], "explain", "✗", "3 are stuck, with 1 cause"),
    "a PV on a node that is gone": ([attachment("pv-data", "gone", attached=True)], "explain pv/pv-data", "!", "gone"),
    "a PV whose claim is missing": (bound("other")[1:], "explain pv/pv-other", "!", "is not in the files"),
    "a running pod that cannot mount again": (
        [stored(RUNNING, status=CREATING), MOUNT_FAILS[1]],
        "explain pod/web",
        "✗",
        "wrong fs type",
    ),
    "a running pod that is not ready": ([stored(RUNNING, status=NOT_READY)], "explain pod/web", "!", "not ready"),
    "a pod in an unknown state": ([stored(RUNNING, phase="Unknown")], "explain", "!", "Unknown"),
    "a running pod on a sick node": (SICK_NODE, "explain pod/web", "!", "not ready"),
    "a running pod with a sick volume": (
        [warning(RUNNING, "VolumeConditionAbnormal", "the disk is failing")],
        "explain",
        "!",
        "the disk is failing",
    ),
    "a running pod whose claim is deleted": (
        [stored(CLAIM, deletionTimestamp=ago(5))],
        "explain pod/web",
        "!",
        "being deleted",
    ),
    "a resize that fails": ([warning(CLAIM, "VolumeResizeFailed", "over quota")], "explain", "!", "over quota"),
    "a dead sidecar with nothing to do": ([lease(3600)], "explain", "!", "has expired"),
    "doctor beside that sidecar": ([lease(3600)], "doctor", "!", "has expired"),
    "a StatefulSet that cannot create its claim": (
        [DATABASE, warning(DATABASE, "FailedCreate", "exceeded quota")],
        "explain",
        "✗",
        "sts/apps/db",
    ),
    "doctor without a sidecar": ([], "doctor", "!", "No sidecar was checked"),
    "a manifest that names a free PV": (
        [volume("free", storageClassName=""), claim("new", "", volumeName="free")],
        "explain pvc/new",
        "!",
        "binds to PV free",
    ),
    "two manifests that name one PV": (
        [volume("free", storageClassName=""), claim("one", "", volumeName="free"), claim("two", "", volumeName="free")],
        "plan",
        "✗",
        "belongs to claim apps/one",
    ),
    "a Released PV in a dump without UIDs": (
        [
            volume("kept", phase="Released", storageClassName="local", claimRef={"namespace": APPS, "name": "new"}),
            without_uid(stored(claim("new", "local"), phase="Pending")),
        ],
        "explain pvc/new",
        "✗",
        "PV kept, which is Released",
    ),
    "a free PV that no node reaches": (
        [volume("free", in_place(HOSTNAME, "typo"), storageClassName="local"), *new_pod("local")],
        "explain pod/new",
        "✗",
        f"PV free, which fits claim new, needs {HOSTNAME}=typo",
    ),
    "a pod that the scheduler refuses": (
        [stored(pod("new"), phase="Pending", status=REFUSED)],
        "plan",
        "!",
        "cannot allocate all claims",
    ),
    "a clone for another node than its source's": (
        new_pod(node="b-1", dataSource={"kind": "PersistentVolumeClaim", "name": "data"}),
        "plan",
        "!",
        "is a copy of",
    ),
    "a snapshot that is not in the files": (new_pod(dataSource=SNAPSHOT_SOURCE), "plan", "!", "is not checked"),
    "the same for explain": (new_pod(dataSource=SNAPSHOT_SOURCE), "explain pod/new", "!", "is not checked"),
    "a snapshot without a UID": ([UNFINISHED, *new_pod(dataSource=SNAPSHOT_SOURCE)], "plan", "✗", "nightly"),
    "a populator": (
        new_pod(dataSourceRef={"apiGroup": "example.com", "kind": "Image", "name": "base"}),
        "plan",
        "!",
        "is not checked",
    ),
    "a provisioner that is no driver": (
        [storage_class("path", "example.com/local-path"), *new_pod("path")],
        "plan",
        "!",
        "is not checked",
    ),
    "a quota": ([*new_pod(), named("ResourceQuota", "q", spec={"hard": {"pods": 1}})], "plan", "!", "ResourceQuota"),
    "a scheduling gate": ([pod("new", schedulingGates=[{"name": "wait"}])], "plan", "!", "scheduling gate wait"),
    "another scheduler": ([pod("new", schedulerName="batch")], "explain pod/new", "!", "batch"),
    "an Immediate claim without room": (
        [WITH_CAPACITY, capacity("small", "now", {}, "1Gi"), *new_pod("now", size="2Gi")],
        "plan",
        "!",
        "has room for 2Gi",
    ),
    "a rolling update with ReadWriteOncePod": (
        [claim("new", "late", accessModes=["ReadWriteOncePod"]), deployment("app", 1, ["new"])],
        "plan",
        "!",
        "ReadWriteOncePod, so a rolling update hangs",
    ),
}


def mark_of(ran):
    return ran.out.splitlines()[1][0]


@pytest.mark.parametrize(("changes", "command", "mark", "words"), CASES.values(), ids=CASES)
def test_no_tick_beside_a_fault_or_a_gap(ask, changes, command, mark, words):
    ran = ask([*SOUND, *changes], *command.split(), output="text")
    assert (mark_of(ran), ran.status) == (mark, int(mark == "✗")), ran.out
    assert words in ran.out


@pytest.mark.parametrize("command", ["explain", "explain pvc/data", "explain pv/pv-data", "explain pod/web", "plan"])
def test_a_sound_cluster_gets_its_ticks_whatever_went_wrong_before_the_pod_started(ask, command):
    history = [MOUNT_FAILS[1], warning(CLAIM, "ProvisioningFailed", "timed out"), lease(0)]
    manifests = new_pod() if command == "plan" else []
    assert mark_of(ask([*SOUND, *history, *manifests], *command.split(), output="text")) == "✓"
