"""Volume limits, near misses, and what the scheduler does not check."""

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, HOSTNAME, ZONE, claim, named, node, pod, storage_class
from tests.unit.diagnose.scenes import (
    EBS,
    EBS_ZONE,
    ago,
    attachment,
    bound,
    capacity,
    in_place,
    stored,
    volume,
)

ZONES = [*objects.zonal_nodes("ab"), storage_class("fast")]
NO_ATTACH = named("CSIDriver", DRIVER, spec={"attachRequired": False})


def with_limit(count):
    machine, registered = node("n", {"k": "v"}, ["k"])
    registered["spec"]["drivers"][0]["allocatable"] = {"count": count}
    shared = [obj for name in "xyz" for obj in bound(name, accessModes=["ReadWriteMany"])]
    return [machine, registered, storage_class("fast"), claim("new", "fast"), *shared]


def running(name, claims, on):
    return stored(pod(name, claims, nodeName=on), phase="Running")


@pytest.mark.parametrize(
    ("others", "claims", "fits"),
    [
        ([], ["x", "new"], True),
        ([], ["x", "y", "new"], False),
        ([running("o", ["x", "y"], "n")], ["new"], False),
        ([running("o", ["x", "y"], "n")], ["x"], True),
        ([running("o", ["x", "y", "z"], "n")], ["x"], True),
        ([stored(running("o", ["x", "y"], "n"), phase="Succeeded")], ["new"], True),
        ([running("o", ["x"], "n"), attachment("pv-y", "n")], ["new"], False),
        ([running("o", ["x"], "n"), attachment("pv-x", "n")], ["new"], True),
    ],
)
def test_a_node_with_room_for_two_volumes(ask, others, claims, fits):
    said = ask([*with_limit(2), *others, pod("it", claims)], "explain", "pod/it").json
    assert [cause["rule"] for cause in said["conflict"]] == ([] if fits else ["volumeLimit"])


def test_replicas_use_up_a_nodes_volumes(ask):
    replicas = ask([*with_limit(2), objects.stateful_set("db", "fast", 3)], "plan").json["workloads"][0]["replicas"]
    assert [one["ok"] for one in replicas] == [True, True, False] and "2 of 2 are in use" in replicas[2]["summary"]


def starting(*claims):
    return stored(pod("it", claims, nodeName="b-1"), phase="Pending")


def deleted(objs):
    return [objs[0], stored(objs[1], deletionTimestamp=ago(0))]


def with_handle(name, handle):
    made = bound(name)
    made[1]["spec"]["csi"]["volumeHandle"] = handle
    return made


HOLDER = running("old", ["data"], "a-1")
POOLS = [named("CSIDriver", DRIVER, spec={"storageCapacity": True}), claim("x", "fast"), claim("y", "fast")]
SMALL_POOL = capacity("c", "fast", {ZONE: "a"}, "1500Mi")
# The scene, and the rule that makes the pod stuck or None.
RISKS = {
    "in use on another node": ([*bound("data"), HOLDER, starting("data")], "readWriteOnce"),
    "in use on its own node": ([*bound("data"), running("old", ["data"], "b-1"), starting("data")], None),
    "shared volume": ([*bound("data", accessModes=["ReadWriteMany"]), HOLDER, starting("data")], None),
    "nothing is attached": ([*bound("data"), NO_ATTACH, HOLDER, starting("data")], None),
    "still attached": (
        [*bound("data"), attachment("pv-data", "a-1", attached=True), starting("data")],
        "readWriteOnce",
    ),
    "PV being deleted": ([*deleted(bound("data")), starting("data")], "volumeDeleted"),
    "PV being deleted, not attached": ([*deleted(bound("data")), NO_ATTACH, starting("data")], None),
    "one handle": ([*with_handle("x", "h"), *with_handle("y", "h"), starting("x", "y")], "sameVolume"),
    "two handles": ([*bound("x"), *bound("y"), starting("x", "y")], None),
    "two claims, room for one": ([*POOLS, SMALL_POOL, pod("it", ["x", "y"])], "totalCapacity"),
    "two claims, two pools": ([*POOLS, SMALL_POOL, capacity("d", "fast", {}, "1Gi"), pod("it", ["x", "y"])], None),
    "removed plugin inline": ([pod("it", volumes=[{"name": "v", "rbd": {"image": "i"}}])], "removedPlugin"),
    "removed plugin in a PV": ([*bound("data", driver=None, glusterfs={}), starting("data")], "claim"),
}


@pytest.mark.parametrize(("scene", "rule"), RISKS.values(), ids=RISKS)
def test_a_volume_that_cannot_be_made_or_mounted_makes_its_pod_stuck(ask, scene, rule):
    ran = ask([*ZONES, *scene], "explain", "pod/it")
    if rule is None:
        assert (ran.status, ran.json["conflict"]) == (0, [])
    else:
        assert ran.status == 1 and ran.json["conflict"][-1]["rule"] == rule


