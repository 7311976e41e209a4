"""From the segments that a driver reports to the node affinity of a PV.

Each segment becomes one term. In it, a key of the driver gives way to a Kubernetes label wherever proof.py allows
that. The term then gets the guard of each preset that was used, and the operator's node selector.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm
from provisioner.topology.affinity import Affinity, Term, expressions_of_term, from_segments
from provisioner.topology.index import NodeIndex
from provisioner.topology.original import original_annotation
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.proof import key_map_flag, objection_to
from provisioner.topology.segments import Segment

_Pair = tuple[str, str]  # A key of the driver, and one of its values.


class Translation(NamedTuple):
    affinity: Affinity  # Where the volume is. It lacks the node selector and the guards.
    required: NodeSelector | None  # What to write as spec.nodeAffinity.required. None admits every node.
    changed: bool = False  # Whether `required` says anything other than the driver's segments.
    objections: tuple[str, ...] = ()  # For each key and value that had to stay: why, and the flag that settles it.


def as_reported(segments: Iterable[Segment]) -> Translation:
    """The driver's segments as they are, which is what the Go sidecar writes."""
    affinity = from_segments(segments)
    return Translation(affinity, _required(map(expressions_of_term, affinity)))


def translate(index: NodeIndex, policy: Policy, segments: Iterable[Segment], now: float) -> Translation:
    """The affinity of a new PV in these segments. `now` is the wall clock, against which nodes' ages are judged."""
    segments = list(segments)
    reported = as_reported(segments)
    rules = policy.rules(index.driver)
    proved: dict[_Pair, KeyRule] = {}
    objections = []
    # Drivers use the empty value for "no zone".
    for key, value in sorted({(key, value) for place in segments for key, value in place if key in rules and value}):
        rule = rules[key]
        if objection := objection_to(index, policy, rule, value, now):
            objections.append(f"{key}={value} is not written as {rule.label}: {objection.reason}. {objection.remedy}")
        else:
            proved[key, value] = rule
    if proved and not original_annotation(segments):
        flags = " ".join(sorted({key_map_flag(key, key) for key, _ in proved}))
        objections = [f"The volume has too many segments to keep a record of them. To keep its keys, give {flags}."]
        proved = {}
    if not proved and not policy.node_selector:
        return Translation(reported.affinity, reported.required, objections=tuple(objections))

    places, terms = [], []
    for term in reported.affinity:
        place = _rewritten(term, proved)
        places.append(place)
        terms.append((*expressions_of_term(place), *guards_for(term, place, rules), *policy.node_selector))
    if policy.node_selector and not terms:
        terms.append(policy.node_selector)
    required = _required(terms)
    return Translation(tuple(dict.fromkeys(places)), required, required != reported.required, tuple(objections))


def guards_for(reported: Term, written: Term, rules: Mapping[str, KeyRule]) -> tuple[Expression, ...]:
    """The guards of the keys that a term has lost in translation."""
    lost = dict(reported).keys() - dict(written).keys()
    return tuple(each for key, rule in rules.items() if key in lost for each in rule.guard)


def _required(terms: Iterable[tuple[Expression, ...]]) -> NodeSelector | None:
    distinct = tuple(dict.fromkeys(SelectorTerm(tuple(dict.fromkeys(term))) for term in terms))
    return NodeSelector(distinct) if distinct else None


def _rewritten(term: Term, proved: Mapping[_Pair, KeyRule]) -> Term:
    result = {key: set(values) for key, values in term if (key, values[0]) not in proved}
    for key, (value,) in term:
        rule = proved.get((key, value))
        if rule is None:
            continue
        mapped = set(rule.label_values(value))
        merged = mapped & result.get(rule.label, mapped)
        if merged:
            result[rule.label] = merged
        elif value in result.get(key, {value}):  # The segment has the label too, with another value.
            result[key] = {value}
        else:  # Maps that chain onto each other contradict this segment, so it stays as it is.
            return term
    return tuple((key, tuple(sorted(values))) for key, values in sorted(result.items()))
