"""Whether a node label may stand for one value of a driver's topology key.

A PV's node affinity cannot be corrected later, so the answer is yes only if the cluster's nodes show it, or if the
operator has vouched for what they cannot show. Only nodes that the node selector admits count, since the PV will
admit no others. Three things must hold:

1. Among the driver's nodes, the label admits exactly the nodes that the key admits. The one exception is a value that
   no node has and that a value map lists, such as a storage zone that is no compute zone.
2. The label admits no node without the driver, except one so new that the driver may still start there. A preset may
   achieve that with an exclusion from the driver's DaemonSet. A key map or a value map waives this rule.
3. A value that no node has needs a map, or other values of the key that all pass the first two rules.

Every objection carries a flag that settles it.
"""

import shlex
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from provisioner.kube.api.selectors import all_hold, expression_holds, format_selector
from provisioner.kube.api.types import Expression
from provisioner.topology.index import LabelGroup, NodeIndex
from provisioner.topology.policy import KeyRule, Policy
from provisioner.topology.presets import EXCLUSIONS
from provisioner.topology.segments import HOSTNAME
from provisioner.topology.zone_labels import PLACE_LABELS

_MAX_SUGGESTED_VALUES = 3


class Proof(NamedTuple):
    """The label may stand for the value, in a term that also has these expressions."""

    exclusions: tuple[Expression, ...] = ()


class Objection(NamedTuple):
    reason: str  # A clause, such as "node a has ...".
    remedy: str  # A whole sentence that holds the flag.
    flag: str  # Quoted for a shell.
    nodes: Sequence[str] = ()  # All that stand in the way.


class _Census(NamedTuple):
    """The groups of nodes that the selector admits, as one rule sees them."""

    by_key: dict[str | None, list[LabelGroup]]  # Only the driver's nodes.
    by_label: dict[str | None, list[LabelGroup]]
    exclusions: tuple[Expression, ...]


def key_map_flag(key: str, label: str) -> str:
    return f"--topology-key-map={key}={label}"


def value_map_flag(key: str, value: str, label_values: Iterable[str]) -> str:
    return "--topology-value-map=" + shlex.quote(f"{key}:{value}={'|'.join(sorted(label_values))}")


def usable_exclusions(index: NodeIndex) -> tuple[Expression, ...]:
    """The preset's exclusions, without any that this cluster belies by running the driver on such a node."""
    known = EXCLUSIONS.get(index.driver, ())
    if not known:
        return ()
    with_driver = [group for group in index.label_groups(each.key for each in known) if group.has_driver]
    return tuple(each for each in known if all(expression_holds(each, group.labels) for group in with_driver))


def prove(index: NodeIndex, policy: Policy, rule: KeyRule, value: str, now: float) -> Proof | Objection:
    """`now` is the wall clock, against which the age of nodes is judged."""
    return _Prover(index, policy, rule, now - policy.node_grace).prove(value)


