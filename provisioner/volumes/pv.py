"""From a VolumeRequest and the driver's reply to a PersistentVolume. Pure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.selectors import expression_json, node_selector_json
from provisioner.kube.api.types import PROVISIONED_BY, Expression
from provisioner.topology import affinity, intree
from provisioner.topology.index import NodeIndex
from provisioner.topology.original import original_annotation
from provisioner.topology.policy import Policy
from provisioner.topology.proof import key_map_flag, value_map_flag
from provisioner.topology.segments import ZONE, Segment, segment
from provisioner.topology.translation import Translation, as_reported, translate
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.volume_request import SecretRef, VolumeRequest

FINALIZER = "external-provisioner.volume.kubernetes.io/finalizer"
DELETION_SECRET = "volume.kubernetes.io/provisioner-deletion-secret-"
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
    in_tree_selector: tuple[Expression, ...] = ()  # The node selector, where `translation` does not hold it yet.


class PlaceWarning(NamedTuple):
    """A Warning event for the claim."""

    reason: str
    message: str


def defect(request: VolumeRequest, volume: pb.Volume) -> str | None:
    """Why the driver's volume is not the one that was asked for."""
    if volume.capacity_bytes and volume.capacity_bytes < request.size:
        return f"it has {volume.capacity_bytes:,} bytes of the {request.size:,} asked for"
    if request.source and not volume.HasField("content_source"):
        return f"the reply names no content source, so it may not hold the data of {request.source}"
    return None


def reported_segments(request: VolumeRequest, volume: pb.Volume) -> list[Segment]:
    reported = [segment(place.segments) for place in volume.accessible_topology] if request.topology else []
    if flaw := affinity.flaw(reported):
        raise Refusal(f"The driver's volume {volume.volume_id} can have no PV: {flaw}.", "Report that to its makers.")
    return [place for place in reported if place]


def locate(
    request: VolumeRequest, segments: Sequence[Segment], index: NodeIndex, policy: Policy, now: float
) -> VolumeLocation:
    """`now` is the wall clock, against which the age of nodes is judged."""
    if request.provisioner != index.driver:  # An in-tree volume gets its keys and labels in the way of its plugin.
        return VolumeLocation(segments, as_reported(segments), {}, policy.node_selector)
    translation = translate(index, policy, segments, now)
    labels = affinity.place_labels(translation.affinity) if policy.writes_labels else {}
    return VolumeLocation(segments, translation, labels)


def place_warnings(
    request: VolumeRequest, location: VolumeLocation, index: NodeIndex, policy: Policy
) -> list[PlaceWarning]:
    """What the claim's owner should be told about where the new volume is."""
    warnings = []
    if objections := location.translation.objections:
        message = f"The PV keeps the driver's key, and works. {' '.join(objections[:2])}"
        warnings.append(PlaceWarning("TopologyNotTranslated", message))
    where = location.translation.affinity
    selected = index.nodes.get(request.node)
    if not where or (selected and affinity.admits(where, selected.labels)):
        return warnings
    described = f"The driver put volume {request.name} in {affinity.describe_affinity(where)}"
    if not affinity.admits_any_node(where, index, policy.node_selector):
        message = f"{described}, which no node can reach. {_remedy_for_no_node(location.segments[0], index, policy)}"
        warnings.append(PlaceWarning("VolumeUnreachable", message))
    elif selected:
        message = f"{described}, which the selected node {request.node} cannot reach. The pod must run on a node there."
        warnings.append(PlaceWarning("VolumeUnreachable", message))
    return warnings


def _remedy_for_no_node(place: Segment, index: NodeIndex, policy: Policy) -> str:
    key, value = place[0]
    rule = policy.rules(index.driver).get(key)
    label = rule.label if rule else ZONE
    zones = {
        group.labels.get(label, "") for group in index.label_groups([label], policy.node_selector) if group.has_driver
    } - {""}
    if len(place) > 1 or key == label or not (value and zones and policy.writes_labels):
        return "Add a node there, or if storage zones are not compute zones, give --topology-value-map."
    flags = [] if rule else [key_map_flag(key, label)]
    flags.append(value_map_flag(key, value, zones))
    return f"Add a node there. If it is a storage zone that all the driver's nodes reach, give {' '.join(flags)}."


def build_volume(
    request: VolumeRequest, volume: pb.Volume, location: VolumeLocation, driver: str, identity: str
) -> dict[str, Any]:
    """The finalizer is there under any policy: it keeps the PV until the journal's entry is removed."""
    required = location.translation.required
    spec = {
        "accessModes": list(request.access_modes),
        "capacity": {"storage": format_bytes(volume.capacity_bytes or request.size)},
        "claimRef": request.claim,
        "csi": _csi_source(request, volume, driver, identity),
        "persistentVolumeReclaimPolicy": request.reclaim_policy,
        "storageClassName": request.class_name,
        "volumeMode": "Block" if request.block else "Filesystem",
    } | _given(
        mountOptions=list(request.mount_options),
        nodeAffinity={"required": node_selector_json(required)} if required else None,
        volumeAttributesClassName=request.attributes_class,
    )
    metadata = {
        "name": request.name,
        "annotations": _annotations(request, location),
        "finalizers": [FINALIZER],
        **_given(labels=location.labels),
    }
    stored = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
    plugin = intree.plugin_for(driver)
    if plugin and request.provisioner == plugin.name:
        stored = plugin.to_in_tree(stored)
    if location.in_tree_selector:
        _add_to_every_term(stored, location.in_tree_selector)
    return stored


def _csi_source(request: VolumeRequest, volume: pb.Volume, driver: str, identity: str) -> dict[str, Any]:
    source: dict[str, Any] = {
        "driver": driver,
        "volumeHandle": volume.volume_id,
        "volumeAttributes": {_IDENTITY: identity, **volume.volume_context},
    }
    for use, secret in request.secrets.items():
        if use in _SECRET_FIELDS:
            source[_SECRET_FIELDS[use]] = {"name": secret.name, "namespace": secret.namespace}
    return source | _given(fsType=request.fs_type, readOnly=request.read_only)


def _annotations(request: VolumeRequest, location: VolumeLocation) -> dict[str, str]:
    annotations = {PROVISIONED_BY: request.provisioner}
    annotations |= _secret_annotations(DELETION_SECRET, request.secrets.get(PROVISIONER, _NO_SECRET))
    if "controller-modify" in request.secrets:
        annotations |= _secret_annotations(_MODIFY_SECRET, request.secrets["controller-modify"])
    if location.translation.changed or location.in_tree_selector:
        annotations |= original_annotation(location.segments)
    return annotations


def _add_to_every_term(stored: dict[str, Any], selector: tuple[Expression, ...]) -> None:
    everywhere: dict[str, Any] = {"required": {"nodeSelectorTerms": [{"matchExpressions": []}]}}
    for term in stored["spec"].setdefault("nodeAffinity", everywhere)["required"]["nodeSelectorTerms"]:
        term["matchExpressions"] += [expression_json(each) for each in selector]


def _secret_annotations(stem: str, secret: SecretRef) -> dict[str, str]:
    return {f"{stem}name": secret.name, f"{stem}namespace": secret.namespace}


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}
