"""Following a remedy loses no data and gives none to a stranger, and no answer holds a password."""

import json
import shlex

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, HOSTNAME
from tests.unit.diagnose.explain.healthy import CLAIM, HOUR, POD, VOLUME, Dump, condition, snapshot, warned
from tests.unit.diagnose.scenes import ago, attachment, bound, in_place, lease, stored, volume

OF_CLAIM, OF_VOLUME, OF_POD = f"pvc/{CLAIM}", f"pv/{VOLUME}", f"pod/{POD}"


def claim_deleted_under_its_pod(dump):
    dump.delete_claim("kubernetes.io/pvc-protection")
    return [OF_CLAIM]


def claim_deleted_under_a_pending_pod(dump):
    dump.replace_pod(nodeSelector={"no": "where"})
    dump.delete_claim("kubernetes.io/pvc-protection")
    return [OF_CLAIM, OF_POD]


def claim_deleted_under_a_pod_that_hangs(dump):
    dump.delete_claim("kubernetes.io/pvc-protection")
    dump.set("pod.metadata.deletionTimestamp", ago(HOUR))
    return [OF_CLAIM, OF_POD]


def claim_held_by_a_finalizer(dump):
    dump.stop_pod()
    dump.delete_claim("example.com/hold")
    return [OF_CLAIM]


def claim_held_by_a_snapshot(dump):
    dump.stop_pod()
    dump.delete_claim("snapshot.storage.kubernetes.io/pvc-as-source-protection")
    dump.add(snapshot("nightly", CLAIM))
    return [OF_CLAIM]


def claim_owned_by_a_pod_on_a_lost_node(dump):
    dump.set("claim.metadata.ownerReferences", [{"kind": "Pod", "name": POD}])
    dump.set("node.spec.taints", [{"key": "node.kubernetes.io/unreachable"}])
    return [OF_POD]


def claim_owned_by_a_pod_that_must_restart(dump):
    dump.set("claim.metadata.ownerReferences", [{"kind": "Pod", "name": POD}])
    dump.grow(condition("FileSystemResizePending", age=HOUR))
    dump.set("volume.spec.capacity.storage", "5Gi")
    return [OF_CLAIM]


def claim_in_the_way_of_an_ephemeral_volume(dump):
    dump.stop_pod()
    dump.add(objects.pod("data", volumes=[{"name": POD, "ephemeral": {"volumeClaimTemplate": {}}}]))
    return ["pod/data"]


def pv_deleted_while_bound(dump):
    dump.replace_pod()
    dump.set("volume.metadata.deletionTimestamp", ago(HOUR))
    return [OF_VOLUME, OF_POD]


def pv_of_a_removed_plugin(dump):
    dump.replace_pod()
    dump.volume["spec"] |= {"csi": None, "rbd": {}}
    return [OF_CLAIM, OF_VOLUME, OF_POD]


def pv_on_a_node_that_is_gone(dump):
    dump.replace_pod()
    dump.set("volume.spec.nodeAffinity.required", in_place(HOSTNAME, "elm"))
    return [OF_CLAIM, OF_VOLUME, OF_POD]


def two_pvs_of_one_disk(dump):
    dump.stop_pod()
    claim, twin = bound("twin")
    twin["spec"]["csi"] = dump.volume["spec"]["csi"]
    dump.add(claim, twin, objects.pod("both", [CLAIM, "twin"]))
    return ["pod/both"]


def released_pv_without_a_sidecar(dump):
    """A claim has the same cause, comes first, and has no data to lose."""
    dump.release()
    dump.add(lease(HOUR), stored(objects.claim("new", "late", node="a-1"), phase="Pending"))
    return [OF_VOLUME]


def released_pv_that_is_attached(dump):
    dump.release()
    dump.add(attachment(VOLUME, "elm", attached=True))
    return [OF_VOLUME]


def failed_pv(dump):
    dump.release()
    dump.set("volume.status.phase", "Failed")
    return [OF_VOLUME]


ENDINGS = [
    *(claim_deleted_under_its_pod, claim_deleted_under_a_pending_pod, claim_deleted_under_a_pod_that_hangs),
    *(claim_held_by_a_finalizer, claim_held_by_a_snapshot, claim_owned_by_a_pod_on_a_lost_node),
    *(claim_in_the_way_of_an_ephemeral_volume, pv_deleted_while_bound, pv_of_a_removed_plugin),
    *(pv_on_a_node_that_is_gone, two_pvs_of_one_disk, released_pv_without_a_sidecar, released_pv_that_is_attached),
    *(failed_pv, claim_owned_by_a_pod_that_must_restart),
]


@pytest.mark.parametrize("stage", ENDINGS)
def test_a_remedy_that_can_end_in_a_deleted_disk_begins_with_retain(ask, stage):
    dump = Dump()
    questions = stage(dump)
    answers = [ask(dump.objects, "explain", question).json for question in questions]
    for said in (*answers, *ask(dump.objects, "explain", "-A").json["groups"]):
        opening, command, *_ = said["wayOut"].split("`")
        *words, patch = shlex.split(command)
        assert "To keep the data, first" in opening and words == ["kubectl", "patch", "pv", VOLUME, "-p"]
        assert json.loads(patch) == {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}
        assert said["wayOut"].count("kubectl patch") == 1
    assert "Retain" in ask(dump.objects, "explain", questions[-1], output="text").out.partition("Remed")[2]


def test_a_pv_that_the_files_lack_is_not_taken_to_have_retain(ask):
    dump = Dump()
    dump.delete_claim("kubernetes.io/pvc-protection")
    dump.drop("PersistentVolume")
    assert ask(dump.objects, "explain", OF_CLAIM).json["wayOut"].startswith("To keep the data, first")


def test_a_released_pv_is_offered_to_one_claim_and_only_in_its_own_namespace(ask):
    owner = {"namespace": APPS, "name": "data", "uid": "earlier"}
    scene = [
        *objects.zonal_nodes("a"),
        objects.storage_class("manual", "kubernetes.io/no-provisioner", immediate=True),
        volume("kept", phase="Released", storageClassName="manual", claimRef=owner),
        objects.claim("photos", "manual"),
        objects.claim("scratch", "manual", namespace="other"),
        objects.claim("greedy", "manual", namespace="other", volumeName="kept"),
        objects.pod("web", ["data"]),
    ]
    offered = {"pv/kept": "data", "pod/web": "data", "pvc/photos": "photos"}
    for question, name in offered.items():
        remedy = ask(scene, "explain", question).json["wayOut"]
        assert remedy.split("`")[1::2] == [f"csi-provisioner rebind pvc/{name} pv/kept -n {APPS}"]
    for question in ("pvc/other/scratch", "pvc/other/greedy"):
        remedy = ask(scene, "explain", question).json["wayOut"]
        assert f"the data of namespace {APPS}" in remedy and "`" not in remedy


@pytest.mark.parametrize("output", ["text", "json", "yaml"])
def test_no_answer_holds_mount_options(ask, output):
    dump = Dump()
    dump.replace_pod(nodeName="a-1")
    dump.add(
        objects.storage_class("share", immediate=True, mountOptions=["password=hunter2"]),
        objects.claim("new", "share"),
        warned(dump.pod, "FailedMount", "Mounting arguments: -t cifs -o vers=3,password=hunter2 //host/share"),
    )
    for question, words in (("pvc/new", "SINGLE_NODE_WRITER"), (OF_POD, "//host/share")):
        out = ask(dump.objects, "explain", question, output=output).out
        assert words in out and "hunter2" not in out
