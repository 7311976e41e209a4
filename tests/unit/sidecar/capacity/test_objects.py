import msgspec
import pytest

from provisioner.kube.api.storage import Capacity
from provisioner.sidecar.capacity.objects import Sizes, Target, changed_object, labels_for, new_object, record_of
from provisioner.sidecar.capacity.owner import resource_of

TARGET, SIZES = Target("fast", (("zone", "a"),)), Sizes(1_500_000_000, None)
OWNER = {"kind": "ReplicaSet", "uid": "new", "controller": True}


def record(metadata=None, **fields):
    body = new_object(TARGET, SIZES, labels_for("d", ""), OWNER) | fields
    body["metadata"] |= metadata or {}
    return record_of(msgspec.convert(body, Capacity))


@pytest.mark.parametrize(
    ("node", "label"),
    [
        ("", "external-provisioner"),
        ("n" * 42, "external-provisioner-" + "n" * 42),
        ("n" * 43, "external-p-53f40b57-" + "n" * 43),
        ("n" * 52, "e-53f40b57-" + "n" * 52),
        ("node" + "a" * 49, "external-provisioner-a3607ff1"),
    ],
)
def test_a_node_of_any_name_gets_the_label_that_the_go_sidecar_gives_it(node, label):
    assert labels_for("d", node)["csi.storage.k8s.io/managed-by"] == label


def test_another_spelling_of_the_same_size_is_no_change():
    assert changed_object(record(capacity="1500M"), SIZES, OWNER) is None


def test_a_largest_size_of_zero_differs_from_none():
    assert changed_object(record(), SIZES._replace(largest=0), OWNER)["maximumVolumeSize"] == "0"
    assert changed_object(record(maximumVolumeSize="0"), SIZES, OWNER)["maximumVolumeSize"] is None


def test_adoption_replaces_the_controller_and_keeps_all_else():
    others = {"annotations": {"a": "b"}, "finalizers": ["x/y"], "resourceVersion": "7"}
    old = record({**others, "ownerReferences": [OWNER | {"uid": "old"}, {"uid": "bystander"}]})
    metadata = changed_object(old, SIZES, OWNER)["metadata"]
    assert metadata["ownerReferences"] == [{"uid": "bystander"}, OWNER]
    assert others.items() <= metadata.items()
    assert changed_object(old, SIZES, None) is None


def test_only_plain_labels_are_a_segment():
    assert record().target == TARGET
    assert record(nodeTopology={}).target.segment == ()
    assert record(nodeTopology=None).target.segment is None
    assert record(nodeTopology={"matchExpressions": [{"key": "zone", "operator": "Exists"}]}).target.segment is None


def test_an_object_that_is_being_deleted_does_not_count():
    assert record({"deletionTimestamp": "2026-01-01T00:00:00Z"}) is None


@pytest.mark.parametrize(
    ("kind", "plural"),
    [("ReplicaSet", "replicasets"), ("Registry", "registries"), ("Gateway", "gateways"), ("Nexus", "nexuses")],
)
def test_an_owners_kind_gives_its_resource(kind, plural):
    assert resource_of("example.com/v1", kind).plural == plural
