"""What the answers of all read-only commands share. Each command has its own answer in its folder."""

from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class Report(Struct, rename="camel", kw_only=True):
    pass


class Cause(Report, kw_only=True):
    rule: str
    message: str
    way_out: str
