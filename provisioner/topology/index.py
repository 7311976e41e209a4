"""The cluster's nodes as one driver sees them, grouped so that a claim costs no time in the number of nodes.

A grouping sorts all nodes by their values for some labels and by the keys that they registered. Thousands of nodes
usually fall into a few groups, and questions are answered from those. A grouping is built when it is first asked for,
and from then on each node event moves one name. Only the most recently used groupings are kept.

An answer that depends only on which groups exist is remembered until a group appears or vanishes.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from sys import intern
from typing import Any, NamedTuple, TypeVar

from provisioner.kube.api import types
from provisioner.kube.api.selectors import all_hold
from provisioner.topology.segments import Keys

T = TypeVar("T")
_MAX_GROUPINGS = 32
_MAX_ANSWERS = 256


class NodeFacts(NamedTuple):
    labels: Mapping[str, str]
    created: float = 0.0


class Registration(NamedTuple):
    """What a CSINode says of the driver. `keys` is None if the driver is not in it."""

    keys: Keys | None


class Signature(NamedTuple):
    """Nodes that registered the same keys (None: no driver) and have the same values (None: no such label)."""

    registered: Keys | None
    values: tuple[str | None, ...]


class LabelGroup(NamedTuple):
    """A group with its labels spelled out. `names` follows the index as nodes come and go."""

    labels: dict[str, str]  # Only those that were asked for.
    names: set[str]
    grouped_by: tuple[str, ...]
    signature: Signature

    @property
    def has_driver(self) -> bool:
        return self.signature.registered is not None


def node_facts(node: types.Node) -> NodeFacts:
    meta = node.metadata
    labels = {intern(key): intern(value) for key, value in meta.labels.items()}
    return NodeFacts(labels, meta.creation_timestamp.timestamp() if meta.creation_timestamp else 0.0)


def registration(csi_node: types.CSINode, driver: str) -> Registration:
    for entry in csi_node.spec.drivers or ():
        if entry.name == driver:
            return Registration(tuple(sorted({intern(key) for key in entry.topology_keys or ()})))
    return Registration(None)


class NodeIndex:
    def __init__(self, driver: str) -> None:
        self.driver = driver
        self.nodes: dict[str, NodeFacts] = {}
        self.registrations: dict[str, Registration] = {}
        self._groupings: OrderedDict[tuple[str, ...], dict[Signature, set[str]]] = OrderedDict()
        self._answers: dict[Hashable, Any] = {}
        self._evictions = 0
        self._brief_answers: dict[Hashable, Any] = {}

    def set_node(self, name: str, facts: NodeFacts | None) -> bool:
        """Returns whether a group appeared or vanished, so that answers may have changed."""
        return self._set(self.nodes, name, facts)

    def set_registration(self, name: str, registered: Registration | None) -> bool:
        return self._set(self.registrations, name, registered)

    def keys_of(self, name: str) -> Keys | None:
        registered = self.registrations.get(name)
        return registered.keys if registered else None

    def groups(self, labels: tuple[str, ...]) -> Mapping[Signature, set[str]]:
        """All nodes' names, by their registered keys and their values for these labels."""
        grouping = self._groupings.get(labels)
        if grouping is None:
            if len(self._groupings) >= _MAX_GROUPINGS:
                self._groupings.popitem(last=False)
                self._answers.clear()
                self._evictions += 1
            grouping = self._groupings[labels] = {}
            for name, facts in self.nodes.items():
                signature = Signature(self.keys_of(name), tuple(map(facts.labels.get, labels)))
                grouping.setdefault(signature, set()).add(name)
        self._groupings.move_to_end(labels)
        return grouping

    def label_groups(self, labels: Iterable[str], selector: Sequence[types.Expression] = ()) -> Iterator[LabelGroup]:
        """The nodes that the selector admits, grouped by these labels and by the selector's."""
        grouped_by = tuple(sorted({*labels, *(each.key for each in selector)}))
        for signature, names in self.groups(grouped_by).items():
            own = {key: value for key, value in zip(grouped_by, signature.values, strict=True) if value is not None}
            if all_hold(selector, own):
                yield LabelGroup(own, names, grouped_by, signature)

    def oldest_first(self, group: LabelGroup) -> Sequence[str]:
        def sort() -> list[str]:
            return sorted(group.names, key=lambda name: (self.nodes[name].created, name))

        return self.remember_briefly((group.grouped_by, group.signature), sort)

    def key_sets(self) -> list[Keys]:
        """The sets of keys that nodes registered: the most common first, then the longest."""
        counts = {
            signature.registered: len(names) for signature, names in self.groups(()).items() if signature.registered
        }
        return sorted(counts, key=lambda keys: (-counts[keys], -len(keys), keys))

    def remember(self, question: Hashable, answer: Callable[[], T]) -> T:
        """For answers that depend only on which groups exist. They are kept until that changes."""
        found: T | None = self._answers.get(question)
        if found is None:
            evictions = self._evictions
            found = answer()
            if evictions != self._evictions:  # It may rest on a grouping that events no longer reach.
                return found
            if len(self._answers) >= _MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
            self._answers[question] = found
        return found

    def remember_briefly(self, question: Hashable, answer: Callable[[], T]) -> T:
        """For answers that depend on single nodes. They are kept until any node changes."""
        if question not in self._brief_answers:
            self._brief_answers[question] = answer()
        found: T = self._brief_answers[question]
        return found

    def _memberships(self, name: str) -> list[Signature | None]:
        """The node's group in each grouping."""
        facts = self.nodes.get(name)
        if facts is None:
            return [None] * len(self._groupings)
        keys = self.keys_of(name)
        return [Signature(keys, tuple(map(facts.labels.get, labels))) for labels in self._groupings]

    def _set(self, table: dict[str, T], name: str, value: T | None) -> bool:
        if table.get(name) == value:
            return False
        before = self._memberships(name)
        self._brief_answers.clear()
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
        reshaped = False
        for grouping, old, new in zip(self._groupings.values(), before, self._memberships(name), strict=True):
            if old == new:
                continue
            if old is not None:
                grouping[old].remove(name)
                if not grouping[old]:
                    del grouping[old]
                    reshaped = True
            if new is not None:
                reshaped |= new not in grouping
                grouping.setdefault(new, set()).add(name)
        if reshaped:
            self._answers.clear()
        return reshaped
