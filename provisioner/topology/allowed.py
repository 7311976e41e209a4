"""A class's allowedTopologies, as segments in the driver's own keys."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import all_hold
from provisioner.kube.api.types import TopologyTerm
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.segments import STANDARD, Keys, Segment, in_order, segment, short_list
from provisioner.topology.zone_labels import BETA

# Twice this many short segments still fit the 4 MiB that a gRPC server accepts by default.
MAX_SEGMENTS = 20_000
Allowed = tuple[TopologyTerm, ...]
Choices = dict[str, frozenset[str]]  # One term: the values that each label may have.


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
    return short_list(
        (
            " and ".join(f"{key} in ({short_list(sorted(values))})" for key, values in t.items())
            for t in choices_of(allowed)
        ),
        most=4,
        joint=", or ",
    )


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


def passed_as_written(choices: Choices, keys: Keys, policy: Policy) -> bool:
    """Whether a term goes to the driver as it stands. Otherwise it stands for the segments of the nodes it matches."""
    if not policy.translate:
        return True
    return choices.keys() <= set(keys) if policy.per_node else choices.keys() == set(keys)


def allowed_segments(index: NodeIndex, policy: Policy, allowed: Allowed, keys: Keys) -> tuple[Segment, ...]:
    """`keys` are the driver's. Without any, no node has registered yet, and only the rules tell us its keys."""
    rules = policy.rules(index.driver)
    found: list[Segment] = []
    for choices in choices_of(allowed):
        if passed_as_written(choices, keys, policy) or not (keys or rules):
            found += _combinations(choices)
        else:
            found += _through_nodes(index, policy, choices, keys)
    return in_order(found)


def _through_nodes(index: NodeIndex, policy: Policy, choices: Choices, keys: Keys) -> Iterator[Segment]:
    """The segments for a term that names other labels than exactly the driver's keys."""
    rules = policy.rules(index.driver)
    labels = {*keys, *choices, *(STANDARD.get(key, key) for key in choices), *(e.key for e in policy.node_selector)}
    inhabited = set()
    for group in index.label_groups(labels):
        node = group.labels
        if group.has_driver and keys and node.keys() >= set(keys) and matches(choices, node):
            inhabited.add(tuple((key, _value(node, key, wanted)) for key, wanted in sorted(choices.items())))
            if all_hold(policy.node_selector, node):
                yield tuple((key, node[key]) for key in keys)
    # A combination without nodes may be a zone that is scaled to zero.
    meanings = {label: rule for label in choices if (rule := _meaning(label, rules, keys or tuple(rules)))}
    if len(meanings) == len(choices):
        for combination in _combinations(choices):
            if combination not in inhabited:
                yield from _in_driver_keys(combination, meanings)


def _meaning(label: str, rules: Mapping[str, KeyRule], keys: Keys) -> KeyRule | None:
    """The driver's key that a class's label is, or maps to."""
    spellings = (label, STANDARD.get(label) or BETA.get(label, label))
    own = (KeyRule(spelling, label) for spelling in spellings if spelling in keys)
    mapped = (rule for rule in rules.values() if rule.label in spellings and rule.key in keys)
    return next(own, None) or next(mapped, None)


def _in_driver_keys(combination: Segment, meanings: Mapping[str, KeyRule]) -> Iterator[Segment]:
    options = ([(meanings[key].key, v) for v in meanings[key].driver_values(value)] for key, value in combination)
    for pairs in product(*options):
        place = dict(pairs)
        if len(place) == len(set(pairs)):  # Two labels for one key must agree.
            yield segment(place)
