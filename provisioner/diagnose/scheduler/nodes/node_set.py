"""Sets of nodes as bitmaps, and numbers for nodes as a few such sets.

A rule is judged for all nodes at once, by operations on sets. With one bit for each node, such an operation takes about
a microsecond for 5,000 nodes, so judging a pod costs nearly the same in a large cluster as in a small one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any

from provisioner.diagnose.wording import first_of


class Numbering:
    """Gives each node of a cluster its bit, in the order of their names."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names)
        self.positions = {name: position for position, name in enumerate(self.names)}

    def set_of(self, names: Iterable[Any]) -> "NodeSet":
        """Names that are no node's are left out."""
        bits = 0
        for name in names:
            if name in self.positions:
                bits |= 1 << self.positions[name]
        return NodeSet(self, bits)


class NodeSet(AbstractSet[str]):
    """An immutable set of the names of one cluster's nodes. It iterates in sorted order."""

    __slots__ = ("_numbering", "bits")

    def __init__(self, numbering: Numbering, bits: int) -> None:
        self._numbering = numbering
        self.bits = bits

    def __and__(self, other: AbstractSet[Any]) -> "NodeSet":
        return NodeSet(self._numbering, self.bits & self._bits_of(other))

    def __or__(self, other: AbstractSet[Any]) -> "NodeSet":
        return NodeSet(self._numbering, self.bits | self._bits_of(other))

    def __sub__(self, other: AbstractSet[Any]) -> "NodeSet":
        return NodeSet(self._numbering, self.bits ^ (self.bits & self._bits_of(other)))  # `~` is slow on long integers.

    def isdisjoint(self, other: Iterable[Any]) -> bool:
        return not self.bits & self._bits_of(other)

    def __bool__(self) -> bool:
        return self.bits != 0

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __contains__(self, name: object) -> bool:
        position = self._numbering.positions.get(name) if isinstance(name, str) else None
        return position is not None and bool(self.bits >> position & 1)

    def __iter__(self) -> Iterator[str]:
        digits = f"{self.bits:b}"[::-1]
        position = digits.find("1")
        while position >= 0:
            yield self._numbering.names[position]
            position = digits.find("1", position + 1)

    def __eq__(self, other: object) -> bool:
        return self.bits == other.bits if isinstance(other, NodeSet) else super().__eq__(other)

    def __hash__(self) -> int:
        # Python hashes an integer modulo 2**61 - 1, so sets of one node would share 61 hashes.
        return hash((self.bits, self.bits.bit_length()))

    def __repr__(self) -> str:
        return f"NodeSet({list(self)})"

    @property
    def first(self) -> str:
        """The first name, or "" if the set is empty."""
        lowest_bit = self.bits & -self.bits
        return self._numbering.names[lowest_bit.bit_length() - 1] if lowest_bit else ""

    def listed(self) -> str:
        """`node a`, or `nodes a, b, c and 2 more`."""
        return first_of("node", list(islice(self, 3)), len(self))

    def _bits_of(self, other: Iterable[Any]) -> int:
        return other.bits if isinstance(other, NodeSet) else self._numbering.set_of(other).bits

    @classmethod
    def _from_iterable(cls, names: Iterable[Any]) -> frozenset[Any]:
        """The result of an operation that has a plain set on its left."""
        return frozenset(names)


class Levels:
    """A number for each of some nodes, such as a score or a count of pods. Nodes with the same number share a set."""

    def __init__(self, sets: Mapping[float, NodeSet]) -> None:
        self.sets = {number: nodes for number, nodes in sets.items() if nodes.bits}

    def move(self, nodes: NodeSet, old: float, new: float) -> None:
        """Gives another number to nodes that all have the number `old`."""
        if rest := self.sets.pop(old) - nodes:
            self.sets[old] = rest
        self.put(nodes, new)

    def lowest(self, among: NodeSet) -> NodeSet:
        """Those of `among` with the lowest number. All of them if none has a number."""
        for number in sorted(self.sets):
            if found := self.sets[number] & among:
                return found
        return among

    def where(self, holds: Callable[[float], bool], among: NodeSet) -> NodeSet:
        """Those of `among` whose number passes the test."""
        others = among
        for number, nodes in self.sets.items():
            if holds(number):
                others -= nodes
        return among - others

    def within(self, among: NodeSet) -> "Levels":
        """Has exactly the nodes of `among`. One that had no number gets 0."""
        return Levels({0: among}).plus(self)

    def mapped(self, change: Callable[[float], float]) -> "Levels":
        result = Levels({})
        for number, nodes in self.sets.items():
            result.put(nodes, change(number))
        return result

    def plus(self, other: "Levels", weight: float = 1) -> "Levels":
        """Adds `weight` times the other's number to each node. One that the other lacks stays as it is."""
        result = Levels({})
        for number, nodes in self.sets.items():
            rest = nodes
            for addend, numbered in other.sets.items():
                if addend and rest.bits & numbered.bits:
                    result.put(rest & numbered, number + weight * addend)
                    rest -= numbered
            result.put(rest, number)
        return result

    def put(self, nodes: NodeSet, number: float) -> None:
        if nodes.bits:
            self.sets[number] = self.sets[number] | nodes if number in self.sets else nodes


class Coverage:
    """The nodes that are in at least one of some sets, which can be taken away one by one."""

    def __init__(self, sets: Iterable[NodeSet], none: NodeSet) -> None:
        self._sets = list(sets)
        self._counts: Levels | None = None  # How many sets each node is in. Not needed until one is taken away.
        self.nodes = reduce(or_, self._sets, none)

    def remove(self, nodes: NodeSet) -> None:
        if self._counts is None:
            self._counts = Levels({0: self.nodes})
            for one in self._sets:
                self._counts = self._counts.plus(Levels({1: one}))
        self._counts = self._counts.plus(Levels({-1: nodes}))
        self.nodes = self._counts.where(lambda count: count > 0, self.nodes)
