"""A segment is a place, such as one rack of one zone: a value for each of some keys."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import lru_cache

Segment = tuple[tuple[str, str], ...]  # Sorted by key.
Keys = tuple[str, ...]  # Sorted.

ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
BETA_REGION = "failure-domain.beta.kubernetes.io/region"
HOSTNAME = "kubernetes.io/hostname"
STANDARD = {BETA_ZONE: ZONE, BETA_REGION: REGION}


def segment(labels: Mapping[str, str]) -> Segment:
    return tuple(sorted(labels.items()))


def in_order(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    """The Go sidecar's order, without repeats."""
    return tuple(sorted(map(shared_segment, set(segments)), key=_sort_key))


@lru_cache(maxsize=16)
def union_of(first: tuple[Segment, ...], second: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """Claims that fail together have the same lists, and share the result."""
    return in_order(first + second)


def position_of(place: Segment, ordered: tuple[Segment, ...]) -> int:
    """For a list that is `in_order`, which may have a segment for each node. Raises ValueError."""
    return ordered.index(place, bisect_left(ordered, _sort_key(place), key=_sort_key))


def _sort_key(place: Segment) -> tuple[int, Segment]:
    return len(place), place


@lru_cache(maxsize=10_000)
def shared_segment(place: Segment) -> Segment:
    """One object for equal segments. Waiting claims keep their lists, and each node that joins makes a new list."""
    return place


def within(place: Segment, labels: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in place)


def describe(place: Segment) -> str:
    return ",".join(f"{key}={value}" for key, value in place)


def short_list(texts: Iterable[str], most: int = 6, joint: str = ", ") -> str:
    """A list short enough for a message."""
    listed = list(texts)
    return joint.join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
