"""What an old PV needs to have the topology that new ones get. No I/O."""

import json
from copy import deepcopy
from typing import Any, NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.types import SelectorTerm, Volume
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.place import owner_of, with_in_tree_keys
from provisioner.labelling.zone_labels import BETA, PLACE_LABELS, kinds_of_node, labels_admit, values_of
from provisioner.topology.affinity import Affinity, admits, place_labels, to_json
from provisioner.topology.allowed import MAX_SEGMENTS
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import PRESETS, Policy
from provisioner.topology.segments import REGION, ZONE, Segment, segment, some
from provisioner.topology.translation import ORIGINAL_TOPOLOGY, translate

_PRESET_KEYS = {key for keys in PRESETS.values() for key in keys}


class Upgrade(NamedTuple):
    labels: dict[str, str]  # Those to add.
    affinity: Affinity

    def patch(self, volume: Volume) -> dict[str, Any]:
        """Affinity can be set only once, so the patch holds only for the version that was judged."""
        metadata = {"resourceVersion": volume.metadata.resource_version, "labels": self.labels}
        return {"metadata": metadata, "spec": {"nodeAffinity": to_json(self.affinity)}}


class Replacement(NamedTuple):
    affinity: Affinity
    segments: list[Segment]


def _terms(volume: Volume) -> tuple[SelectorTerm, ...]:
    affinity = volume.spec.node_affinity
    return affinity.required.node_selector_terms if affinity and affinity.required else ()


def upgrade_for(volume: Volume, index: NodeIndex) -> Upgrade | None:
    """None if the PV has affinity already, or no labels to make it from. Raises Refusal if it must be skipped."""
    own = volume.metadata.labels
    if _terms(volume) or not any(key in own for key in PLACE_LABELS):
        return None
    if volume.metadata.deletion_timestamp:
        raise Refusal("it is being deleted.")
    if unusable := [f"{key}={own[key]}" for key in PLACE_LABELS if key in own and not values_of(own[key])]:
        raise Refusal(f"its label {unusable[0]} has an empty name in it. Correct or remove the label.")
    labels: dict[str, str] = {}
    term = []
    for key in (REGION, ZONE):
        beta = BETA[key]
        if key in own and beta in own and values_of(own[key]) != values_of(own[beta]):
            raise Refusal(f"its labels {key}={own[key]} and {beta}={own[beta]} disagree. Correct the wrong one.")
        if label := own.get(key) or own.get(beta):
            term.append((key, tuple(sorted(values_of(label)))))
            labels |= {} if key in own else {key: label}
    upgrade = Upgrade(labels, (tuple(term),))
    _check_nobody_is_lost(own, upgrade, index)
    return upgrade


def _check_nobody_is_lost(own: dict[str, str], upgrade: Upgrade, index: NodeIndex) -> None:
    lost = {
        min(names): (node, names)
        for node, names in kinds_of_node(index)
        if labels_admit(own, node) and not (labels_admit(own | upgrade.labels, node) and admits(upgrade.affinity, node))
    }
    if lost:
        first = min(lost)
        lacks = [f"{key}={'|'.join(ok)}" for key, ok in upgrade.affinity[0] if lost[first][0].get(key) not in ok]
        everyone = sorted(name for _, names in lost.values() for name in names)
        raise Refusal(
            f"it would exclude nodes that it admits today ({some(everyone)}): {first} lacks {' and '.join(lacks)}. "
            "Give such nodes the standard labels, then run this again."
        )


def vendor_keys(volume: Volume, policy: Policy) -> list[str]:
    """The keys in its affinity that name a zone or region in a driver's own words."""
    keys = {expression.key for term in _terms(volume) for expression in term.match_expressions} - set(PLACE_LABELS)
    return sorted(
        key for key in keys if key in _PRESET_KEYS or key in policy.key_map or key.endswith(("/zone", "/region"))
    )


def replacement_for(volume: Volume, indexes: Indexes, policy: Policy, now: float) -> Replacement:
    """The affinity that the sidecar would give this PV today. Raises Refusal if that is no better."""
    driver, plugin = owner_of(volume)
    policy = with_in_tree_keys(policy, driver) if plugin else policy
    segments = [place for term in _terms(volume) for place in _segments(term)]
    translation = translate(indexes.of(driver), policy, segments, now)
    if translation.objections:
        raise Refusal(translation.objections[0])
    if not translation.changed:
        raise Refusal("no label is known to stand for its keys. Name one with --topology-key-map.")
    return Replacement(translation.affinity, segments)


def _segments(term: SelectorTerm) -> list[Segment]:
    keys = [expression.key for expression in term.match_expressions]
    plain = all(expression.operator == "In" for expression in term.match_expressions) and len(set(keys)) == len(keys)
    if term.match_fields or not plain or not keys:
        raise Refusal("its affinity is more than a list of values for each key. Write the new one by hand.")
    places: list[dict[str, str]] = [{}]
    for expression in term.match_expressions:
        if len(places) * len(expression.values) > MAX_SEGMENTS:
            raise Refusal(f"its affinity has more than {MAX_SEGMENTS:,} combinations. Write the new one by hand.")
        places = [place | {expression.key: value} for place in places for value in expression.values]
    return [segment(place) for place in places]


def replacement_manifest(whole: dict[str, Any], replacement: Replacement, index: NodeIndex) -> dict[str, Any]:
    """The same disk, claim and finalizers. The claim's UID stays in claimRef, so no other claim can take the disk."""
    old, affinity = whole["metadata"], replacement.affinity
    nodes = [n for n, _ in kinds_of_node(index, {k for term in affinity for k, _ in term}) if admits(affinity, n)]
    labels = {k: v for k, v in place_labels(affinity).items() if all(labels_admit({k: v}, node) for node in nodes)}
    note = json.dumps([dict(place) for place in replacement.segments], separators=(",", ":"))
    annotations = old.get("annotations", {}) | {ORIGINAL_TOPOLOGY: note}
    annotations.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    metadata = {field: old[field] for field in ("name", "finalizers", "ownerReferences") if field in old}
    metadata |= {"labels": labels | old.get("labels", {}), "annotations": annotations}
    spec = deepcopy(whole["spec"]) | {"nodeAffinity": to_json(affinity)}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