class _Prover:
    def __init__(self, index: NodeIndex, policy: Policy, rule: KeyRule, settled_before: float) -> None:
        self._index = index
        self._selector = policy.node_selector
        self._rule = rule
        self._settled_before = settled_before
        self._census = index.remember(("census", rule.key, rule.label, self._selector), self._take_census)

    def prove(self, value: str) -> Proof | Objection:
        if value in self._census.by_key:
            return self._compare(value)
        if value in self._rule.values:
            return Proof()
        own = self._compare(value)
        evidence = self._evidence_without_nodes(value)
        # The flag for missing evidence is a map, which also settles all of `own` but a node that contradicts it.
        if isinstance(evidence, Objection) and not self._contradicting(value):
            return evidence
        if isinstance(own, Objection) or isinstance(evidence, Objection):
            return own
        return Proof(tuple(dict.fromkeys(own.exclusions + evidence.exclusions)))

    def _take_census(self) -> _Census:
        rule = self._rule
        census = _Census(defaultdict(list), defaultdict(list), usable_exclusions(self._index))
        labels = [rule.key, rule.label, *(each.key for each in census.exclusions)]
        for group in sorted(self._index.label_groups(labels, self._selector), key=lambda group: repr(group.signature)):
            if group.has_driver:
                census.by_key[group.labels.get(rule.key)].append(group)
            census.by_label[group.labels.get(rule.label)].append(group)
        return census

    def _labelled(self, label_values: Iterable[str]) -> list[LabelGroup]:
        return [group for one in label_values for group in self._census.by_label.get(one, ())]

    def _contradicting(self, value: str) -> list[LabelGroup]:
        """Rule 1: the driver's nodes that only one of the key and the label admits."""
        rule = self._rule
        wanted = rule.label_values(value)
        lost = [group for group in self._census.by_key.get(value, ()) if group.labels.get(rule.label) not in wanted]
        gained = [group for group in self._labelled(wanted) if group.has_driver and group.labels.get(rule.key) != value]
        return lost + gained

    def _compare(self, value: str) -> Proof | Objection:
        """Rules 1 and 2."""
        rule = self._rule
        vouched_for = rule.explicit or value in rule.values
        without_driver = [group for group in self._labelled(rule.label_values(value)) if not group.has_driver]
        verdict = Proof() if vouched_for else self._keep_out(without_driver)
        contradicting = self._contradicting(value)
        if not contradicting:
            return verdict
        objection = self._labels_disagree(value, contradicting)
        also = verdict.nodes if isinstance(verdict, Objection) else ()
        return objection._replace(nodes=[*objection.nodes, *also])

    def _keep_out(self, without_driver: list[LabelGroup]) -> Proof | Objection:
        """A node that the driver's DaemonSet avoids will never get the driver, so its age does not matter."""
        needed = tuple(
            each
            for each in self._census.exclusions
            if not all(expression_holds(each, group.labels) for group in without_driver)
        )
        remaining = [group for group in without_driver if all_hold(needed, group.labels)]
        settled = [name for group in remaining for name in self._settled(group)]
        return self._driver_is_missing(settled) if settled else Proof(needed)

    def _settled(self, group: LabelGroup) -> Sequence[str]:
        names = self._index.oldest_first(group)
        return names[: bisect_right(names, self._settled_before, key=lambda name: self._index.nodes[name].created)]

    def _evidence_without_nodes(self, value: str) -> Proof | Objection:
        """Rule 3, for a value that no value map lists."""
        rule = self._rule
        if rule.values:
            flag = value_map_flag(rule.key, value, [value])
            remedy = f"If the nodes that reach it will have {rule.label}={value}, add {flag}."
            return Objection("no node has that value, and --topology-value-map does not list it", remedy, flag)
        return Proof() if rule.explicit else self._by_analogy()

    def _by_analogy(self) -> Proof | Objection:
        flag = key_map_flag(self._rule.key, self._rule.label)
        remedy = f"If the two are the same wherever the driver runs, give {flag}."
        others = sorted(other for other in self._census.by_key if other)
        if not others:
            return Objection("no node of the driver has that key, so nothing shows that the two agree", remedy, flag)
        exclusions: list[Expression] = []
        for other in others:
            verdict = self._compare(other)
            if isinstance(verdict, Objection):
                reason = f"no node has that value, and for the value {other}, {verdict.reason}"
                return Objection(reason, remedy, flag, verdict.nodes)
            exclusions += verdict.exclusions
        return Proof(tuple(dict.fromkeys(exclusions)))

    def _labels_disagree(self, value: str, groups: list[LabelGroup]) -> Objection:
        rule = self._rule
        names = [name for group in groups for name in self._index.oldest_first(group)]
        reason = f"node {names[0]} has {_has(groups[0], rule.key)} but {_has(groups[0], rule.label)}"
        found = {group.labels.get(rule.label, "") for group in self._census.by_key.get(value, ())}
        exact = all(group.labels.get(rule.key) == value for group in self._labelled(found) if group.has_driver)
        if not (found and all(found) and exact):
            return _keep_the_key(rule, reason, names)
        flag = value_map_flag(rule.key, value, found)
        replacing = " in place of that value's map" if value in rule.values else ""
        return Objection(
            reason, f"Correct the node's labels, or if they are right, give {flag}{replacing}.", flag, names
        )

    def _driver_is_missing(self, names: list[str]) -> Objection:
        index, rule = self._index, self._rule
        reason = (
            f"node {names[0]} has {rule.label}={index.nodes[names[0]].labels[rule.label]} "
            f"but not the driver {index.driver}"
        )
        expression = index.remember_briefly(("apart", *names), lambda: _telling_apart(index, names))
        if expression:
            flag = "--topology-node-selector=" + shlex.quote(format_selector([*self._selector, expression]))
            return Objection(reason, f"Run the driver there, or keep volumes off such nodes with {flag}.", flag, names)
        flag = key_map_flag(rule.key, rule.label)
        remedy = f"Run the driver there, or if no pod with a volume can be scheduled there, give {flag}."
        return Objection(reason, remedy, flag, names)


def _keep_the_key(rule: KeyRule, reason: str, nodes: Sequence[str]) -> Objection:
    flag = key_map_flag(rule.key, rule.key)
    replacing = " in place of that key's maps" if rule.explicit or rule.values else ""
    remedy = f"Correct the node's labels, or to keep the driver's key without this warning, give {flag}{replacing}."
    return Objection(reason, remedy, flag, nodes)


def _has(group: LabelGroup, label: str) -> str:
    return f"{label}={group.labels[label]}" if label in group.labels else f"no label {label}"


def _telling_apart(index: NodeIndex, names: list[str]) -> Expression | None:
    """A negative expression that shuts out these nodes and none of the driver's, if their labels allow one."""
    unwanted = [index.nodes[name].labels for name in names]
    wanted = [facts.labels for name, facts in index.nodes.items() if index.keys_of(name) is not None]
    candidates = []
    for key in sorted(set(unwanted[0]).intersection(*unwanted) - {HOSTNAME, *PLACE_LABELS}):
        values = tuple(sorted({labels[key] for labels in unwanted}))
        if not all(values):  # A marker, such as node-role.kubernetes.io/control-plane.
            candidates.append(Expression(key, (), "DoesNotExist"))
        elif len(values) <= _MAX_SUGGESTED_VALUES:
            candidates.append(Expression(key, values, "NotIn"))
    fitting = [each for each in candidates if all(expression_holds(each, labels) for labels in wanted)]
    # The label that most nodes without the driver share is the likeliest to be on the next such node too.
    return min(fitting, key=lambda each: (len(each.values) > 1, -_shut_out(index, each)), default=None)


def _shut_out(index: NodeIndex, expression: Expression) -> int:
    return sum(not expression_holds(expression, facts.labels) for facts in index.nodes.values())
