"""What to change in a hand-made PV, given the place of its disk, or why to refuse it. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.names import is_label_value
from provisioner.kube.api.selectors import all_hold, expression_holds, keys_of, node_selector_json, volume_admits
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, Volume
from provisioner.labelling.place import DiskSegment, Place
from provisioner.topology.affinity import Term, admits, describe_affinity, from_segments
from provisioner.topology.index import NodeIndex
from provisioner.topology.original import original_annotation
from provisioner.topology.segments import BETA_ZONE, HOSTNAME, REGION, ZONE, short_list
from provisioner.topology.zone_labels import BETA, PLACE_LABELS, ZONE_JOINT, groups_by_place, labels_admit, values_of

_NO_PLACE = (
    "The driver does not say where this disk is, so the PV gets no node affinity for it. "
    "Unless every node reaches the disk, write the affinity yourself."
)
_FIELDS_IGNORED = f"Kubernetes ignores matchFields in a PV's node affinity. To name a node, use the label {HOSTNAME}."


class Mutation(NamedTuple):
    patch: Sequence[dict[str, Any]] = ()  # A JSON patch.
    warnings: Sequence[str] = ()


def choose(volume: Volume, handle: str, places: Sequence[Place]) -> Place:
    """Among disks of one name, the PV's own zone label decides."""
    if len(places) == 1:
        return places[0]
    labels = volume.metadata.labels
    wanted = values_of(labels.get(BETA_ZONE)) or values_of(labels.get(ZONE))
    zones = [
        place.values(ZONE) or {value for segment in place.segments for _, value in segment.original} for place in places
    ]
    fitting = [place for place, own in zip(places, zones, strict=True) if wanted and wanted == own]
    if len(fitting) == 1:
        return fitting[0]
    raise Refusal(
        f"The name of disk {handle} is ambiguous: it is found in several zones "
        f"({short_list(sorted(ZONE_JOINT.join(sorted(own)) for own in zones))}).",
        f"Set the PV's label {ZONE} to one of them.",
    )


def mutate(volume: Volume, place: Place, index: NodeIndex) -> Mutation:
    existing = volume.spec.node_affinity.required if volume.spec.node_affinity else None
    if not place.segments:
        return _without_a_place(existing, place, index)
    own_labels = volume.metadata.labels
    near = _nodes_near(place, index)
    _check_labels(own_labels, place, near)
    narrowed = _narrowed(existing, place)
    nodes = [
        (node, names) for node, names in groups_by_place(index, keys_of(narrowed)) if volume_admits(narrowed, node)
    ]
    if existing and not nodes:
        _check_zones(narrowed, place, near)
        _check_pinned(existing, place, index)
    labels, warnings = _new_labels(own_labels, place, nodes)
    warnings += _warnings_of_use(own_labels, narrowed, place, [node for node, _ in nodes])
    patch = [_add("/metadata/labels", own_labels | labels)] if labels else []
    if narrowed != existing:
        patch.append(_set_affinity(narrowed))
        warnings += place.objections
        originals = [segment.original for segment in place.segments]
        if place.affinity != from_segments(originals) or any(segment.conditions for segment in place.segments):
            patch.append(_add("/metadata/annotations", volume.metadata.annotations | original_annotation(originals)))
    return Mutation(patch, warnings)


def _without_a_place(existing: NodeSelector | None, place: Place, index: NodeIndex) -> Mutation:
    """Topology is optional in a driver's answer, even if its disks have one."""
    warnings = [_NO_PLACE] if not existing and any(index.key_sets()) else []
    if not place.node_selector:
        return Mutation(warnings=warnings)
    terms = filter(_selects_any, existing.node_selector_terms) if existing else [SelectorTerm()]
    narrowed = NodeSelector(tuple(_with(term, place.node_selector) for term in terms))
    changed = narrowed.node_selector_terms and narrowed != existing
    return Mutation([_set_affinity(narrowed)] if changed else [], warnings)


def _warnings_of_use(
    labels: Mapping[str, str], affinity: NodeSelector, place: Place, nodes: list[dict[str, str]]
) -> list[str]:
    """`nodes` are the groups of nodes that the affinity admits."""
    warnings = [_FIELDS_IGNORED] if any(term.match_fields for term in affinity.node_selector_terms) else []
    if not nodes:
        warnings.append(f"No node can use this PV now: its disk is in {describe_affinity(place.affinity)}.")
    elif not any(labels_admit(labels, node) for node in nodes):
        warnings.append(
            "No node can use this PV now: its zone and region labels shut out all that its affinity admits."
        )
    return warnings


def _set_affinity(required: NodeSelector) -> dict[str, Any]:
    return _add("/spec/nodeAffinity", {"required": node_selector_json(required)})


def _add(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}


def _nodes_near(place: Place, index: NodeIndex) -> list[dict[str, str]]:
    """The groups of nodes that reach the disk. None while a part of its place has no node: the rest proves nothing."""
    by_term = [
        [
            group.labels
            for group in index.label_groups([*dict(segment.term), *PLACE_LABELS], segment.conditions)
            if admits((segment.term,), group.labels)
        ]
        for segment in place.segments
    ]
    return [node for nodes in by_term for node in nodes] if all(by_term) else []


