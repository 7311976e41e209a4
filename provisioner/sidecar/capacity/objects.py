"""What a CSIStorageCapacity holds, spelled so that the Go sidecar and this one adopt each other's objects."""

from typing import Any, NamedTuple

import msgspec

from provisioner.kube.api.quantity import Quantity, format_bytes, size_of
from provisioner.kube.api.resources import CAPACITIES
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.storage import Capacity
from provisioner.topology.segments import Segment, segment

Json = dict[str, Any]
_PROGRAM = "external-provisioner"
_MAX_LABEL = 63


class Target(NamedTuple):
    """What one object is about. The segment is None for a selector that is no segment, which we never write."""

    class_name: str
    segment: Segment | None


class Sizes(NamedTuple):
    capacity: int | None
    largest: int | None


class CapacityRecord(NamedTuple):
    """A stored object. Thousands are kept, so the whole of it stays encoded.

    With that, an update needs no read first, which matters at a rate limit of one request a second.
    """

    target: Target
    name: str
    version: str
    sizes: Sizes
    controller: str  # The UID of its controlling owner.
    encoded: bytes


def record_of(found: Capacity) -> CapacityRecord | None:
    """None for an object that is already being deleted."""
    meta = found.metadata
    if meta.deletion_timestamp:
        return None
    return CapacityRecord(
        target=Target(found.storage_class_name, _segment_of(found.node_topology)),
        name=meta.name,
        version=meta.resource_version,
        sizes=Sizes(_bytes_of(found.capacity), _bytes_of(found.maximum_volume_size)),
        controller=next((owner.uid for owner in meta.owner_references if owner.controller), ""),
        encoded=msgspec.json.encode(found),
    )


def _segment_of(selector: Selector | None) -> Segment | None:
    return None if selector is None or selector.match_expressions else segment(selector.match_labels)


def _bytes_of(quantity: Quantity | None) -> int | None:
    return None if quantity is None else size_of(quantity)


def labels_for(driver: str, node: str) -> dict[str, str]:
    """They mark the objects of one deployment, or with a node, of one pod of a DaemonSet."""
    return {"csi.storage.k8s.io/drivername": driver, "csi.storage.k8s.io/managed-by": _managed_by(node)}


def new_object(target: Target, sizes: Sizes, labels: dict[str, str], owner: Json | None) -> Json:
    body = {
        "metadata": {"generateName": "csisc-", "labels": labels},
        "storageClassName": target.class_name,
        "nodeTopology": {"matchLabels": dict(target.segment or ())},
    }
    return _filled(body, sizes, owner)


def changed_object(record: CapacityRecord, sizes: Sizes, owner: Json | None) -> Json | None:
    """The whole object to store, or None if it is right as it is."""
    if record.sizes == sizes and (owner is None or record.controller == owner["uid"]):
        return None
    return _filled(msgspec.json.decode(record.encoded), sizes, owner)


def _filled(body: Json, sizes: Sizes, owner: Json | None) -> Json:
    if owner:
        # An object may have only one controller, so ours takes the place of an earlier one, such as an old ReplicaSet.
        others = body["metadata"].get("ownerReferences", ())
        kept = [other for other in others if not other.get("controller") and other["uid"] != owner["uid"]]
        body["metadata"]["ownerReferences"] = [*kept, owner]
    capacity, largest = (None if size is None else format_bytes(size) for size in sizes)
    kind = {"apiVersion": CAPACITIES.api_version, "kind": CAPACITIES.kind}
    return body | kind | {"capacity": capacity, "maximumVolumeSize": largest}


def _managed_by(node: str) -> str:
    whole = f"{_PROGRAM}-{node}" if node else _PROGRAM
    if len(whole) <= _MAX_LABEL:
        return whole
    tail = f"-{_digest(_PROGRAM)}-{node}"
    if len(tail) < _MAX_LABEL:
        return _PROGRAM[: _MAX_LABEL - len(tail)] + tail
    return f"{_PROGRAM}-{_digest(whole)}"


def _digest(text: str) -> str:
    """32-bit FNV-1a."""
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return f"{value:08x}"