def test_a_risk_on_some_nodes_is_a_warning_and_leaves_the_feasible_nodes_the_schedulers(ask):
    said = ask([*ZONES, *bound("data"), HOLDER, pod("it", ["data"])], "explain", "pod/it").json
    assert (said["ok"], said["feasibleNodes"], said["risks"][0]["excludedNodes"]) == (True, ["a-1", "b-1"], ["b-1"])
    assert "in use by pod old" in said["warnings"][0]


def origin(place):
    claim_, pv = bound("origin", place)
    return [claim_, pv, named("VolumeSnapshot", "snap", APPS, spec={"source": {"persistentVolumeClaimName": "origin"}})]


CLONE = {"kind": "PersistentVolumeClaim", "name": "origin"}
RESTORE = {"kind": "VolumeSnapshot", "apiGroup": "snapshot.storage.k8s.io", "name": "snap"}


@pytest.mark.parametrize(
    ("source", "place", "warns"),
    [
        (CLONE, in_place(ZONE, "b"), True),
        (CLONE, in_place(ZONE, "a"), False),
        (RESTORE, in_place(HOSTNAME, "b-1"), True),
        (RESTORE, in_place(ZONE, "b"), False),
    ],
)
def test_a_copy_for_a_node_that_cannot_reach_its_source_gets_a_warning(ask, source, place, warns):
    scene = [*ZONES, *origin(place), claim("copy", "fast", node="a-1", dataSource=source), pod("it", ["copy"])]
    for name in ("pvc/copy", "pod/it"):
        assert any("origin" in one for one in ask(scene, "explain", name).json["warnings"]) == warns


EARLIER = {"namespace": APPS, "name": "data", "uid": "earlier"}


@pytest.mark.parametrize("immediate", [True, False])
@pytest.mark.parametrize(
    ("fields", "selector", "why"),
    [
        ({"size": "1000M"}, None, "and not 1Gi"),
        ({"storageClassName": "Manual"}, None, 'whose class is "Manual"'),
        ({"accessModes": ["ReadOnlyMany"]}, None, "lacks the access mode ReadWriteOnce"),
        ({"volumeMode": "Block"}, None, "whose volumeMode is Block"),
        ({}, {"matchLabels": {"tier": "gold"}}, "selector, tier=gold"),
        ({"phase": "Released", "claimRef": EARLIER}, None, "which is Released"),
        ({"phase": "Bound", "claimRef": {"namespace": APPS, "name": "first"}}, None, "belongs to claim apps/first"),
    ],
)
def test_a_pv_that_nearly_fits_is_named_with_the_reason(ask, immediate, fields, selector, why):
    far = volume("far", size="1Mi", storageClassName="other", volumeMode="Block")
    near = volume("near", **{"storageClassName": "manual", **fields})
    manual = storage_class("manual", "kubernetes.io/no-provisioner", immediate=immediate)
    scene = [*ZONES, manual, far, near, stored(claim("data", "manual", selector=selector)), pod("it", ["data"])]
    for name in ("pvc/data", "pod/it"):
        ran = ask(scene, "explain", name)
        assert ran.status == 1 and "the nearest is PV near" in ran.json["summary"] and why in ran.json["summary"]


def test_the_annotation_that_overrides_a_claims_class_is_named(ask):
    metadata = {"annotations": {"volume.beta.kubernetes.io/storage-class": "former"}}
    said = ask([*ZONES, claim("data", "fast", metadata=metadata)], "explain", "pvc/data").json
    assert "StorageClass former" in said["summary"] and "wins over" in said["summary"]


def test_a_migrated_volume_without_its_driver_names_the_label_and_the_driver(ask):
    machine, registered = node("n", {ZONE: "a"}, [], "other")
    registered["metadata"]["annotations"] = {"storage.alpha.kubernetes.io/migrated-plugins": "kubernetes.io/aws-ebs"}
    old = bound("data", in_place(ZONE, "a"), driver=None, awsElasticBlockStore={"volumeID": "vol-1"})
    said = ask([machine, registered, *old, pod("it", ["data"])], "explain", "pod/it").json
    assert f"{EBS_ZONE}=a" in said["summary"] and f"Install the driver {EBS}" in said["wayOut"]


@pytest.mark.parametrize(
    ("operator", "value", "taint", "tolerated"),
    [("Gt", "900", "950", True), ("Gt", "950", "950", False), ("Lt", "1000", "950", True), ("Gt", "1", "0950", False)],
)
def test_gt_and_lt_tolerations_compare_numbers(ask, operator, value, taint, tolerated):
    tainted = node("n", {}, [], taints=[{"key": "sla", "value": taint, "effect": "NoSchedule"}])
    it = pod("it", tolerations=[{"key": "sla", "operator": operator, "value": value}])
    assert ask([*tainted, it], "explain", "pod/it").json["ok"] == tolerated
