import msgspec
import pytest

from provisioner.kube.api.types import SELECTED_NODE, Claim, StorageClass
from provisioner.volumes.claims import NotNow, is_pending, why_not_now

DRIVER = "disks.example.com"
POPULATED = {"dataSourceRef": {"apiGroup": "example.com", "kind": "Image", "name": "base"}}


def claim(node="", handed_to=DRIVER, deleted=None, **spec):
    annotations = {"volume.kubernetes.io/storage-provisioner": handed_to, SELECTED_NODE: node}
    metadata = {"name": "data", "uid": "u", "annotations": annotations, "deletionTimestamp": deleted}
    return msgspec.convert({"metadata": metadata, "spec": spec}, Claim)


def storage_class(mode="Immediate", provisioner=DRIVER):
    fields = {"metadata": {"name": "fast"}, "provisioner": provisioner, "volumeBindingMode": mode}
    return msgspec.convert(fields, StorageClass)


@pytest.mark.parametrize(
    ("given", "own_node", "pending"),
    [
        (claim(), "", True),
        (claim("a"), "", True),
        (claim(), "a", True),
        (claim("a"), "a", True),
        (claim("b"), "a", False),
        (claim(handed_to="other"), "", False),
        (claim(volumeName="pv"), "", False),
        (claim(deleted="2026-01-01T00:00:00Z"), "", False),
    ],
)
def test_a_claim_is_pending_while_it_needs_a_volume_from_this_sidecar(given, own_node, pending):
    assert is_pending(given, DRIVER, own_node) == pending


@pytest.mark.parametrize(
    ("given", "its_class", "per_node", "reason"),
    [
        (claim(), storage_class(), False, None),
        (claim("a"), storage_class("WaitForFirstConsumer"), True, None),
        (claim(), None, False, NotNow.CLASS_MISSING),
        (claim(), storage_class(provisioner="other"), False, NotNow.OTHER_PROVISIONER),
        (claim(), storage_class("WaitForFirstConsumer"), True, NotNow.WAITS_FOR_POD),
        (claim(**POPULATED), storage_class(), True, NotNow.WAITS_FOR_NODE_ELECTION),
        (claim("a", **POPULATED), storage_class(), True, NotNow.WAITS_FOR_POPULATOR),
    ],
)
def test_a_pending_claim_is_served_unless_it_waits_for_something_else(given, its_class, per_node, reason):
    assert why_not_now(given, its_class, DRIVER, per_node=per_node) is reason
