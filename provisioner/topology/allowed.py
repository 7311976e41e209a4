"""The segments, in the driver's own keys, that a class and the cluster's nodes allow for a new volume.

A term of allowedTopologies stands for the segments of the nodes that match it. If the driver can read the term, it
also stands for itself: the place may have no node today, and some drivers report all that was allowed as the volume's
place, which must then outlive today's nodes.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.types import TopologyTerm
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.presets import EBS, EBS_OUTPOST_KEYS, EBS_ZONE_ID, PRESETS
from provisioner.topology.segments import STANDARD, Keys, Segment, in_order, segment, short_list
from provisioner.topology.zone_labels import BETA

# Twice this many short segments still fit the 4 MiB that a gRPC server accepts by default.
MAX_SEGMENTS = 20_000
Allowed = tuple[TopologyTerm, ...]
Choices = dict[str, frozenset[str]]  # One term: the values that each label may have.


class AllowedSegments(NamedTuple):
    requisite: tuple[Segment, ...]
    starts: tuple[Segment, ...]  # Those with which `preferred` may start if no node is selected.


def choices_of(allowed: Allowed) -> list[Choices]:
    """A term without expressions admits nothing, and is left out."""
    terms: list[Choices] = []
    for term in allowed:
        choices: Choices = {}
        for expression in term.match_label_expressions:
            values = frozenset(expression.values)
            choices[expression.key] = choices.get(expression.key, values) & values
        if choices:
            terms.append(choices)
    return terms


def _value(labels: Mapping[str, str | None], key: str, wanted: frozenset[str]) -> str | None:
    """The node's value for the key, if it is wanted. A beta label counts as the standard one."""
    return next((value for value in (labels.get(key), labels.get(STANDARD.get(key, key))) if value in wanted), None)


def matches(choices: Choices, labels: Mapping[str, str | None]) -> bool:
    return all(_value(labels, key, wanted) is not None for key, wanted in choices.items())


def describe_allowed(allowed: Allowed) -> str:
    return short_list(map(_describe_term, choices_of(allowed)), most=4, joint=", or ")


def _describe_term(choices: Choices) -> str:
    return " and ".join(f"{key} in ({short_list(sorted(values))})" for key, values in choices.items())


def check_size(class_name: str, allowed: Allowed) -> None:
    count = sum(prod(map(len, choices.values())) for choices in choices_of(allowed))
    if count > MAX_SEGMENTS:
        raise Refusal(
            f"The allowedTopologies of class {class_name} multiply out to {count:,} segments; the limit is "
            f"{MAX_SEGMENTS:,}.",
            "List fewer values, or split the class.",
        )


def _combinations(choices: Choices) -> Iterator[Segment]:
    return product(*([(key, value) for value in values] for key, values in sorted(choices.items())))


def allowed_segments(index: NodeIndex, policy: Policy, allowed: Allowed, selected: Keys) -> AllowedSegments:
    """`selected` are the keys that the selected node registered. They are empty for a claim without such a node."""
    requisite: list[Segment] = []
    starts: list[Segment] = []
    if not allowed:
        starts += _without_terms(index, policy, selected)
    for choices in choices_of(allowed):
        of_term = _of_term(index, policy, choices, selected)
        requisite += of_term.requisite
        starts += of_term.starts
    return AllowedSegments(in_order(requisite + starts), in_order(starts or requisite))


def _without_terms(index: NodeIndex, policy: Policy, selected: Keys) -> list[Segment]:
    segments = list(_of_nodes(index, policy, {}, selected))
    if index.driver == EBS and policy.translate:
        # One segment of an Outpost would send every volume there, so it is offered only if there is no other.
        return [place for place in segments if EBS_OUTPOST_KEYS.isdisjoint(dict(place))] or segments
    return segments


