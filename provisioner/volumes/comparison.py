"""How a PV that another sidecar wrote differs from the one that we would write. Pure.

The driver is not asked again. A PV records the driver's reply (the id, size, context and topology), so the reply is
read back from it and given to the same functions with which the sidecar builds its own PVs.

A difference is intended only if it vanishes when our topology features are switched off, and if the PV still admits
the same nodes, or other nodes only because the operator's flags say so.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.kube.api.types import PROVISIONED_BY, Expression, SelectorTerm, Volume
from provisioner.topology import intree
from provisioner.topology.affinity import nodes_only_in
from provisioner.topology.index import NodeIndex
from provisioner.topology.original import ORIGINAL_TOPOLOGY
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.topology.segments import REGION, ZONE, Segment, segment, short_list
from provisioner.topology.zone_labels import PLACE_LABELS
from provisioner.volumes import pv, records
from provisioner.volumes.disks import handle_of
from provisioner.volumes.volume_request import VolumeRequest

NAME = "metadata.name"
AFFINITY = "spec.nodeAffinity"
REFUSED = "request"  # The field of a difference in which we would write no PV at all.
_CAPACITY = "spec.capacity.storage"

TRANSLATED = (
    "Topology is written in Kubernetes' standard labels, on the PV and in its affinity, where the nodes prove that"
    " they mean the same. For a driver that needs no key map, the affinity also guards against nodes without the"
    " driver. --topology-translation=off turns that off."
)
TRANSLATED_EARLIER = (
    "This sidecar wrote the PV, with the topology flags and for the nodes of that day. One of the two has changed."
)
NODES_SELECTED = (
    "The node selector is added to each PV's affinity. Leave out --topology-node-selector to turn that off."
)
SECRET_RECORDED = "The PV records the Secret for later calls, as newer Go sidecars do too. No flag turns that off."

_ORIGINAL_FIELD = f"metadata.annotations[{ORIGINAL_TOPOLOGY}]"
_SECRET_ANNOTATIONS = (pv.DELETION_SECRET, "volume.kubernetes.io/controller-modify-secret-")
_PROVISIONERS_ANNOTATIONS = (PROVISIONED_BY, ORIGINAL_TOPOLOGY, *_SECRET_ANNOTATIONS)
# The fields of in-tree sources that come from the reply's context, and their keys in it.
_CONTEXT_KEYS = {
    "partition": "partition",
    "cachingMode": "cachingmode",
    "shareName": "sharename",
    "secretName": "secretname",
    "secretNamespace": "secretnamespace",
    "volumePath": "initialvolumefilepath",
}
_MOST_SEGMENTS = 100_000
_LIKE_GO = Policy(translate=False)

Fields = dict[str, Any]


class Difference(NamedTuple):
    """`field` is a path such as spec.csi.fsType, from a fixed set. A value is None where the PV lacks the field."""

    field: str
    theirs: object
    ours: object
    intention: str = ""  # Why we differ on purpose, and how to turn that off.
    advice: str = ""  # For an unintended difference: what it does, and what to do about it.

    @property
    def intended(self) -> bool:
        return bool(self.intention)


def compare_volume(
    theirs: Volume, request: VolumeRequest, index: NodeIndex, policy: Policy, now: float
) -> list[Difference]:
    """`request` is ours for the PV's claim. Raises Refusal if the driver's reply cannot be read back from the PV."""
    reply = reply_behind(theirs, index.driver)
    segments = pv.reported_segments(request, reply)

    def our_fields(under: Policy) -> Fields:
        location = pv.locate(request, segments, index, under, now)
        built = pv.build_volume(request, reply, location, index.driver, identity="")
        return _fields_of(msgspec.convert(built, Volume, from_attributes=True))

    ours = our_fields(policy)
    stored = _fields_of(theirs)
    differing = [field for field in sorted(ours.keys() | stored.keys()) if _differs(field, stored, ours)]
    if not differing:
        return []
    like_go = our_fields(_LIKE_GO)
    differences = []
    for field in differing:
        intention = _intention(field, stored, like_go, policy, request_has_topology=request.topology)
        harm = _other_nodes(request, segments, index, policy, now) if intention and field == AFFINITY else ""
        their_value, our_value = (_without_passwords(field, fields.get(field)) for fields in (stored, ours))
        differences.append(Difference(field, their_value, our_value, "" if harm else intention, harm))
    return differences


def _without_passwords(field: str, value: Any) -> object:
    """The value of any mount option may be one."""
    if field != "spec.mountOptions" or value is None:
        return value
    return tuple(f"{option.partition('=')[0]}=[hidden]" if "=" in option else option for option in value)


def _other_nodes(request: VolumeRequest, segments: list[Segment], index: NodeIndex, policy: Policy, now: float) -> str:
    """Which nodes a preset would let in or shut out, beyond what the operator's flags ask for. Empty if none."""
    unasked = {key: key for key in PRESETS.get(index.driver, ()) if key not in policy.value_map}
    only_flags = replace(policy, key_map={**unasked, **policy.key_map})
    ours, asked = (pv.locate(request, segments, index, one, now).translation.required for one in (policy, only_flags))
    if ours == asked:
        return ""
    for effect, one, other in (("also admit", ours, asked), ("shut out", asked, ours)):
        if names := sorted(name for group in nodes_only_in(one, other, index) for name in group.names):
            return (
                f"Ours would {effect} node {short_list(names, 3)}. If the driver is still starting there, compare "
                "again later. Otherwise give --topology-translation=off."
            )
    return ""


