"""The guard on PVs that exist: whether a translated PV lacks it, and what its affinity would be with it."""

from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, Volume
from provisioner.topology.affinity import nodes_only_in
from provisioner.topology.index import NodeIndex
from provisioner.topology.original import original_segments
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.segments import Segment
from provisioner.topology.translation import as_reported


def place_keys(required: NodeSelector | None) -> set[str]:
    """The labels whose values say where a volume is. A guard names the driver's key too, but gives it no value."""
    terms = required.node_selector_terms if required else ()
    return {each.key for term in terms for each in term.match_expressions if each.operator == "In"}


def guarded_affinity(volume: Volume, index: NodeIndex, policy: Policy) -> NodeSelector | None:
    """The affinity to give a PV that a preset translated without the guard.

    None if the PV lacks no guard, and also if the guard would cut it off from a node that runs the driver.
    """
    required = _required_of(volume)
    originals = original_segments(volume.metadata.annotations)
    if required is None or not originals or not volume.spec.csi:
        return None
    rules = list(policy.rules(index.driver).values())
    guarded = NodeSelector(tuple(_guarded(term, originals, rules) for term in required.node_selector_terms))
    if guarded == required or any(group.has_driver for group in nodes_only_in(required, guarded, index)):
        return None
    return guarded


def nodes_let_in(volume: Volume, index: NodeIndex) -> list[str]:
    """The nodes without the driver that a translated PV admits, and that the driver's own keys would have kept out."""
    originals = original_segments(volume.metadata.annotations)
    if not originals:
        return []
    gained = nodes_only_in(_required_of(volume), as_reported(originals).required, index)
    return sorted(name for group in gained if not group.has_driver for name in group.names)


def _required_of(volume: Volume) -> NodeSelector | None:
    return volume.spec.node_affinity.required if volume.spec.node_affinity else None


def _guarded(term: SelectorTerm, originals: list[Segment], rules: list[KeyRule]) -> SelectorTerm:
    missing: list[Expression] = []
    for rule in rules:
        if _was_translated(term, originals, rule):
            missing += (each for each in rule.guard if each not in term.match_expressions)
    return SelectorTerm((*term.match_expressions, *missing), term.match_fields)


def _was_translated(term: SelectorTerm, originals: list[Segment], rule: KeyRule) -> bool:
    """Whether the term has the rule's label in the place of a value that the driver reported under its key."""
    listed = {each.key: each.values for each in term.match_expressions if each.operator == "In"}
    reported = {value for place in originals for key, value in place if key == rule.key}
    stands_for = {one for value in reported for one in rule.label_values(value)}
    return rule.key not in listed and not stands_for.isdisjoint(listed.get(rule.label, ()))