def _check_labels(labels: Mapping[str, str], place: Place, nodes: list[dict[str, str]]) -> None:
    for key, label in sorted(labels.items()):
        claimed = values_of(label)
        actual = place.values(key)
        if actual:
            wrong = not claimed <= actual
        else:  # The disk's nodes are the only evidence, and they show only some of the values that are right.
            actual = frozenset(node[key] for node in nodes if key in PLACE_LABELS and key in node)
            wrong = bool(claimed and actual) and claimed.isdisjoint(actual)
        if wrong:
            raise Refusal(
                f"Its label {key}={label} contradicts the place of its disk, which is in {short_list(sorted(actual))}.",
                "Correct the label, or leave it out.",
            )


def _narrowed(existing: NodeSelector | None, place: Place) -> NodeSelector:
    """Admits the nodes that both admit."""
    if existing is None:
        terms = [_within(SelectorTerm(), segment) for segment in place.segments]
    else:
        terms = [narrow for term in existing.node_selector_terms for narrow in _narrowed_term(term, place)]
    if not terms:
        raise _contradiction(place)
    return NodeSelector(tuple(dict.fromkeys(terms)))


def _narrowed_term(term: SelectorTerm, place: Place) -> list[SelectorTerm]:
    """A term that already keeps to the disk, in the driver's keys or in labels, gains no other."""
    disk_segments = [segment for segment in place.segments if _compatible(term, segment)]
    if any(_implies(term, own) for own in from_segments(segment.original for segment in disk_segments)):
        return [_with(term, place.node_selector)]
    for segment in disk_segments:
        if _implies(term, segment.term):
            return [_with(term, segment.conditions)]
    return [_within(term, segment) for segment in disk_segments]


def _within(term: SelectorTerm, segment: DiskSegment) -> SelectorTerm:
    return _with(_both(term, segment.term), segment.conditions)


def _with(term: SelectorTerm, expressions: Iterable[Expression]) -> SelectorTerm:
    missing = [each for each in expressions if each not in term.match_expressions]
    return SelectorTerm((*term.match_expressions, *missing), term.match_fields)


def _contradiction(place: Place) -> Refusal:
    return Refusal(
        f"Its node affinity contradicts the place of its disk, which is in {describe_affinity(place.affinity)}.",
        "Correct the affinity, or leave it out.",
    )


def _selects_any(term: SelectorTerm) -> bool:
    """An empty term selects no node, and would select some once we had added to it."""
    return bool(term.match_expressions or term.match_fields)


def _compatible(term: SelectorTerm, segment: DiskSegment) -> bool:
    return _selects_any(term) and all(
        any(all_hold(_on(term, key), {key: value}) for value in values) for key, values in segment.facts.items()
    )


def _on(term: SelectorTerm, key: str) -> Iterable[Expression]:
    return (each for each in term.match_expressions if each.key == key)


def _implies(term: SelectorTerm, own: Term) -> bool:
    return all(
        any(each.operator == "In" and set(each.values) <= set(values) for each in _on(term, key)) for key, values in own
    )


def _both(term: SelectorTerm, own: Term) -> SelectorTerm:
    allowed = dict(own)
    kept = [
        Expression(each.key, tuple(value for value in each.values if value in allowed[each.key]))
        if each.operator == "In" and each.key in allowed
        else each
        for each in term.match_expressions
    ]
    listed = {each.key for each in kept if each.operator == "In"}
    added = [Expression(key, values) for key, values in own if key not in listed]
    return SelectorTerm((*kept, *added), term.match_fields)


def _check_zones(selector: NodeSelector, place: Place, nodes: list[dict[str, str]]) -> None:
    """As with labels: where no map gives the disk's zone or region, its nodes do."""
    unknown = [key for key in PLACE_LABELS if not place.values(key)]
    if nodes and not any(
        all(expression_holds(each, node) for key in unknown if key in node for each in _on(term, key))
        for term in selector.node_selector_terms
        for node in nodes
    ):
        raise _contradiction(place)


def _check_pinned(existing: NodeSelector, place: Place, index: NodeIndex) -> None:
    """Other labels may yet appear on a node near the disk, but a node that is named will not move there."""
    pinned = all(any(each.operator == "In" for each in _on(term, HOSTNAME)) for term in existing.node_selector_terms)
    named = [facts.labels for facts in index.nodes.values() if pinned and volume_admits(existing, facts.labels)]
    if named and not any(admits(place.affinity, labels) for labels in named):
        raise _contradiction(place)


def _new_labels(
    own: Mapping[str, str], place: Place, nodes: list[tuple[dict[str, str], set[str]]]
) -> tuple[dict[str, str], list[str]]:
    """The scheduler enforces these labels too, so one that would shut out a node of the disk is left off."""
    labels = {}
    warnings = []
    nodes = [(node, names) for node, names in nodes if labels_admit(own, node)]
    for key in (ZONE, REGION):
        values = place.values(key)
        label = ZONE_JOINT.join(sorted(values_of(own.get(BETA[key])) or values))
        if values_of(own.get(key)) or not values or not all(values) or not is_label_value(label):
            continue
        if shut_out := [min(names) for node, names in nodes if not labels_admit({key: label}, node)]:
            warnings.append(f"The label {key}={label} is left off: node {min(shut_out)} reaches the disk but lacks it.")
        else:
            labels[key] = label
    return labels, warnings
