import itertools

import msgspec
import pytest

from provisioner.kube.api.types import MIGRATED_TO, PROVISIONED_BY, Volume
from provisioner.topology.original import ORIGINAL_TOPOLOGY
from provisioner.volumes.disks import DiskId
from provisioner.volumes.pv import FINALIZER
from provisioner.volumes.records import (
    Action,
    VolumeRecord,
    is_ours,
    pending_action_of,
    reachable,
    record_of,
    segments_of,
)

EBS, IN_TREE = "ebs.csi.aws.com", "kubernetes.io/aws-ebs"
CSI = {"csi": {"driver": EBS, "volumeHandle": "vol-1"}}
FOREIGN = {"csi": {"driver": "other.example.com", "volumeHandle": "vol-1"}}
LEGACY = {"awsElasticBlockStore": {"volumeID": "aws://us-east-1a/vol-1"}}


def volume(source=CSI, notes=None, policy="Delete", phase="Bound", finalizers=(FINALIZER,), terminating=False, **spec):
    metadata = {"name": "pv", "uid": "u", "annotations": notes or {}, "finalizers": finalizers}
    metadata |= {"deletionTimestamp": "2026-01-01T00:00:00Z"} if terminating else {}
    spec |= {**source, "persistentVolumeReclaimPolicy": policy}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": phase}}, Volume)


def within(*zones):
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in zones]
    return {"required": {"nodeSelectorTerms": terms}}


def states():
    choices = {
        "policy": ["Delete", "Retain", "Recycle"],
        "phase": ["", "Pending", "Available", "Bound", "Released", "Failed"],
        "finalizers": [(), ("theirs",), (FINALIZER,), ("theirs", FINALIZER)],
        "terminating": [False, True],
    }
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


@pytest.mark.parametrize(
    ("source", "notes", "ours"),
    [
        (CSI, {PROVISIONED_BY: EBS}, True),
        (CSI, {PROVISIONED_BY: "another"}, False),
        (CSI, {}, True),
        (FOREIGN, {}, False),
        (FOREIGN, {MIGRATED_TO: EBS}, False),
        (LEGACY, {PROVISIONED_BY: IN_TREE}, True),
        (LEGACY, {PROVISIONED_BY: "another", MIGRATED_TO: EBS}, True),
        (LEGACY, {MIGRATED_TO: EBS}, True),
        (LEGACY, {}, False),
    ],
)
def test_a_pv_is_ours_by_its_annotations_or_else_by_its_source(source, notes, ours):
    assert is_ours(volume(source, notes), EBS) == ours


@pytest.mark.parametrize(
    ("state", "task"),
    [
        ({}, None),
        ({"terminating": True}, None),
        ({"finalizers": ()}, Action.PROTECT),
        ({"finalizers": (), "terminating": True}, None),
        ({"phase": "Released"}, Action.DELETE),
        ({"phase": "Released", "finalizers": ()}, Action.DELETE),
        ({"phase": "Released", "terminating": True}, Action.DELETE),
        ({"phase": "Released", "terminating": True, "finalizers": ("theirs",)}, None),
        ({"policy": "Retain"}, Action.UNPROTECT),
        ({"policy": "Retain", "finalizers": ()}, None),
    ],
)
def test_each_state_of_a_pv_has_its_task(state, task):
    action = pending_action_of(volume(**state), EBS)
    assert (action and action.task) == task


def test_in_no_state_is_a_disk_deleted_unless_its_pv_is_ours_released_and_says_delete():
    deleted = set()
    for state in states():
        assert pending_action_of(volume(FOREIGN, **state), EBS) is None
        action = pending_action_of(volume(**state), EBS)
        if action and action.task is Action.DELETE:
            deleted.add((state["policy"], state["phase"]))
        if action and action.task is Action.UNPROTECT:
            assert state["policy"] != "Delete"
            assert state["finalizers"][action.finalizer_at] == FINALIZER
    assert deleted == {("Delete", "Released")}


def test_every_pv_of_a_disk_of_this_driver_is_remembered_whoever_made_it():
    by_hand = volume(notes={PROVISIONED_BY: "another"}, phase="Released", claimRef={"uid": "c"})
    assert record_of(by_hand, EBS) == VolumeRecord("vol-1", DiskId(EBS, "vol-1"), "c", None)
    assert record_of(volume(LEGACY), EBS) == VolumeRecord("vol-1", DiskId(EBS, "vol-1"), "", None)
    assert record_of(volume(FOREIGN), EBS) is None


def test_a_record_says_whether_the_pv_is_released_with_retain():
    kept = [state for state in states() if record_of(volume(**state), EBS).released_with_retain]
    assert {(state["policy"], state["phase"]) for state in kept} == {("Retain", "Released")}


def test_a_node_serves_only_the_pvs_that_it_can_reach():
    pv = volume(nodeAffinity=within("a", "b"))
    assert [reachable(pv, labels) for labels in (None, {"zone": "b"}, {"zone": "c"})] == [True, True, False]


@pytest.mark.parametrize(
    ("notes", "segments"),
    [
        ({}, [(("zone", "a"),), (("zone", "b"),)]),
        ({ORIGINAL_TOPOLOGY: '[{"vendor":"x"}]'}, [(("vendor", "x"),)]),
        ({ORIGINAL_TOPOLOGY: "edited"}, []),
    ],
)
def test_a_disks_place_is_in_the_drivers_own_keys(notes, segments):
    assert segments_of(volume(notes=notes, nodeAffinity=within("a", "b"))) == segments
