"""What the answers of all read-only commands share. Each command has its own answer in its folder."""

from typing import Any, NamedTuple

from msgspec import Struct, field

Json = dict[str, Any]


class Problem(NamedTuple):
    """Why an object is stuck. All three are whole sentences."""

    summary: str
    remedy: str
    cause: str  # Says the same without the object's own names, so that objects with one cause can be grouped.


class Report(Struct, rename="camel", kw_only=True):
    pass


class Cause(Report, kw_only=True):
    rule: str
    message: str
    remedy: str = field(name="wayOut")
