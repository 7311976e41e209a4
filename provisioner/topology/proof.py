"""Whether a node label may stand for one value of a driver's topology key.

A PV's node affinity cannot be corrected later, so the answer is yes only if the cluster's nodes show it, or if the
operator has vouched for what they cannot show. Only nodes that the node selector admits count, since the PV will
admit no others. Three things must hold:

1. The label and its guard admit exactly the nodes that the key admits, among the driver's nodes and among all that
   a guard takes for such. The one exception is a value that no node has and that a value map lists, such as a storage
   zone that is no compute zone.
2. Under a preset they admit no other node, except one so new that the driver may still start there. Only the guard of
   EBS can fail this rule, since it does not ask for the key. A value map waives it.
3. A value that no node has needs a map, or other values of the key that all pass the first two rules.

Every objection carries a flag that settles it.
"""

import shlex
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from provisioner.kube.api.selectors import all_hold, format_selector
from provisioner.topology.index import LabelGroup, NodeIndex
from provisioner.topology.policy import KeyRule, Policy


class Objection(NamedTuple):
    reason: str  # A clause, such as "node a has ...".
    remedy: str  # A whole sentence that holds the flag.
    flag: str  # Quoted for a shell.
    nodes: Sequence[str] = ()  # All that stand in the way.


class _Census(NamedTuple):
    """The groups of nodes that the selector admits, as one rule sees them."""

    by_key: dict[str | None, list[LabelGroup]]  # The nodes that rule 1 is about.
    by_label: dict[str | None, list[LabelGroup]]  # The same nodes.
    others_by_label: dict[str | None, list[LabelGroup]]  # The other nodes that pass the guard.
    shut_out: list[LabelGroup]  # The nodes that have the driver and its key, and yet fail the guard.


def key_map_flag(key: str, label: str) -> str:
    return f"--topology-key-map={key}={label}"


def value_map_flag(key: str, value: str, label_values: Iterable[str]) -> str:
    return "--topology-value-map=" + shlex.quote(f"{key}:{value}={'|'.join(sorted(label_values))}")


def objection_to(index: NodeIndex, policy: Policy, rule: KeyRule, value: str, now: float) -> Objection | None:
    """None if the label may stand for the value. `now` is the wall clock, against which the age of nodes is judged."""
    return _Prover(index, policy, rule, now - policy.node_grace).objection_to(value)


