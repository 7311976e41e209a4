"""The nodes by their labels and taints."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from provisioner.diagnose.scheduler.nodes.node_set import NodeSet, Numbering
from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.selectors import Selector, expression_holds, expressions_of
from provisioner.kube.api.types import Expression, NodeSelector, NodeWithSpec, SelectorTerm, Taint
from provisioner.topology.segments import BETA_ZONE, ZONE


class Nodes:
    """A domain is the set of nodes that have one value for a label. Nodes never change, so answers are kept."""

    def __init__(self, nodes: Mapping[str, NodeWithSpec]) -> None:
        self._numbering = Numbering(nodes)
        self.all = self.named(nodes)
        self.none = self.named(())
        self.labels = {name: node.metadata.labels for name, node in nodes.items()}
        self.cordoned = self.named(name for name, node in nodes.items() if node.spec.unschedulable)
        self.zone_of = {name: labels.get(ZONE) or labels.get(BETA_ZONE, "") for name, labels in self.labels.items()}
        self.zones = self._grouped(self.zone_of)
        self.tainted: dict[Taint, NodeSet] = {}
        for name, node in nodes.items():
            for taint in node.spec.taints:
                self.tainted[taint] = self.tainted.get(taint, self.none) | {name}
        self._domains: dict[str, dict[str, NodeSet]] = {}
        self._satisfied: dict[Expression, NodeSet] = {}
        self._met: dict[tuple[str, NodeSet], list[NodeSet]] = {}
        self._having: dict[str, NodeSet] = {}
        self._described: dict[NodeSet, str] = {}

    def named(self, names: Iterable[str]) -> NodeSet:
        return self._numbering.set_of(names)

    def only(self, name: str) -> NodeSet:
        position = self._numbering.positions.get(name)
        return self.none if position is None else NodeSet(self._numbering, 1 << position)

    def union(self, sets: Iterable[NodeSet]) -> NodeSet:
        bits = 0
        for nodes in sets:
            bits |= nodes.bits
        return NodeSet(self._numbering, bits)

    def domains(self, key: str) -> Mapping[str, NodeSet]:
        """The nodes that have this label, by its value."""
        if key not in self._domains:
            values = {name: labels[key] for name, labels in self.labels.items() if key in labels}
            self._domains[key] = self._grouped(values)
        return self._domains[key]

    def having(self, key: str) -> NodeSet:
        if key not in self._having:
            self._having[key] = self.union(self.domains(key).values())
        return self._having[key]

    def within(self, key: str, values: Iterable[str]) -> NodeSet:
        domains = self.domains(key)
        return self.union(domains[value] for value in values if value in domains)

    def values(self, key: str, names: Iterable[str]) -> set[str]:
        return {self.labels[name][key] for name in names if key in self.labels[name]}

    def count_domains(self, key: str, names: NodeSet) -> int:
        """How many values of the label these nodes have."""
        if self.is_unique(key):
            return len(names & self.having(key))
        return len(self._domains_met(key, names))

    def whole_domains(self, key: str, names: NodeSet) -> NodeSet:
        """All nodes that share a value of the label with one of these."""
        return names & self.having(key) if self.is_unique(key) else self.union(self._domains_met(key, names))

    def satisfying(self, expressions: Iterable[Expression]) -> NodeSet:
        found = self.all
        for expression in expressions:
            found &= self._satisfying(expression)
        return found

    def matching(self, selector: Selector | None) -> NodeSet:
        return self.none if selector is None else self.satisfying(expressions_of(selector))

    def in_term(self, term: SelectorTerm) -> NodeSet:
        if not term.match_expressions and not term.match_fields:
            return self.none
        found = self.satisfying(term.match_expressions)
        for field in term.match_fields:
            # The only field is metadata.name, and its only operators are In and NotIn.
            named = self.named(field.values if field.key == "metadata.name" else ())
            found = found & named if field.operator == "In" else found - named
        return found

    def selected(self, selector: NodeSelector | None) -> NodeSet:
        return self.all if selector is None else self.union(map(self.in_term, selector.node_selector_terms))

    def whole_zones(self, names: NodeSet) -> list[str]:
        """The zones that together have exactly these nodes, or none if there are no such zones."""
        zones = []
        while names:
            zone = self.zone_of[names.first]
            if not zone or self.zones[zone] - names:
                return []
            zones.append(zone)
            names -= self.zones[zone]
        return zones

    def describe(self, names: NodeSet) -> str:
        """`zone a` for all nodes of that zone, or else their names."""
        if names not in self._described:
            if zones := self.whole_zones(names):
                self._described[names] = listed("zone", zones)
            elif len(names) == len(self.all) > 1:
                self._described[names] = f"all {counted(len(names), 'node')}"
            else:
                self._described[names] = names.listed() if names else "no node"
        return self._described[names]

    def remark(self, names: NodeSet) -> str:
        """Follows the words for a selector, and says whom it picks."""
        return f" ({self.describe(names)})" if names else ", which no node has"

    def is_unique(self, key: str) -> bool:
        """Whether each node that has the label is a domain of its own."""
        return len(self.domains(key)) == len(self.having(key))

    def _domains_met(self, key: str, names: NodeSet) -> list[NodeSet]:
        if (key, names) not in self._met:
            self._met[key, names] = [domain for domain in self.domains(key).values() if not domain.isdisjoint(names)]
        return self._met[key, names]

    def _grouped(self, values: Mapping[str, str]) -> dict[str, NodeSet]:
        names = defaultdict(list)
        for name, value in values.items():
            names[value].append(name)
        return {value: self.named(alike) for value, alike in names.items()}

    def _satisfying(self, expression: Expression) -> NodeSet:
        key = expression.key
        if expression.operator == "In":
            return self.within(key, expression.values)
        if expression.operator == "NotIn":
            return self.all - self.within(key, expression.values)
        if expression not in self._satisfied:
            passing = (value for value in self.domains(key) if expression_holds(expression, {key: value}))
            found = self.within(key, passing)
            if expression_holds(expression, {}):
                found |= self.all - self.having(key)
            self._satisfied[expression] = found
        return self._satisfied[expression]
