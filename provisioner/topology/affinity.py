"""A volume's node affinity: alternatives, each of which gives some labels the values that they may have."""

from collections.abc import Iterable, Mapping
from typing import Any

from provisioner.kube.api.names import is_label_key, is_label_value
from provisioner.kube.api.selectors import keys_of, node_selector_json, volume_admits
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm
from provisioner.topology.index import LabelGroup, NodeIndex
from provisioner.topology.segments import REGION, ZONE, Segment, short_list
from provisioner.topology.zone_labels import ZONE_JOINT

Term = tuple[tuple[str, tuple[str, ...]], ...]  # Sorted by key; the values are sorted too.
Affinity = tuple[Term, ...]  # Empty for a volume that every node can reach.


def from_segments(segments: Iterable[Segment]) -> Affinity:
    return tuple(dict.fromkeys(tuple((key, (value,)) for key, value in place) for place in segments if place))


def flaw(segments: Iterable[Segment]) -> str | None:
    """Why these segments cannot be a node affinity."""
    for place in segments:
        for key, value in place:
            if not is_label_key(key):
                return f"the topology key {key[:100]!r} is not a valid label key"
            if not is_label_value(value):
                return f"the value {value[:100]!r} of topology key {key} is not a valid label value"
    return None


def expressions_of_term(term: Term) -> tuple[Expression, ...]:
    return tuple(Expression(key, values) for key, values in term)


def to_json(affinity: Affinity) -> dict[str, Any]:
    """The value of a PV's spec.nodeAffinity."""
    terms = tuple(SelectorTerm(expressions_of_term(term)) for term in affinity)
    return {"required": node_selector_json(NodeSelector(terms))}


def describe_affinity(affinity: Affinity) -> str:
    return short_list(
        (",".join(f"{key}={'|'.join(values)}" for key, values in term) for term in affinity), joint=" or "
    )


def place_labels(affinity: Affinity) -> dict[str, str]:
    """The zone and region labels of a PV: each only if every term names it, and if it fits."""
    labels = {}
    for label in (ZONE, REGION):
        named = [dict(term).get(label, ()) for term in affinity]
        values = sorted({value for values in named for value in values})
        joined = ZONE_JOINT.join(values)
        if values and all(named) and all(values) and is_label_value(joined):
            labels[label] = joined
    return labels


def admits(affinity: Affinity, labels: Mapping[str, str | None]) -> bool:
    return not affinity or any(all(labels.get(key) in values for key, values in term) for term in affinity)


def admits_any_node(affinity: Affinity, index: NodeIndex, selector: tuple[Expression, ...] = ()) -> bool:
    keys = {key for term in affinity for key, _ in term}
    return any(admits(affinity, group.labels) for group in index.label_groups(keys, selector))


def nodes_only_in(one: NodeSelector | None, other: NodeSelector | None, index: NodeIndex) -> list[LabelGroup]:
    """The nodes that the first affinity admits and the second does not."""
    groups = index.label_groups(keys_of(one) | keys_of(other))
    return [group for group in groups if volume_admits(one, group.labels) and not volume_admits(other, group.labels)]
