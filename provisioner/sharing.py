"""One object for equal values. Thousands of waiting claims, and their requests, differ in little but their names."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

T = TypeVar("T")
S = TypeVar("S", bound=Struct)
MOST_VALUES = 8192  # Claims differ by their selected node, so this is more than a cluster has nodes.
LARGEST_BYTES = 512  # As JSON.
_recent: dict[int, Any] = {}


def shared(value: T) -> T:
    """An equal value that was given lately, or else this one. Others may hold the result, so never change it."""
    text = msgspec.json.encode(value)
    if len(text) > LARGEST_BYTES:
        return value
    if len(_recent) >= MOST_VALUES:
        _recent.clear()
    earlier: T = _recent.setdefault(hash((type(value), text)), value)
    return earlier if earlier == value else value


def with_shared_fields(value: S) -> S:
    return type(value)(*map(shared, astuple(value)))
