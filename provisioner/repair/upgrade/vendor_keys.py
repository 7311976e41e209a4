"""The affinity that the sidecar would write today, for a PV that has a driver's own key or no guard. No I/O."""

import re
from itertools import product
from math import prod
from typing import NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import format_selector, keys_of, node_selector_json
from provisioner.kube.api.types import NodeSelector, SelectorTerm, Volume
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.place import with_in_tree_keys
from provisioner.repair.replace.manifests import VolumeChange
from provisioner.topology.affinity import Affinity, admits, describe_affinity, from_segments, place_labels
from provisioner.topology.allowed import MAX_SEGMENTS
from provisioner.topology.guard import place_keys
from provisioner.topology.index import NodeIndex
from provisioner.topology.original import ORIGINAL_TOPOLOGY, original_annotation
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.topology.segments import Segment, segment
from provisioner.topology.translation import translate
from provisioner.topology.zone_labels import PLACE_LABELS, groups_by_place, labels_admit
from provisioner.volumes.drivers import driver_behind, plugin_of

_PRESET_KEYS = {key for keys in PRESETS.values() for key in keys}
_PROVISIONER_IDENTITY = "storage.kubernetes.io/csiProvisionerIdentity"
_NODE_KEY = re.compile(r"(.*/)?(hostname|node|node-?name|node-?id)", re.IGNORECASE)
_BY_HAND = "Write the new affinity by hand."


class Ineligible(Refusal):
    """The PV is to be left as it is."""


class Replacement(NamedTuple):
    summary: str  # The affinity before and after, for people.
    change: VolumeChange


def required_of(volume: Volume) -> NodeSelector | None:
    affinity = volume.spec.node_affinity
    return affinity.required if affinity else None


def vendor_keys(volume: Volume, policy: Policy) -> list[str]:
    """The keys in its affinity that name a zone or region in a driver's own words."""
    keys = place_keys(required_of(volume)) - set(PLACE_LABELS)
    return sorted(
        key for key in keys if key in _PRESET_KEYS or key in policy.key_map or key.endswith(("/zone", "/region"))
    )


def check_convertible(volume: Volume) -> None:
    """A sidecar may be deleting the disk of such a PV at this moment."""
    if volume.metadata.deletion_timestamp:
        raise Ineligible("The PV is being deleted.", "Nothing needs to be done.")
    if volume.status.phase in ("Released", "Failed"):
        raise Ineligible("The PV's claim has been deleted.", "If the PV is ever bound again, run this again.")


def replacement_for(volume: Volume, indexes: Indexes, policy: Policy, now: float) -> Replacement:
    """Raises Ineligible if the PV cannot be converted, or would gain nothing."""
    check_convertible(volume)
    if belongs_to_one_node(volume, policy):
        raise Ineligible(
            "The PV belongs to a per-node driver, whose sidecar finds its PVs by the driver's own keys.",
            "Nothing needs to be done.",
        )
    driver, plugin = driver_behind(volume), plugin_of(volume.spec)
    if plugin:
        policy = with_in_tree_keys(policy, driver)
    index = indexes.of(driver)
    required = required_of(volume) or NodeSelector()
    segments = [place for term in required.node_selector_terms for place in _segments(term, policy)]
    translation = translate(index, policy, segments, now)
    if translation.objections:
        raise Ineligible("The nodes do not prove that a standard label means the same.", translation.objections[0])
    if translation.required is None or translation.affinity == from_segments(segments):
        raise Ineligible(
            f"No label is known to stand for {', '.join(vendor_keys(volume, policy)) or 'its keys'}.",
            "Name one with --topology-key-map=KEY=LABEL, here and on the sidecar.",
        )
    # An annotation that is already there has what the driver itself reported.
    annotations = {} if ORIGINAL_TOPOLOGY in volume.metadata.annotations else original_annotation(segments)
    change = VolumeChange(
        node_affinity={"required": node_selector_json(translation.required)},
        labels=_harmless_labels(translation.affinity, index),
        annotations=annotations,
    )
    return Replacement(_summary(from_segments(segments), translation.affinity, translation.required), change)


def guarded_replacement(volume: Volume, guarded: NodeSelector) -> Replacement:
    check_convertible(volume)
    terms = (required_of(volume) or NodeSelector()).node_selector_terms
    before = {each for term in terms for each in term.match_expressions}
    after = dict.fromkeys(each for term in guarded.node_selector_terms for each in term.match_expressions)
    summary = f"The affinity gains the guard {format_selector(each for each in after if each not in before)}."
    return Replacement(summary, VolumeChange({"required": node_selector_json(guarded)}, {}, {}))


def belongs_to_one_node(volume: Volume, policy: Policy) -> bool:
    """A sidecar in per-node mode, ours or the Go one, signs its PVs as TIME-NUMBER-DRIVER-NODE."""
    source = volume.spec.csi
    identity = source.volume_attributes.get(_PROVISIONER_IDENTITY, "") if source else ""
    if source and re.fullmatch(rf"\d+-\d+-{re.escape(source.driver)}-.+", identity):
        return True
    keys = keys_of(required_of(volume))
    return any(_NODE_KEY.fullmatch(name) for key in keys for name in (key, policy.key_map.get(key, key)))


def _segments(term: SelectorTerm, policy: Policy) -> list[Segment]:
    """The node selector is left out, since the translation adds it again."""
    expressions = [each for each in term.match_expressions if each not in policy.node_selector]
    keys = [each.key for each in expressions]
    only_lists = all(each.operator == "In" for each in expressions) and len(set(keys)) == len(keys)
    if term.match_fields or not keys or not only_lists:
        raise Ineligible("The affinity is more than a list of values for each key.", _BY_HAND)
    if prod(len(each.values) for each in expressions) > MAX_SEGMENTS:
        raise Ineligible(f"The affinity has more than {MAX_SEGMENTS:,} combinations.", _BY_HAND)
    combinations = product(*(each.values for each in expressions))
    return [segment(dict(zip(keys, values, strict=True))) for values in combinations]


def _harmless_labels(affinity: Affinity, index: NodeIndex) -> dict[str, str]:
    """The scheduler enforces zone and region labels too, so one that would shut out a node of the disk is left off."""
    keys = {key for term in affinity for key, _ in term}
    nodes = [labels for labels, _ in groups_by_place(index, keys) if admits(affinity, labels)]
    return {
        key: value
        for key, value in place_labels(affinity).items()
        if all(labels_admit({key: value}, node) for node in nodes)
    }


def _summary(before: Affinity, after: Affinity, required: NodeSelector) -> str:
    of_place = {key for term in after for key, _ in term}
    added = dict.fromkeys(
        each for term in required.node_selector_terms for each in term.match_expressions if each.key not in of_place
    )
    nodes = f", on nodes with {format_selector(added)}" if added else ""
    return f"{describe_affinity(before)} becomes {describe_affinity(after)}{nodes}."
