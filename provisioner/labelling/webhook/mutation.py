"""What to change in a hand-made PV, given the place of its disk, or why to refuse it. No I/O."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.names import is_label_value
from provisioner.kube.api.selectors import expression_holds, selects
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, Volume
from provisioner.labelling.place import Place, Spot
from provisioner.labelling.zone_labels import BETA, PLACE_LABELS, kinds_of_node, labels_admit, values_of
from provisioner.topology.affinity import ZONE_JOINT, Term, admits, describe_affinity, from_segments
from provisioner.topology.index import NodeIndex
from provisioner.topology.segments import BETA_ZONE, REGION, ZONE, some
from provisioner.topology.translation import ORIGINAL_TOPOLOGY

_HOSTNAME = "kubernetes.io/hostname"
_NO_PLACE = (
    "The driver does not say where this disk is, so the PV gets no node affinity. "
    "Unless every node reaches the disk, write the affinity yourself."
)


class Mutation(NamedTuple):
    patch: Sequence[dict[str, Any]] = ()  # A JSON patch.
    warnings: Sequence[str] = ()


def choose(volume: Volume, handle: str, places: Sequence[Place]) -> Place:
    """Among disks of one name, the PV's own zone label decides."""
    if len(places) == 1:
        return places[0]
    labels = volume.metadata.labels
    wanted = values_of(labels.get(BETA_ZONE)) or values_of(labels.get(ZONE))
    zones = [place.values(ZONE) or {value for spot in place.spots for _, value in spot.original} for place in places]
    fitting = [place for place, own in zip(places, zones, strict=True) if wanted and wanted == own]
    if len(fitting) == 1:
        return fitting[0]
    raise Refusal(
        f"The name of disk {handle} is ambiguous: it is found in several zones "
        f"({some(sorted(ZONE_JOINT.join(sorted(own)) for own in zones))}). Set the PV's label {ZONE} to one of them."
    )


def mutate(volume: Volume, place: Place, index: NodeIndex) -> Mutation:
    existing = volume.spec.node_affinity.required if volume.spec.node_affinity else None
    if not place.spots:
        # Topology is optional in a driver's answer, even if its disks have one.
        unsaid = not existing and any(index.key_sets())
        return Mutation(warnings=[_NO_PLACE] if unsaid else ())
    near = _nodes_near(place, index)
    _check_labels(volume.metadata.labels, place, near)
    narrowed = _narrowed(existing, place)
    keys = {expression.key for term in narrowed.node_selector_terms for expression in term.match_expressions}
    nodes = [
        (labels, names)
        for labels, names in kinds_of_node(index, keys)
        if any(selects(narrowed, labels, name) for name in names)
    ]
    if existing and not nodes:
        _check_zones(narrowed, place, near)
        _check_pinned(existing, place, index)
    labels, warnings = _new_labels(volume.metadata.labels, place, nodes)
    if not nodes:
        warnings.append(f"No node can use this PV now: its disk is in {describe_affinity(place.affinity)}.")
    elif not any(labels_admit(volume.metadata.labels, node) for node, _ in nodes):
        warnings.append(
            "No node can use this PV now: its zone and region labels shut out all that its affinity admits."
        )
    patch = [_add("/metadata/labels", volume.metadata.labels | labels)] if labels else []
    if narrowed != existing:
        patch.append(_add("/spec/nodeAffinity", {"required": _selector_json(narrowed)}))
        warnings += place.objections
        if place.affinity != from_segments(spot.original for spot in place.spots):
            note = json.dumps([dict(spot.original) for spot in place.spots], separators=(",", ":"))
            patch.append(_add("/metadata/annotations", volume.metadata.annotations | {ORIGINAL_TOPOLOGY: note}))
    return Mutation(patch, warnings)


def _add(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}


def _nodes_near(place: Place, index: NodeIndex) -> list[dict[str, str]]:
    """The kinds of node that reach the disk. None while a part of its place has no node: the rest proves nothing."""
    kinds = [node for node, _ in kinds_of_node(index, {key for term in place.affinity for key, _ in term})]
    by_term = [[node for node in kinds if admits((term,), node)] for term in place.affinity]
    return [node for nodes in by_term for node in nodes] if all(by_term) else []


def _check_labels(labels: Mapping[str, str], place: Place, nodes: list[dict[str, str]]) -> None:
    for key, label in sorted(labels.items()):
        claimed, true = values_of(label), place.values(key)
        if true:
            wrong = not claimed <= true
        else:  # The disk's nodes are the only evidence, and they show only some of the values that are right.
            true = frozenset(node[key] for node in nodes if key in PLACE_LABELS and key in node)
            wrong = bool(claimed and true) and claimed.isdisjoint(true)
        if wrong:
            raise Refusal(
                f"Its label {key}={label} contradicts the place of its disk, which is in {some(sorted(true))}. "
                "Correct the label, or leave it out."
            )


def _narrowed(existing: NodeSelector | None, place: Place) -> NodeSelector:
    """Admits the nodes that both admit. A term that already keeps to the disk stays as it is."""
    if existing is None:
        return NodeSelector(tuple(_both(SelectorTerm(), term) for term in place.affinity))
    terms: list[SelectorTerm] = []
    for term in existing.node_selector_terms:
        spots = [spot for spot in place.spots if _compatible(term, spot)]
        if any(_implies(term, own) for spot in spots for own in (spot.term, *from_segments([spot.original]))):
            terms.append(term)
        else:
            terms += [_both(term, spot.term) for spot in spots]
    if not terms:
        raise _contradiction(place)
    return NodeSelector(tuple(dict.fromkeys(terms)))


def _contradiction(place: Place) -> Refusal:
    return Refusal(
        f"Its node affinity contradicts the place of its disk, which is in {describe_affinity(place.affinity)}. "
        "Correct the affinity, or leave it out."
    )


def _compatible(term: SelectorTerm, spot: Spot) -> bool:
    """An empty term selects no node, and would select some once we had added to it."""
    return bool(term.match_expressions or term.match_fields) and all(
        any(all(expression_holds(each, {key: value}) for each in _on(term, key)) for value in values)
        for key, values in spot.facts.items()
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
    pinned = all(
        any(each.operator == "In" for each in (*_on(term, _HOSTNAME), *term.match_fields))
        for term in existing.node_selector_terms
    )
    named = [facts.labels for name, facts in index.nodes.items() if pinned and selects(existing, facts.labels, name)]
    if named and not any(admits(place.affinity, labels) for labels in named):
        raise _contradiction(place)


def _new_labels(
    own: Mapping[str, str], place: Place, nodes: list[tuple[dict[str, str], set[str]]]
) -> tuple[dict[str, str], list[str]]:
    """The scheduler enforces these labels too, so one that would shut out a node of the disk is left off."""
    labels, warnings = {}, []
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


def _selector_json(selector: NodeSelector) -> dict[str, Any]:
    def listed(expressions: Iterable[Expression]) -> list[dict[str, Any]]:
        return [{"key": each.key, "operator": each.operator, "values": list(each.values)} for each in expressions]

    terms = [
        {"matchExpressions": listed(term.match_expressions)}
        | ({"matchFields": listed(term.match_fields)} if term.match_fields else {})
        for term in selector.node_selector_terms
    ]
    return {"nodeSelectorTerms": terms}
