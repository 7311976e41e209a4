"""From what a provider says of a disk to the affinity and labels that it calls for. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.kube.api.types import Expression
from provisioner.labelling.providers import Disk
from provisioner.topology.affinity import Affinity, Term, admits, flaw, from_segments
from provisioner.topology.index import NodeIndex
from provisioner.topology.intree import plugin_for
from provisioner.topology.policy import Policy
from provisioner.topology.segments import REGION, ZONE, Segment, segment
from provisioner.topology.translation import guards_for, translate
from provisioner.topology.zone_labels import BETA, PLACE_LABELS

Facts = dict[str, frozenset[str]]


class DiskSegment(NamedTuple):
    """One of the segments that reach a disk. `facts` has what its nodes are labelled, under every known spelling."""

    original: Segment
    term: Term
    facts: Facts
    conditions: tuple[Expression, ...]  # The guard, without which `term` admits too much, and the node selector.


class Place(NamedTuple):
    segments: tuple[DiskSegment, ...]
    objections: tuple[str, ...] = ()
    node_selector: tuple[Expression, ...] = ()

    @property
    def affinity(self) -> Affinity:
        return tuple(dict.fromkeys(each.term for each in self.segments))

    def values(self, key: str) -> frozenset[str]:
        """Empty unless it is known for every segment."""
        known = [each.facts.get(key, frozenset()) for each in self.segments]
        return frozenset().union(*known) if all(known) else frozenset()


def with_in_tree_keys(policy: Policy, driver: str) -> Policy:
    """For an in-tree PV, Kubernetes itself takes the standard labels for the driver's keys."""
    plugin = plugin_for(driver)
    key_map = {}
    if plugin and plugin.zone_key:
        key_map[plugin.zone_key] = ZONE
    if plugin and plugin.zoning and plugin.zoning.region_key:
        key_map[plugin.zoning.region_key] = REGION
    return replace(policy, key_map={**key_map, **policy.key_map})


def place_of(disk: Disk, index: NodeIndex, policy: Policy, now: float) -> Place:
    segments = list(dict.fromkeys(segment(each) for each in disk.segments if each))
    if wrong := flaw([*segments, ((REGION, disk.region),)]):
        raise Refusal(f"The place of its disk cannot be written down: {wrong}.", "Report this to the driver's makers.")
    rules = policy.rules(index.driver)
    trusting = _before_the_driver_runs(policy, index)
    disk_segments = []
    objections: dict[str, None] = {}
    for original in segments:
        translation = translate(index, trusting, [original], now)
        objections |= dict.fromkeys(translation.objections)
        [term] = translation.affinity
        conditions = (*guards_for(from_segments([original])[0], term, rules), *policy.node_selector)
        facts = _facts(original, term, conditions, disk.region, index, policy)
        disk_segments.append(DiskSegment(original, term, facts, conditions))
    return Place(tuple(disk_segments), tuple(objections), policy.node_selector)


def _before_the_driver_runs(policy: Policy, index: NodeIndex) -> Policy:
    """PVs are often restored before the driver is installed. While no node has a preset's key, none can disagree."""
    if index.key_sets():
        return policy
    unopposed = {}
    for key, rule in policy.rules(index.driver).items():
        nodes = [group.labels for group in index.label_groups([key, rule.label])]
        if not any(node.get(key) for node in nodes) and any(node.get(rule.label) for node in nodes):
            unopposed[key] = rule.label
    return replace(policy, key_map={**policy.key_map, **unopposed})


def _facts(
    original: Segment, term: Term, conditions: tuple[Expression, ...], region: str, index: NodeIndex, policy: Policy
) -> Facts:
    facts = {key: frozenset(values) for key, values in (*from_segments([original])[0], *term)}
    groups = index.label_groups([*dict(term), *PLACE_LABELS], conditions)
    nodes = [group.labels for group in groups if admits((term,), group.labels)]
    rules = policy.rules(index.driver)
    # Even where it is not proved for all nodes, a mapped label is true of the disk if its own nodes do not deny it.
    for key, value in original:
        if value and (rule := rules.get(key)):
            _suppose(facts, rule.label, frozenset(rule.label_values(value)), nodes)
    if policy.translate and (zone := _shared(nodes, ZONE)) and zone in dict(original).values():
        facts.setdefault(ZONE, frozenset({zone}))
    region = region or _region_of_zones(index.driver, facts) or (_shared(nodes, REGION) if ZONE in facts else "")
    if region and policy.translate:
        _suppose(facts, REGION, frozenset({region}), nodes)
    return {BETA[key]: values for key, values in facts.items() if key in BETA} | facts


def _suppose(facts: Facts, key: str, values: frozenset[str], nodes: list[dict[str, str]]) -> None:
    if all(labels[key] in values for labels in nodes if key in labels):
        facts.setdefault(key, values)


def _shared(nodes: list[dict[str, str]], key: str) -> str:
    values = {labels.get(key, "") for labels in nodes}
    return values.pop() if len(values) == 1 else ""


def _region_of_zones(driver: str, facts: Mapping[str, frozenset[str]]) -> str:
    plugin = plugin_for(driver)
    if plugin and plugin.zoning and plugin.zoning.names:
        return plugin.zoning.names.region_if_known(facts.get(plugin.zone_key) or facts.get(ZONE, ()))
    return ""