class _Prover:
    def __init__(self, index: NodeIndex, policy: Policy, rule: KeyRule, settled_before: float) -> None:
        self._index = index
        self._selector = policy.node_selector
        self._rule = rule
        self._settled_before = settled_before
        self._census = index.remember(("census", rule.key, rule.label, rule.guard, self._selector), self._take_census)

    def objection_to(self, value: str) -> Objection | None:
        if self._census.shut_out:
            return self._guard_is_wrong()
        if value in self._census.by_key:
            return self._compare(value)
        if value in self._rule.values:
            return None
        if self._contradicting(value):
            return self._compare(value)
        return self._lack_of_evidence(value) or self._compare(value)

    def _take_census(self) -> _Census:
        rule = self._rule
        census = _Census(defaultdict(list), defaultdict(list), defaultdict(list), [])
        labels = [rule.key, rule.label, *(each.key for each in rule.guard)]
        for group in sorted(self._index.label_groups(labels, self._selector), key=lambda group: repr(group.signature)):
            has_key = rule.key in group.labels
            if not all_hold(rule.guard, group.labels):
                if group.has_driver and has_key:
                    census.shut_out.append(group)
            elif group.has_driver or (has_key and rule.guard):
                census.by_key[group.labels.get(rule.key)].append(group)
                census.by_label[group.labels.get(rule.label)].append(group)
            else:
                census.others_by_label[group.labels.get(rule.label)].append(group)
        return census

    def _labelled(self, label_values: Iterable[str]) -> list[LabelGroup]:
        return [group for one in label_values for group in self._census.by_label.get(one, ())]

    def _contradicting(self, value: str) -> list[LabelGroup]:
        """Rule 1: the nodes that only one of the key and the label admits."""
        rule = self._rule
        wanted = rule.label_values(value)
        lost = [group for group in self._census.by_key.get(value, ()) if group.labels.get(rule.label) not in wanted]
        gained = [group for group in self._labelled(wanted) if group.labels.get(rule.key) != value]
        return lost + gained

    def _without_driver(self, value: str) -> list[str]:
        """Rule 2: the other nodes that the label would let in, and that have had their time to get the driver."""
        if self._rule.explicit or value in self._rule.values:
            return []
        return [name for group in self._census.others_by_label.get(value, ()) for name in self._settled(group)]

    def _settled(self, group: LabelGroup) -> Sequence[str]:
        names = self._index.oldest_first(group)
        return names[: bisect_right(names, self._settled_before, key=lambda name: self._index.nodes[name].created)]

    def _compare(self, value: str) -> Objection | None:
        """Rules 1 and 2."""
        without_driver = self._without_driver(value)
        if contradicting := self._contradicting(value):
            objection = self._labels_disagree(value, contradicting)
            return objection._replace(nodes=[*objection.nodes, *without_driver])
        return self._driver_is_missing(value, without_driver) if without_driver else None

    def _lack_of_evidence(self, value: str) -> Objection | None:
        """Rule 3, for a value that no value map lists."""
        rule = self._rule
        if rule.values:
            flag = value_map_flag(rule.key, value, [value])
            remedy = f"If the nodes that reach it will have {rule.label}={value}, add {flag}."
            return Objection("no node has that value, and --topology-value-map does not list it", remedy, flag)
        if rule.explicit:
            return None
        flag = key_map_flag(rule.key, rule.label)
        remedy = f"If the two are the same, and every node that has the label will run the driver, give {flag}."
        others = sorted(other for other in self._census.by_key if other)
        if not others:
            return Objection("no node of the driver has that key, so nothing shows that the two agree", remedy, flag)
        for other in others:
            if objection := self._compare(other):
                reason = f"no node has that value, and for the value {other}, {objection.reason}"
                return Objection(reason, remedy, flag, objection.nodes)
        return None

    def _labels_disagree(self, value: str, groups: list[LabelGroup]) -> Objection:
        rule = self._rule
        names = [name for group in groups for name in self._index.oldest_first(group)]
        reason = f"node {names[0]} has {_has(groups[0], rule.key)} but {_has(groups[0], rule.label)}"
        found = {group.labels.get(rule.label, "") for group in self._census.by_key.get(value, ())}
        exact = all(group.labels.get(rule.key) == value for group in self._labelled(found))
        if not (found and all(found) and exact):
            return self._keep_the_key(reason, "Correct the node's labels", names)
        flag = value_map_flag(rule.key, value, found)
        replacing = " in place of that value's map" if value in rule.values else ""
        return Objection(
            reason, f"Correct the node's labels, or if they are right, give {flag}{replacing}.", flag, names
        )

    def _driver_is_missing(self, value: str, names: list[str]) -> Objection:
        reason = f"node {names[0]} has {self._rule.label}={value} but not the driver {self._index.driver}"
        advice = "Run the driver there, or keep volumes off such nodes with --topology-node-selector"
        return self._keep_the_key(reason, advice, names)

    def _guard_is_wrong(self) -> Objection:
        names = [name for group in self._census.shut_out for name in self._index.oldest_first(group)]
        reason = f"node {names[0]} runs the driver, and the PV would need {format_selector(self._rule.guard)!r}"
        return self._keep_the_key(reason, "Take the driver off such nodes", names)

    def _keep_the_key(self, reason: str, advice: str, nodes: Sequence[str]) -> Objection:
        rule = self._rule
        flag = key_map_flag(rule.key, rule.key)
        replacing = " in place of that key's maps" if rule.explicit or rule.values else ""
        remedy = f"{advice}. To keep the driver's key without this warning, give {flag}{replacing}."
        return Objection(reason, remedy, flag, nodes)


def _has(group: LabelGroup, label: str) -> str:
    return f"{label}={group.labels[label]}" if label in group.labels else f"no label {label}"