def _differs(field: str, theirs: Fields, ours: Fields) -> bool:
    if field.startswith("metadata.labels") and field not in ours:
        return False  # Anyone may label a PV later.
    return theirs.get(field) != ours.get(field)


def _intention(field: str, theirs: Fields, like_go: Fields, policy: Policy, *, request_has_topology: bool) -> str:
    if field not in theirs and any(stem in field for stem in _SECRET_ANNOTATIONS):
        return SECRET_RECORDED
    if theirs.get(field) == like_go.get(field):
        features = [TRANSLATED] if policy.writes_labels else []
        if policy.node_selector:
            features.append(NODES_SELECTED)
        return " ".join(features)
    was_translated = _ORIGINAL_FIELD in theirs and request_has_topology
    if was_translated and field.startswith((AFFINITY, _ORIGINAL_FIELD, "metadata.labels")):
        return TRANSLATED_EARLIER
    return ""


def reply_behind(volume: Volume, driver: str) -> pb.Volume:
    """What the driver answered to CreateVolume, as far as the PV records it. Raises Refusal."""
    handle = handle_of(volume, driver)
    if not handle:
        raise Refusal(f"It has no volume source of the driver {driver}.", "Check how the PV was made.")
    plugin = None if volume.spec.csi else intree.plugin_for(driver)
    context = volume.spec.csi.volume_attributes if volume.spec.csi else {}
    if plugin:
        source = plugin.source.of(volume.spec) or {}
        context = {key: str(source[field]) for field, key in _CONTEXT_KEYS.items() if source.get(field)}
    return pb.Volume(
        volume_id=handle,
        capacity_bytes=volume.size,
        volume_context=context,
        accessible_topology=[pb.Topology(segments=dict(place)) for place in _reported_segments(volume, plugin)],
    )


def _reported_segments(volume: Volume, plugin: intree.Plugin | None) -> list[Segment]:
    if ORIGINAL_TOPOLOGY in volume.metadata.annotations:
        return records.segments_of(volume)
    segments = []
    for term in _terms_of(volume):
        for requirements in _multiplied_out(term):
            labels = {one.key: one.values[0] for one in requirements if one.operator == "In" and one.values}
            segments.append(segment(_in_drivers_keys(labels, plugin) if plugin else labels))
    return segments


def _in_drivers_keys(labels: Mapping[str, str], plugin: intree.Plugin) -> dict[str, str]:
    """Undoes the renaming of an in-tree PV's zone and region. A region that was derived from the zone is dropped."""
    if plugin.zoning is None:
        return dict(labels)
    keys = {ZONE: plugin.zone_key}
    if plugin.zoning.names or plugin.zoning.region_key:
        keys[REGION] = plugin.zoning.region_key
    return {keys.get(key, key): value for key, value in labels.items() if keys.get(key, key)}


def _terms_of(volume: Volume) -> tuple[SelectorTerm, ...]:
    affinity = volume.spec.node_affinity
    return affinity.required.node_selector_terms if affinity and affinity.required else ()


def _multiplied_out(term: SelectorTerm) -> Iterator[tuple[Expression, ...]]:
    """The term as alternatives in which each `In` has one value, so that its spelling does not matter."""
    choices = []
    count = 1
    for one in (*term.match_expressions, *term.match_fields):
        choices.append([Expression(one.key, (value,)) for value in one.values] if one.operator == "In" else [one])
        count *= len(choices[-1])
    if count > _MOST_SEGMENTS:
        raise Refusal(f"Its node affinity has over {_MOST_SEGMENTS:,} combinations.", "Check how the PV was made.")
    return product(*choices)


def _fields_of(volume: Volume) -> Fields:
    """All that a provisioner writes, by path. Empty values are left out, as the API server leaves them out."""
    meta = volume.metadata
    fields: Fields = {NAME: meta.name}
    for key, value in meta.annotations.items():
        if key.startswith(_PROVISIONERS_ANNOTATIONS) and value:
            fields[f"metadata.annotations[{key}]"] = value
    for key in PLACE_LABELS:
        if key in meta.labels:
            fields[f"metadata.labels[{key}]"] = meta.labels[key]
    spec = msgspec.to_builtins(volume.spec)
    del spec["nodeAffinity"]
    if spec["csi"]:
        spec["csi"].pop("volumeAttributes", None)  # They are the reply's context, on both sides.
    if claim := spec.pop("claimRef"):
        fields["spec.claimRef"] = f"{claim['namespace']}/{claim['name']}"
    fields.update(_flattened("spec", spec))
    fields.pop(_CAPACITY, None)  # It is the reply's size, on both sides.
    if alternatives := {_spelled(one) for term in _terms_of(volume) for one in _multiplied_out(term)}:
        fields[AFFINITY] = " or ".join(sorted(alternatives))
    return fields


def _flattened(path: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if not value:
            continue
        if isinstance(value, dict):
            yield from _flattened(f"{path}.{name}", value)
        elif typed := _typed(name, value):
            yield f"{path}.{name}", typed


def _typed(name: str, value: object) -> object:
    """In-tree sources have no model, so their scalars are text if they were read from YAML."""
    if name == "readOnly" and isinstance(value, str):
        return value.lower() == "true"
    if name == "partition" and isinstance(value, str) and value.isdecimal():
        return int(value)
    return value


def _spelled(requirements: tuple[Expression, ...]) -> str:
    def spell(one: Expression) -> str:
        if one.operator == "In":
            return f"{one.key}={one.values[0]}"
        return f"{one.key} {one.operator} {'|'.join(sorted(one.values))}".rstrip()

    return ",".join(sorted(set(map(spell, requirements))))
