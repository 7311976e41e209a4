"""What a CSIStorageCapacity holds, spelled so that the Go sidecar and this one adopt each other's objects."""

from typing import Any, NamedTuple

import msgspec

from provisioner.kube.api.quantity import format_bytes, parse_bytes
from provisioner.kube.api.resources import CAPACITIES
from provisioner.kube.api.types import Slim
from provisioner.topology.segments import Segment, segment

Json = dict[str, Any]
_PROGRAM = "external-provisioner"
_MAX_LABEL = 63


class Slot(NamedTuple):
    """What one object is about. The place is None for a selector that is no segment, which we never write."""

    class_name: str
    place: Segment | None


class Room(NamedTuple):
    capacity: int | None
    largest: int | None


class CapacityMeta(Slim, frozen=True, omit_defaults=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[Json, ...] = ()
    deletion_timestamp: str | None = None


class Capacity(Slim, frozen=True, omit_defaults=True):
    """Has every field that a client may write, so an update needs no read first: the budget is one request a second."""

    metadata: CapacityMeta = CapacityMeta()
    storage_class_name: str = ""
    node_topology: Json | None = None
    capacity: str | None = None
    maximum_volume_size: str | None = None


class Record(NamedTuple):
    """A stored object. Thousands are kept, so all that only an update needs stays encoded."""

    slot: Slot
    name: str
    version: str
    room: Room
    controller: str  # The UID of its controlling owner.
    encoded: bytes


def record_of(found: Capacity) -> Record | None:
    """None for an object that is already being deleted."""
    meta, selector = found.metadata, found.node_topology
    if meta.deletion_timestamp:
        return None
    place = None if selector is None or selector.get("matchExpressions") else segment(selector.get("matchLabels", {}))
    room = Room(*(parse_bytes(size) if size else None for size in (found.capacity, found.maximum_volume_size)))
    controller = next((owner["uid"] for owner in meta.owner_references if owner.get("controller")), "")
    slot = Slot(found.storage_class_name, place)
    return Record(slot, meta.name, meta.resource_version, room, controller, msgspec.json.encode(found))


def labels_for(driver: str, node: str) -> dict[str, str]:
    """They mark the objects of one deployment, or with a node, of one pod of a DaemonSet."""
    return {"csi.storage.k8s.io/drivername": driver, "csi.storage.k8s.io/managed-by": _managed_by(node)}


def new_object(slot: Slot, room: Room, labels: dict[str, str], owner: Json | None) -> Json:
    body = {
        "metadata": {"generateName": "csisc-", "labels": labels},
        "storageClassName": slot.class_name,
        "nodeTopology": {"matchLabels": dict(slot.place or ())},
    }
    return _filled(body, room, owner)


def changed_object(record: Record, room: Room, owner: Json | None) -> Json | None:
    """The whole object to store, or None if it is right as it is."""
    if record.room == room and (owner is None or record.controller == owner["uid"]):
        return None
    return _filled(msgspec.json.decode(record.encoded), room, owner)


def _filled(body: Json, room: Room, owner: Json | None) -> Json:
    if owner:
        # An object may have only one controller, so ours takes the place of an earlier one, such as an old ReplicaSet.
        others = body["metadata"].get("ownerReferences", ())
        kept = [other for other in others if not other.get("controller") and other["uid"] != owner["uid"]]
        body["metadata"]["ownerReferences"] = [*kept, owner]
    capacity, largest = (None if size is None else format_bytes(size) for size in room)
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
