"""From an order and the driver's reply to a PersistentVolume. Pure."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import PROVISIONED_BY
from provisioner.topology import affinity, intree
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import Policy
from provisioner.topology.segments import Segment, segment
from provisioner.topology.translation import ORIGINAL_TOPOLOGY, Translation, translate
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.volume_request import SecretRef, VolumeRequest

FINALIZER = "external-provisioner.volume.kubernetes.io/finalizer"
DELETION_SECRET = "volume.kubernetes.io/provisioner-deletion-secret-"
MAX_ORIGINAL_BYTES = 200_000  # All of an object's annotations together may have 256 KiB.
_MODIFY_SECRET = "volume.kubernetes.io/controller-modify-secret-"
_IDENTITY = "storage.kubernetes.io/csiProvisionerIdentity"
_SECRET_FIELDS = {
    "controller-publish": "controllerPublishSecretRef",
    "controller-expand": "controllerExpandSecretRef",
    "node-stage": "nodeStageSecretRef",
    "node-publish": "nodePublishSecretRef",
    "node-expand": "nodeExpandSecretRef",
}
_NO_SECRET = SecretRef("", "")


class VolumeLocation(NamedTuple):
    """Where a volume is: in the driver's words, and as its PV will say it."""

    segments: Sequence[Segment]
    translation: Translation
    labels: dict[str, str]


def defect(order: VolumeRequest, volume: pb.Volume) -> str | None:
    """Why the driver's volume is not the one that was asked for."""
    if volume.capacity_bytes and volume.capacity_bytes < order.size:
        return f"it has {volume.capacity_bytes:,} bytes of the {order.size:,} asked for"
    if order.source and not volume.HasField("content_source"):
        return f"the reply names no content source, so it may not hold the data of {order.source}"
    return None


def reported_segments(order: VolumeRequest, volume: pb.Volume) -> list[Segment]:
    reported = [segment(place.segments) for place in volume.accessible_topology] if order.topology else []
    if flaw := affinity.flaw(reported):
        raise Refusal(f"The driver's volume {volume.volume_id} can have no PV: {flaw}. Report that to its makers.")
    return [place for place in reported if place]


def locate(
    order: VolumeRequest, segments: Sequence[Segment], index: NodeIndex, policy: Policy, now: float
) -> VolumeLocation:
    untouched = Translation(affinity.from_segments(segments))
    # An in-tree volume gets its labels in the way of its plugin.
    if not policy.translate or order.provisioner != index.driver:
        return VolumeLocation(segments, untouched, {})
    translation = translate(index, policy, segments, now)
    if translation.changed and len(_original(segments)) > MAX_ORIGINAL_BYTES:
        translation = untouched._replace(objections=("The volume has too many segments to keep a record of them.",))
    return VolumeLocation(segments, translation, affinity.place_labels(translation.affinity))


def _original(segments: Sequence[Segment]) -> str:
    return json.dumps([dict(place) for place in segments], separators=(",", ":"))


def build_volume(
    order: VolumeRequest, volume: pb.Volume, place: VolumeLocation, driver: str, identity: str
) -> dict[str, Any]:
    """The finalizer is there under any policy: it keeps the PV until the journal's entry is struck."""
    deletion, modify = order.secrets.get(PROVISIONER, _NO_SECRET), order.secrets.get("controller-modify")
    annotations = {PROVISIONED_BY: order.provisioner, **_secret_annotations(DELETION_SECRET, deletion)}
    if modify:
        annotations |= _secret_annotations(_MODIFY_SECRET, modify)
    if place.translation.changed:
        annotations[ORIGINAL_TOPOLOGY] = _original(place.segments)
    source: dict[str, Any] = {
        "driver": driver,
        "volumeHandle": volume.volume_id,
        "volumeAttributes": {_IDENTITY: identity, **volume.volume_context},
    }
    for use, secret in order.secrets.items():
        if use in _SECRET_FIELDS:
            source[_SECRET_FIELDS[use]] = {"name": secret.name, "namespace": secret.namespace}
    spec = {
        "accessModes": list(order.access_modes),
        "capacity": {"storage": format_bytes(volume.capacity_bytes or order.size)},
        "claimRef": order.claim,
        "csi": source | _given(fsType=order.fs_type, readOnly=order.read_only),
        "persistentVolumeReclaimPolicy": order.reclaim_policy,
        "storageClassName": order.class_name,
        "volumeMode": "Block" if order.block else "Filesystem",
    } | _given(
        mountOptions=list(order.mount_options),
        nodeAffinity=place.translation.affinity and affinity.to_json(place.translation.affinity),
        volumeAttributesClassName=order.attributes_class,
    )
    metadata = {
        "name": order.name,
        "annotations": annotations,
        "finalizers": [FINALIZER],
        **_given(labels=place.labels),
    }
    stored = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
    plugin = intree.plugin_for(driver)
    return plugin.to_in_tree(stored) if plugin and order.provisioner == plugin.name else stored


def _secret_annotations(stem: str, secret: SecretRef) -> dict[str, str]:
    return {f"{stem}name": secret.name, f"{stem}namespace": secret.namespace}


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}
