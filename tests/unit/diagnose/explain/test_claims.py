import msgspec
import pytest

from provisioner.cli import common
from provisioner.cli.sidecar import flags
from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, DRIVER_ZONE, ZONE, claim, named, node, pod, storage_class
from provisioner.diagnose.explain.claims import explain_claim
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.kube.api.types import Claim
from tests.unit.diagnose.scenes import EBS, EBS_ZONE, bound, in_place, volume

ZONES = objects.zonal_nodes("abc")
FAST, NOW = storage_class("fast"), storage_class("fast", immediate=True)
FOR_X = [FAST, claim("data", "fast", node="x")]
ON_EBS = [
    *objects.zonal_nodes("abc", key=EBS_ZONE, driver=EBS),
    storage_class("fast", EBS),
    claim("data", "fast", node="b-1"),
]
DELETED = {"deletionTimestamp": "2025-01-01T00:00:00Z"}
ABOUT = {"kind": "PersistentVolumeClaim", "namespace": APPS, "name": "data"}
FAILED = named(
    "Event", "e", APPS, type="Warning", reason="ProvisioningFailed", message="quota is used up", involvedObject=ABOUT
)
CONFLICT = FAILED | {"message": 'Error saving claim: Operation cannot be fulfilled on persistentvolumeclaims "data"'}
CLONE = {"dataSource": {"kind": "PersistentVolumeClaim", "name": "old"}}

STUCK = {
    "no such class": (
        [storage_class("slow"), claim("data", "fast")],
        "StorageClass fast, which is not in the files",
        "slow",
    ),
    "no default class": ([FAST, claim("data", None)], "no class is the default", "Mark a class"),
    "no class and no PV": ([claim("data", "")], "no free PV", "Create a PV"),
    "node is gone": (FOR_X, "node x does not exist", "choose another"),
    "no CSINode": ([*FOR_X, *node("x", {}, None)], "Node x has no CSINode", "kubelet"),
    "no driver": ([*FOR_X, *node("x", {}, [], "other")], "does not list the driver", "registrar"),
    "no keys": ([*FOR_X, *node("x", {}, [])], "no topology keys on node x", "restart"),
    "no label": ([*FOR_X, *node("x", {}, [DRIVER_ZONE])], f"lacks the label {DRIVER_ZONE}", "Restart"),
    "node not allowed": (
        [storage_class("fast", allowed=[{ZONE: ["a"]}]), claim("data", "fast", node="c-1")],
        "allows only",
        "allowedTopologies",
    ),
    "no node has the driver": (
        [storage_class("fast", "typo", immediate=True), claim("data", "fast")],
        "0 have the driver",
        "node plugin",
    ),
    "class allows no node": (
        [storage_class("fast", allowed=[{ZONE: ["z"]}]), claim("data", "fast")],
        "No node could take a pod",
        "allowedTopologies",
    ),
    "its pod is stuck": (
        [FAST, claim("data", "fast"), pod("web", ["data"], nodeSelector={"a": "b"})],
        "pod web, which no node",
        "nodeSelector",
    ),
    "its pod names a node": (
        [FAST, claim("data", "fast"), pod("web", ["data"], nodeName="a-1")],
        "passes the scheduler by",
        "nodeSelector",
    ),
    "selector": ([NOW, claim("data", "fast", selector={"matchLabels": {"a": "b"}})], "with a selector", "without one"),
    "attributes class": (
        [
            NOW,
            claim("data", "fast", volumeAttributesClassName="gold"),
            named("VolumeAttributesClass", "tin", driverName=DRIVER),
        ],
        "VolumeAttributesClass gold",
        "Create it",
    ),
    "clone of a pending claim": (
        [NOW, claim("data", "fast", **CLONE), claim("old", "fast", metadata={"uid": "1"})],
        "not Bound",
        "events",
    ),
    "the driver refuses": ([NOW, claim("data", "fast"), FAILED], "quota is used up", "Free space or quota"),
    "PV is gone": ([bound("data")[0], volume("other")], "PV pv-data, which is not in the files", "create that PV"),
    "PV of another": ([claim("data", "", volumeName="pv-old"), *bound("old")], "belongs to claim apps/old", "claimRef"),
    "PV out of reach": (
        bound("data", in_place(ZONE, "z")),
        f"needs {ZONE}=z",
        "`csi-provisioner move pvc/data -n apps`",
    ),
    "deleted but in use": (
        [FAST, claim("data", "fast", metadata=DELETED), pod("web", ["data"])],
        "in use by pod web",
        "Delete its pods",
    ),
}


@pytest.mark.parametrize(("scene", "cause", "remedy"), STUCK.values(), ids=STUCK)
def test_a_stuck_claim_gets_its_cause_and_the_remedy(ask, scene, cause, remedy):
    ran = ask([*ZONES, *scene], "explain", "pvc/data")
    assert (ran.status, ran.json["state"]) == (1, "Stuck")
    assert cause in ran.json["summary"] and remedy in ran.json["wayOut"]
    printed = ask([*ZONES, *scene], "explain", "pvc/data", output="text").out
    assert cause in printed and remedy in printed


