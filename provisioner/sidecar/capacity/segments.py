"""The segments that get capacity objects."""

from collections.abc import Iterable

from provisioner.topology.index import NodeIndex
from provisioner.topology.segments import Keys, Segment


def node_segments(index: NodeIndex | None) -> set[Segment]:
    """One for each node of the driver, by that node's own keys. Only a driver without topology has the empty segment.

    That one selects all nodes, so for a node that registers no keys it would make every full segment look free.
    """
    if index is None:
        return {()}
    found = set()
    for keys in {group.registered for group in index.groups(()) if group.registered}:
        for group in index.groups(keys):
            segment = tuple((key, value) for key, value in zip(keys, group.values, strict=True) if value is not None)
            if group.registered == keys and len(segment) == len(keys):
                found.add(segment)
    return found


class SegmentIndex:
    """Segments, indexed so that finding those of a volume costs no time in the number of the others."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self.all = frozenset(segments)
        self._having: dict[Keys, dict[tuple[str, str], list[Segment]]] = {}
        for segment in sorted(self.all):
            having = self._having.setdefault(tuple(key for key, _ in segment), {})
            for pair in segment:
                having.setdefault(pair, []).append(segment)

    def reaching(self, volume: Segment) -> list[Segment]:
        """Those that share a key with the volume's segment, and agree with it on every key that they share."""
        found: list[Segment] = []
        for keys, having in self._having.items():
            if shared := {pair for pair in volume if pair[0] in keys}:
                fewest = min((having.get(pair, []) for pair in shared), key=len)
                found += (segment for segment in fewest if shared.issubset(segment))
        return found
