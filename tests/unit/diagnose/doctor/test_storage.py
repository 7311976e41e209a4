"""Classes and PVs whose pods would be stuck, each beside a near miss that must raise no alarm."""

from datetime import UTC, datetime

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, HOSTNAME, ZONE, named, node, storage_class
from tests.unit.diagnose.scenes import EBS, capacity, in_place, volume

NODES = objects.zonal_nodes("ab", key=ZONE)
FAST = storage_class("fast")
TRACKED = named("CSIDriver", DRIVER, spec={"storageCapacity": True})
BARE = node("bare", {ZONE: "a"}, None)
TAINTED = node("bare", {ZONE: "a"}, None, taints=[{"key": "metal", "effect": "NoSchedule"}])
IN_A = in_place(ZONE, "a")


def with_metadata(obj, **metadata):
    return obj | {"metadata": obj["metadata"] | metadata}


def on_disk(name, **spec):
    made = volume(name, IN_A, **spec)
    made["spec"]["csi"]["volumeHandle"] = "one-disk"
    return made


TRANSLATED = with_metadata(volume("x", IN_A), annotations={"csi-provisioner/accessible-topology": "[]"})
JUST_JOINED = with_metadata(BARE[0], creationTimestamp=datetime.fromtimestamp(2**32, UTC).isoformat())
IN_TREE = volume("x", IN_A, driver=None, awsElasticBlockStore={"volumeID": "vol-1"})
# The objects beside the nodes, then the finding's check, its severity, and words in its message.
CASES = {
    "no capacity object at all": ([FAST, TRACKED], "class", "warning", "storageCapacity"),
    "capacity of another class": ([FAST, TRACKED, capacity("c", "slow", {}, "1Gi")], "class", "problem", "was found"),
    "capacity used up": ([FAST, TRACKED, capacity("c", "fast", {}, "0")], "class", "problem", "has room"),
    "capacity on no node": ([FAST, TRACKED, capacity("c", "fast", {ZONE: "z"}, "1Gi")], "class", "problem", "has room"),
    "class of a removed plugin": ([storage_class("x", "kubernetes.io/rbd")], "class", "problem", "kubernetes.io/rbd"),
    "class open to a bare node": ([FAST, *BARE], "class", "warning", "node bare"),
    "PV of a removed plugin": ([volume("x", driver=None, glusterfs={})], "volume-driver", "problem", "glusterfs"),
    "in-tree PV without its driver": ([IN_TREE], "volume-driver", "problem", EBS),
    "CSI PV without its driver": ([volume("x", driver="gone.example.com")], "volume-driver", "problem", "gone.example"),
    "PV on a bare node": ([volume("x", in_place(HOSTNAME, "bare")), *TAINTED], "volume-driver", "problem", "bare"),
    "translated PV open to a bare node": ([TRANSLATED, *BARE], "volume-driver", "problem", "node bare"),
    "other PV open to a bare node": ([volume("x", IN_A), *BARE], "volume-driver", "warning", "node bare"),
    "zonal PV without affinity": ([volume("x")], "volume-no-affinity", "warning", ZONE),
    "one disk twice": ([on_disk("x"), on_disk("y")], "volume-shared-disk", "warning", "one-disk"),
    "one disk twice, to be deleted": (
        [on_disk("x"), on_disk("y", persistentVolumeReclaimPolicy="Delete")],
        "volume-shared-disk",
        "problem",
        "Delete",
    ),
}
NEAR_MISSES = {
    "capacity with room, which also keeps the bare node out": [
        *(FAST, TRACKED, *BARE),
        capacity("c", "fast", {ZONE: "b"}, "1Gi"),
    ],
    "an Immediate class needs no capacity": [storage_class("now", immediate=True), TRACKED],
    "the class keeps the bare node out": [storage_class("fast", allowed=[{ZONE: ["b"]}]), *BARE],
    "the bare node is tainted": [FAST, TRANSLATED, *TAINTED],
    "the bare node has just joined": [FAST, TRANSLATED, JUST_JOINED],
    "a zone label does the affinity's work": [volume("x", labels={ZONE: "a"})],
    "a PV of no driver": [volume("x", driver=None, nfs={"server": "nas", "path": "/"})],
}


@pytest.mark.parametrize(("more", "check", "severity", "words"), CASES.values(), ids=CASES)
def test_it_is_found(ask, more, check, severity, words):
    [finding] = ask([*NODES, *more], "doctor").json["findings"]
    assert (finding["check"], finding["severity"]) == (check, severity)
    assert words in finding["message"] and finding["wayOut"]


@pytest.mark.parametrize("more", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_raises_no_alarm(ask, more):
    ran = ask([*NODES, *more], "doctor")
    assert (ran.status, ran.json["findings"]) == (0, [])


def test_a_pv_needs_no_affinity_where_all_nodes_are_in_one_place(ask):
    assert ask([*objects.zonal_nodes("a", 2, key=ZONE), volume("x")], "doctor").json["findings"] == []


def test_stuck_claims_are_summed_up_by_cause_but_not_in_a_chart(ask):
    claims = [objects.claim(name, "typo") for name in ("one", "two")]
    ran = ask([*NODES, FAST, *claims, objects.claim("waits-for-its-pod", "fast")], "doctor")
    [finding] = ran.json["findings"]
    assert (ran.status, finding["check"], finding["objects"]) == (1, "stuck", ["pvc/apps/one", "pvc/apps/two"])
    assert "typo" in finding["message"]
    assert ask([FAST, *claims], "doctor").json["findings"] == []
