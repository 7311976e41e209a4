"""Which of a driver's segments lie where a clone's source volume, or a snapshot, is."""

from collections.abc import Iterable, Mapping

from provisioner.kube.api.selectors import all_hold, keys_of, volume_admits
from provisioner.kube.api.types import NodeSelector
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.segments import Segment


def segments_near(
    index: NodeIndex, policy: Policy, segments: tuple[Segment, ...], source: NodeSelector
) -> tuple[Segment, ...]:
    """The source's affinity may be written in any labels, so a segment is judged by its nodes where it has some."""
    near: set[Segment] = set()
    inhabited: set[Segment] = set()
    for keys in {tuple(key for key, _ in place) for place in segments}:
        for group in index.label_groups([*keys, *keys_of(source)]):
            place = tuple((key, group.labels[key]) for key in keys if key in group.labels)
            if len(place) == len(keys):
                inhabited.add(place)
                if volume_admits(source, group.labels):
                    near.add(place)
    rules = policy.rules(index.driver)
    near.update(place for place in segments if place not in inhabited and _would_reach(place, rules, source))
    return tuple(place for place in segments if place in near)


def _would_reach(place: Segment, rules: Mapping[str, KeyRule], source: NodeSelector) -> bool:
    """For a segment without nodes, such as a zone that is scaled to zero: judges by the labels that it implies."""
    for labels in _spellings(place, rules):
        for term in source.node_selector_terms:
            known = [each for each in term.match_expressions if each.key in labels]
            if any(each.operator == "In" for each in known) and all_hold(known, labels):
                return True
    return False


def _spellings(place: Segment, rules: Mapping[str, KeyRule]) -> Iterable[dict[str, str]]:
    spellings = [dict(place)]
    for key, value in place:
        if rule := rules.get(key):
            spellings = [{rule.label: one} | labels for labels in spellings for one in rule.label_values(value)]
    return spellings
