"""What the answers of all read-only commands share. Each command has its own answer in its folder."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field

Json = dict[str, Any]


class LateJson(Mapping[str, Any]):
    """JSON that is spelled out when it is first read. Of a large plan, only the first few requests are shown."""

    __slots__ = ("_spell", "_spelled")

    def __init__(self, spell: Callable[[], Json]) -> None:
        self._spell = spell
        self._spelled: Json | None = None

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: str) -> Any:
        return self._json()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._json())

    def __len__(self) -> int:
        return len(self._json())

    def _json(self) -> Json:
        if self._spelled is None:
            self._spelled = self._spell()
        return self._spelled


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