def _of_term(index: NodeIndex, policy: Policy, choices: Choices, selected: Keys) -> AllowedSegments:
    if not policy.translate or not (index.key_sets() or policy.rules(index.driver)):
        as_written = tuple(_combinations(choices))
        return AllowedSegments(as_written, as_written)
    of_nodes = tuple(_of_nodes(index, policy, choices, selected))
    meanings = _meanings(index, policy, choices, selected)
    if meanings.keys() != choices.keys():
        return AllowedSegments(of_nodes, of_nodes)
    own, without_nodes = _in_own_right(index, choices, meanings)
    if index.driver == EBS and not selected and EBS_ZONE_ID in choices:
        # The nodes' segments would add the zone's name, and EC2 refuses a request that has both the name and the id.
        return AllowedSegments(own, own)
    if index.driver == EBS and not selected and EBS_OUTPOST_KEYS.isdisjoint(choices):
        # One segment of an Outpost in the zone would send every volume of the class there.
        of_nodes = tuple(tuple(pair for pair in place if pair[0] not in EBS_OUTPOST_KEYS) for place in of_nodes)
    # A driver may need all its keys in the first segment. Those with a preset need only the zone or the region.
    keys = {rule.key for rule in meanings.values()}
    is_complete = index.driver in PRESETS or any(keys.issuperset(registered) for registered in index.key_sets())
    return AllowedSegments(own + of_nodes, of_nodes + without_nodes if is_complete else of_nodes)


def _of_nodes(index: NodeIndex, policy: Policy, choices: Choices, selected: Keys) -> Iterator[Segment]:
    """Each matching node gives the keys that it registered, or else those of the selected node and of the term."""
    for keys in [selected] if selected else index.key_sets():
        for group in index.label_groups([*keys, *_labels_read(choices)], policy.node_selector):
            node, registered = group.labels, group.signature.registered
            has_these_keys = registered is not None and (bool(selected) or registered == keys)
            counts = has_these_keys or (registered is None and not policy.translate)  # Go looks only at labels.
            if counts and node.keys() >= set(keys) and matches(choices, node):
                named = choices.keys() & node.keys() & set(registered or ())
                yield tuple((key, node[key]) for key in sorted({*keys, *named}))


def _labels_read(choices: Choices) -> list[str]:
    return [*choices, *(STANDARD[key] for key in choices if key in STANDARD)]


def _meanings(index: NodeIndex, policy: Policy, choices: Choices, selected: Keys) -> dict[str, KeyRule]:
    """For each label of the term, the driver's key that it is or maps to. Other labels are left out."""
    rules = policy.rules(index.driver)
    registered = {key for keys in index.key_sets() for key in keys}
    understood = registered | rules.keys()
    if index.driver == EBS:
        understood |= EBS_OUTPOST_KEYS if selected else {*EBS_OUTPOST_KEYS, EBS_ZONE_ID}
    meanings = {}
    for label in choices:
        spellings = (label, STANDARD.get(label) or BETA.get(label, label))
        own = [KeyRule(spelling, label) for spelling in spellings if spelling in understood]
        mapped = [
            rule for rule in rules.values() if rule.label in spellings and (rule.key in registered or not registered)
        ]
        if own or mapped:
            meanings[label] = (own or mapped)[0]
    return meanings


def _in_own_right(
    index: NodeIndex, choices: Choices, meanings: Mapping[str, KeyRule]
) -> tuple[tuple[Segment, ...], tuple[Segment, ...]]:
    """The term multiplied out in the driver's keys, and those of its segments in which there is no node at all."""
    keys = sorted({rule.key for rule in meanings.values()})
    occupied, matched = set(), set()
    for group in index.label_groups([*keys, *_labels_read(choices)]):
        occupied.add(tuple((key, group.labels.get(key)) for key in keys))
        if group.has_driver:
            matched.add(tuple((key, _value(group.labels, key, wanted)) for key, wanted in sorted(choices.items())))
    # Where the nodes that have the labels have other values under the driver's keys, the nodes are right.
    own = tuple(
        place
        for combination in _combinations(choices)
        for place in _in_driver_keys(combination, meanings)
        if place in occupied or place == combination or combination not in matched
    )
    return own, tuple(place for place in own if place not in occupied)


def _in_driver_keys(combination: Segment, meanings: Mapping[str, KeyRule]) -> Iterator[Segment]:
    options = ([(meanings[key].key, v) for v in meanings[key].driver_values(value)] for key, value in combination)
    for pairs in product(*options):
        place = dict(pairs)
        if len(place) == len(set(pairs)):  # Two labels for one key must agree.
            yield segment(place)
