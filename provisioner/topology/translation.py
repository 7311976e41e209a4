"""From the driver's keys to Kubernetes' labels. Node affinity is immutable, so this happens on proof only."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from provisioner.topology.affinity import Affinity, Term, from_segments
from provisioner.topology.index import Group, NodeIndex
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.segments import Segment

ORIGINAL_TOPOLOGY = "csi-provisioner/accessible-topology"


class Translation(NamedTuple):
    affinity: Affinity
    changed: bool = False
    objections: tuple[str, ...] = ()  # One sentence for each key and value that had to stay.


class Objection(NamedTuple):
    reason: str
    nodes: Iterable[str] = ()  # Those that stand in the way, for the same reason.


def translate(index: NodeIndex, policy: Policy, segments: Iterable[Segment], now: float) -> Translation:
    """`now` is the wall clock, against which the age of nodes is judged."""
    original = from_segments(segments)
    rules = policy.rules(index.driver)
    proved: dict[tuple[str, str], KeyRule] = {}
    objections = []
    for key, value in sorted({(key, values[0]) for term in original for key, values in term if key in rules}):
        if not value:  # Drivers use the empty value for "no zone".
            continue
        if objection := object_to(index, rules[key], value, now - policy.node_grace):
            objections.append(f"{key}={value} is not written as {rules[key].label}: {objection.reason}.")
        else:
            proved[key, value] = rules[key]
    if not proved:
        return Translation(original, False, tuple(objections))
    affinity = tuple(dict.fromkeys(_rewritten(term, proved) for term in original))
    return Translation(affinity, affinity != original, tuple(objections))


def _rewritten(term: Term, proved: dict[tuple[str, str], KeyRule]) -> Term:
    result = {key: set(values) for key, values in term if (key, values[0]) not in proved}
    for key, (value,) in term:
        if rule := proved.get((key, value)):
            mapped = set(rule.label_values(value))
            if merged := mapped & result.get(rule.label, mapped):
                result[rule.label] = merged
            elif value in result.get(key, {value}):
                result[key] = {value}
            else:  # Maps that chain onto each other contradict this segment: it stays as it is.
                return term
    return tuple((key, tuple(sorted(values))) for key, values in sorted(result.items()))


class _Census(NamedTuple):
    """The groups of nodes for one rule, by their value for the key and by their value for the label."""

    by_key: dict[str | None, list[Group]]
    by_label: dict[str | None, list[Group]]


def _census(index: NodeIndex, rule: KeyRule) -> _Census:
    def count() -> _Census:
        census = _Census(defaultdict(list), defaultdict(list))
        for group in sorted(index.groups((rule.key, rule.label)), key=repr):
            if group.registered is not None:
                census.by_key[group.values[0]].append(group)
            census.by_label[group.values[1]].append(group)
        return census

    return index.remember(("census", rule.key, rule.label), count)


def object_to(index: NodeIndex, rule: KeyRule, value: str, settled_before: float) -> Objection | None:
    """None if the label may stand for this value. Nodes created after `settled_before` may still get the driver."""
    census = _census(index, rule)
    if objection := _disagreement(index, rule, census, value, settled_before):
        return objection
    if value in census.by_key or value in rule.values:
        return None
    if rule.values:
        return Objection("no node has that value, and --topology-value-map does not list it")
    if rule.explicit:
        return None
    others = sorted(other for other in census.by_key if other)
    if not others:
        return Objection("no node of the driver has that key, so nothing shows that the two agree")
    for other in others:
        if objection := _disagreement(index, rule, census, other, settled_before):
            return Objection(f"no node has that value, and for the value {other}, {objection.reason}", objection.nodes)
    return None


def _disagreement(
    index: NodeIndex, rule: KeyRule, census: _Census, value: str, settled_before: float
) -> Objection | None:
    wanted = rule.label_values(value)
    touched = [*census.by_key.get(value, ()), *(group for one in wanted for group in census.by_label.get(one, ()))]
    for group in touched:
        own, labelled = group.values
        if group.registered is not None and (own == value) != (labelled in wanted):
            names = index.oldest_first((rule.key, rule.label), group)
            return Objection(f"node {names[0]} has {_has(rule.key, own)} but {_has(rule.label, labelled)}", names)
    if rule.explicit or value in rule.values:
        return None
    for group in touched:
        if group.registered is None:
            names = index.oldest_first((rule.key, rule.label), group)
            if settled := names[: bisect_right(names, settled_before, key=lambda name: index.nodes[name].created)]:
                has = _has(rule.label, group.values[1])
                return Objection(f"node {settled[0]} has {has} but not the driver {index.driver}", settled)
    return None


def _has(label: str, value: str | None) -> str:
    return f"no label {label}" if value is None else f"{label}={value}"
