import itertools

import msgspec
import pytest
from msgspec.structs import replace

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


@pytest.mark.parametrize(
    ("finalizers", "terminating", "position"), [(("a", "b", FINALIZER), True, 2), (("a",), False, -1)]
)
def test_an_action_says_where_the_finalizer_is_and_since_when_the_pv_waits(finalizers, terminating, position):
    released = volume(finalizers=finalizers, terminating=terminating)
    status = {"phase": "Released", "lastPhaseTransitionTime": "1970-01-01T00:01:00Z"}
    action = pending_action_of(replace(released, status=msgspec.convert(status, type(released.status))), EBS)
    assert (action.finalizer_at, action.terminating, action.phase_since) == (position, terminating, 60)


def test_a_record_has_the_keys_of_the_affinity_and_no_disk_of_another_driver():
    assert record_of(volume(nodeAffinity=within("a", "b")), EBS).affinity_keys == {"zone"}
    guarded = within("a")
    guarded["required"]["nodeSelectorTerms"][0]["matchExpressions"].append({"key": "vendor", "operator": "Exists"})
    assert record_of(volume(nodeAffinity=guarded), EBS).affinity_keys == {"zone"}
    assert record_of(volume(FOREIGN, {PROVISIONED_BY: EBS}, phase="Released"), EBS).disk is None


def test_an_in_tree_pv_names_no_disk_of_a_driver_that_replaces_no_plugin():
    assert record_of(volume(LEGACY), "other.example.com") is None


def test_only_a_csi_pv_with_one_value_for_a_key_says_where_its_disk_is():
    expressions = [
        {"key": "zone", "operator": "In", "values": ["a"]},
        {"key": "rack", "operator": "In", "values": ["1", "2"]},
        {"key": "pool", "operator": "NotIn", "values": ["gpu"]},
    ]
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}}
    assert segments_of(volume(nodeAffinity=affinity)) == [(("zone", "a"),)]
    assert segments_of(volume(LEGACY, nodeAffinity=affinity)) == []
    assert segments_of(volume()) == segments_of(volume(nodeAffinity={})) == []


def test_only_a_bound_pv_gets_the_finalizer():
    actions = [(state["phase"], pending_action_of(volume(**state), EBS)) for state in states()]
    assert {phase for phase, action in actions if action and action.task is Action.PROTECT} == {"Bound"}


@pytest.mark.parametrize(
    ("original", "reached"), [('[{"vendor":"x"}]', True), ("[]", True), ('[{"vendor":"y"}]', False), ("edited", False)]
)
def test_a_node_that_the_affinity_does_not_admit_goes_by_what_the_driver_said(original, reached):
    pv = volume(notes={ORIGINAL_TOPOLOGY: original}, nodeAffinity=within("a"))
    assert reachable(pv, {"vendor": "x"}) == reached


def test_an_affinity_that_requires_nothing_has_no_keys():
    assert not record_of(volume(nodeAffinity={}), EBS).affinity_keys