DEFAULT = {"metadata": {"name": "fast", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}}


@pytest.mark.parametrize(
    ("scene", "state"),
    [
        (bound("data", in_place(ZONE, "a")), "Bound"),
        ([claim("data", "manual"), volume("v", storageClassName="manual")], "Binding"),
        ([NOW, claim("data", "fast")], "Provisioning"),
        ([NOW, claim("data", "fast"), CONFLICT], "Provisioning"),
        ([NOW | DEFAULT, claim("data", None)], "Provisioning"),
        ([storage_class("fast", "example.com/nfs", immediate=True), claim("data", "fast")], "Provisioning"),
        ([FAST, claim("data", "fast")], "WaitingForPod"),
        ([FAST, claim("data", "fast"), pod("web", ["data"])], "WaitingForPod"),
    ],
)
def test_a_healthy_claim_says_where_it_stands(ask, scene, state):
    ran = ask([*ZONES, *scene], "explain", "pvc/data")
    assert (ran.status, ran.json["state"]) == (0, state)


def zones(said, side):
    return [place["segments"][EBS_ZONE] for place in said["request"]["accessibilityRequirements"][side]]


def test_the_request_and_the_affinity_follow_the_sidecars_flags(ask):
    usual = ask(ON_EBS, "explain", "pvc/data").json
    assert (zones(usual, "requisite"), zones(usual, "preferred")) == (["a", "b", "c"], ["b", "c", "a"])
    [term] = usual["nodeAffinity"]["required"]["nodeSelectorTerms"]
    place, guard = term["matchExpressions"]
    assert (place["key"], place["values"], guard["key"]) == (ZONE, ["b"], "eks.amazonaws.com/compute-type")

    other = ask(
        ON_EBS, "explain", "pvc/data", "--strict-topology", "--topology-translation=off", "--volume-name-prefix=disk"
    ).json
    assert zones(other, "requisite") == ["b"] and other["request"]["name"].startswith("disk-")
    assert other["nodeAffinity"] == {"required": in_place(EBS_ZONE, "b")}


def test_a_node_that_stops_translation_is_named(ask):
    said = ask([*ON_EBS, *node("odd", {ZONE: "b"}, None)], "explain", "pvc/data").json
    assert said["nodeAffinity"] == {"required": in_place(EBS_ZONE, "b")}
    assert "node odd" in said["warnings"][0]


def test_an_in_tree_class_is_asked_of_its_driver(ask):
    old = storage_class("fast", "kubernetes.io/aws-ebs", immediate=True, parameters={"zone": "us-east-1a"})
    said = ask(
        [*objects.zonal_nodes(["us-east-1a", "us-east-1b"], key=EBS_ZONE, driver=EBS), old, claim("data", "fast")],
        "explain",
        "pvc/data",
    ).json
    assert (said["driver"], zones(said, "requisite")) == (EBS, ["us-east-1a"])
    assert said["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["key"] == ZONE


def test_a_driver_without_topology_gets_no_requirement(ask):
    ran = ask([*node("n", {}, []), NOW, claim("data", "fast")], "explain", "pvc/data")
    assert ran.status == 0 and "accessibilityRequirements" not in ran.json["request"]


@pytest.mark.parametrize(
    ("differs", "cause"),
    [
        ({"storageClassName": "slow"}, 'whose class is "slow" and not "fast"'),
        ({"size": "1Mi"}, "which has 1Mi and not 1Gi"),
        ({"volumeMode": "Block"}, "whose volumeMode is Block"),
        ({"accessModes": ["ReadOnlyMany"]}, "lacks the access mode ReadWriteOnce"),
    ],
)
def test_a_named_pv_that_does_not_fit_leaves_a_claim_or_its_manifest_stuck(ask, differs, cause):
    spec, manifest = {"storageClassName": "fast", **differs}, objects.claim("data", "fast", volumeName="v")
    pending = manifest | {"status": {"phase": "Pending"}}
    stuck = ask([volume("v", **spec), pending], "explain", "pvc/data")
    assert stuck.status == 1 and cause in stuck.json["summary"]
    assert cause in ask([volume("v", **spec), manifest], "explain", "pvc/data").json["summary"]
    reserved = volume("v", claimRef={"name": "data"}, **spec)
    assert ask([reserved, pending], "explain", "pvc/data").status == 0


def test_a_lost_claim_is_stuck_even_if_pvs_cannot_be_read():
    snapshot = ClusterState(0)
    snapshot.live, snapshot.unread = True, {"PersistentVolume"}
    lost = msgspec.convert(objects.claim("data", "", volumeName="gone") | {"status": {"phase": "Lost"}}, Claim)
    report = explain_claim(common.cluster_of(snapshot, flags.parse([])), lost)
    assert report.state == "Stuck" and "has lost the PV gone" in report.summary
