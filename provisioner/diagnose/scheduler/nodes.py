"""The nodes by their labels. A selector costs time in the number of nodes that it picks, not in the number of all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet

from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.selectors import Selector, expression_holds, expressions_of
from provisioner.kube.api.types import Expression, NodeSelector, NodeWithSpec, SelectorTerm, Taint
from provisioner.topology.segments import BETA_ZONE, ZONE

Names = AbstractSet[str]
NONE: frozenset[str] = frozenset()


class Nodes:
    def __init__(self, nodes: Mapping[str, NodeWithSpec]) -> None:
        self.all = frozenset(nodes)
        self.labels = {name: node.metadata.labels for name, node in nodes.items()}
        self.cordoned = frozenset(name for name, node in nodes.items() if node.spec.unschedulable)
        self.tainted: dict[Taint, set[str]] = defaultdict(set)
        self.zone_of = {name: found.get(ZONE) or found.get(BETA_ZONE, "") for name, found in self.labels.items()}
        self.zones: dict[str, set[str]] = defaultdict(set)
        for name, node in nodes.items():
            self.zones[self.zone_of[name]].add(name)
            for taint in node.spec.taints:
                self.tainted[taint].add(name)
        self._domains: dict[str, dict[str, set[str]]] = {}
        self._having: dict[str, Names] = {}
        self._selected: dict[NodeSelector, Names] = {}

    def domains(self, key: str) -> Mapping[str, Names]:
        """The nodes that have this label, by its value."""
        if key not in self._domains:
            found = self._domains[key] = {}
            for name, labels in self.labels.items():
                if key in labels:
                    found.setdefault(labels[key], set()).add(name)
        return self._domains[key]

    def having(self, key: str) -> Names:
        if key not in self._having:
            self._having[key] = NONE.union(*self.domains(key).values())
        return self._having[key]

    def within(self, key: str, values: Iterable[str]) -> Names:
        domains = self.domains(key)
        found = [domains[value] for value in values if value in domains]
        return found[0] if len(found) == 1 else NONE.union(*found)

    def values(self, key: str, names: Iterable[str]) -> set[str]:
        return {labels[key] for name in names if key in (labels := self.labels[name])}

    def satisfying(self, expressions: Iterable[Expression]) -> Names:
        found: Names = self.all
        for picked in sorted(map(self._satisfying, expressions), key=len):
            found = picked if found is self.all else found & picked
        return found

    def matching(self, selector: Selector | None) -> Names:
        return NONE if selector is None else self.satisfying(expressions_of(selector))

    def in_term(self, term: SelectorTerm) -> Names:
        if not term.match_expressions and not term.match_fields:
            return NONE
        found = self.satisfying(term.match_expressions)
        for field in term.match_fields:
            found = {name for name in found if expression_holds(field, {"metadata.name": name})}
        return found

    def selected(self, selector: NodeSelector | None) -> Names:
        if selector is None:
            return self.all
        if selector not in self._selected:
            self._selected[selector] = NONE.union(*map(self.in_term, selector.node_selector_terms))
        return self._selected[selector]

    def describe(self, names: Names) -> str:
        """`zone a` for all nodes of that zone, or else their names."""
        zones = {self.zone_of[name] for name in names}
        if names and "" not in zones and sum(len(self.zones[zone]) for zone in zones) == len(names):
            return listed("zone", zones)
        if len(names) == len(self.all) > 1:
            return f"all {counted(len(names), 'node')}"
        return listed("node", names) if names else "no node"

    def remark(self, names: Names) -> str:
        """Follows the words for a selector, and says whom it picks."""
        return f" ({self.describe(names)})" if names else ", which no node has"

    def _satisfying(self, expression: Expression) -> Names:
        key = expression.key
        if expression.operator == "In":
            return self.within(key, expression.values)
        found = self.within(key, (value for value in self.domains(key) if expression_holds(expression, {key: value})))
        return found | (self.all - self.having(key)) if expression_holds(expression, {}) else found
