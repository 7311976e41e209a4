"""YAML as trees of dicts, lists and strings, built from the parser's events so that limits hold before work is done.

Scalars stay as they were typed: the shape that a tree is converted to knows which of them are numbers. So `zone: 01`
and `country: no` are read as their author meant them. Nulls are left out, as the API server does.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

MAX_DEPTH = 100
MAX_ALIASED = 1_000_000  # Values that all aliases of one file stand for, together.
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_SWITCHES = frozenset({"unschedulable", "storageCapacity", "attachRequired"})
_TRUTH = dict.fromkeys(("y", "yes", "on"), "true") | dict.fromkeys(("n", "no", "off"), "false")
# Here a null is an empty string: `node-role.kubernetes.io/worker:` is a label.
STRING_MAPS = frozenset({"labels", "matchLabels", "nodeSelector", "annotations", "parameters"})
_NO_KEY = object()


class Broken(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(slots=True)
class _Open:
    """A collection whose end has not come yet."""

    tree: Any
    anchor: str | None
    values_before: int
    of_strings: bool = False
    merged: bool = False
    key: Any = _NO_KEY

    def put(self, value: Any, line: int) -> None:
        if type(self.tree) is list:
            if value is not None:
                self.tree.append(value)
        elif self.key is _NO_KEY:
            if isinstance(value, dict | list):
                raise Broken(line, "a key is not plain text. If this is a Helm template, give `helm template`'s output")
            if value in ("kind", "metadata") and {"kind", "metadata"} <= self.tree.keys() and not self.merged:
                raise Broken(line, f"{value} is given twice. Put a line of --- between two objects")
            self.key = value or ""
        else:
            key, self.key = self.key, _NO_KEY
            if key == "<<":
                self._merge(value if isinstance(value, list) else [value], line)
            elif value is not None:
                self.tree[key] = _TRUTH.get(value.lower(), value) if key in _SWITCHES and type(value) is str else value
            elif self.of_strings:
                self.tree[key] = ""

    def _merge(self, sources: list[Any], line: int) -> None:
        self.merged = True
        for source in sources:
            if not isinstance(source, dict):
                raise Broken(line, "<< needs a mapping, or a list of them")
            self.tree.update(source | self.tree)


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        cause = f"{error.problem}" + (f" ({error.context} from line {marks[0]})" if error.context and marks else "")
        line = min(marks[-1] if marks else 1, text.rstrip().count("\n") + 1)
        written = text.split("\n", line)[line - 1]
        if written.lstrip(" ").startswith("\t"):
            cause = "a tab is used to indent. YAML allows only spaces there"
        elif "cannot start any token" in cause and error.problem_mark:
            cause = f"YAML allows no {written[error.problem_mark.column :][:1]!r} here. Remove it, or quote the value"
        # Some releases of libyaml meet a limit of their own while they look ahead.
        raise Broken(line, TOO_DEEP if "nesting depth" in cause else cause) from None
    except yaml.YAMLError as error:
        control = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        raise Broken(text.count("\n", 0, control.start() if control else 0) + 1, str(error).split("\n")[0]) from None


def trees(text: str) -> Iterator[tuple[int, Any]]:
    """Each document that is not empty, after the line on which it starts."""
    stack: list[_Open] = []
    anchors: dict[str, tuple[Any, int]] = {}
    values = aliased = first_line = 0
    for event in _events(text):
        sort, line = type(event), event.start_mark.line + 1
        if not stack:
            first_line = line
        if sort is yaml.ScalarEvent:
            values += 1
            value = None if event.value in _NULLS and event.implicit[0] else event.value
            if event.anchor:
                anchors[event.anchor] = (value, 1)
        elif sort is yaml.MappingStartEvent or sort is yaml.SequenceStartEvent:
            if len(stack) >= MAX_DEPTH:
                raise Broken(line, TOO_DEEP)
            of_strings = bool(stack) and stack[-1].key in STRING_MAPS
            stack.append(_Open({} if sort is yaml.MappingStartEvent else [], event.anchor, values, of_strings))
            values += 1
            continue
        elif sort is yaml.MappingEndEvent or sort is yaml.SequenceEndEvent:
            ended = stack.pop()
            value = ended.tree
            if ended.anchor:
                anchors[ended.anchor] = (value, values - ended.values_before)
        elif sort is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise Broken(line, f"the alias *{event.anchor[:60]} has no complete anchor before it")
            value, count = anchors[event.anchor]
            values, aliased = values + count, aliased + count
            if aliased > MAX_ALIASED:
                raise Broken(line, f"its aliases stand for more than the limit of {MAX_ALIASED:,} values")
        else:
            continue
        if stack:
            stack[-1].put(value, line)
        elif value is not None:
            yield first_line, value


def line_of(text: str, first_line: int, path: Sequence[str | int]) -> int:
    """The line of the value at `path` in the document that starts on `first_line`, or of the nearest one above it."""
    best = first_line
    here: list[list[Any]] = []  # For each open collection: whether it is a mapping, its children so far, the last key.
    try:
        for event in _events(text):
            line = event.start_mark.line + 1
            if line < first_line or not isinstance(event, yaml.NodeEvent | yaml.CollectionEndEvent):
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                here.pop()
                if not here:
                    break
                continue
            if here:
                parent = here[-1]
                is_key = parent[0] and parent[1] % 2 == 0
                if is_key or not parent[0]:
                    parent[2] = getattr(event, "value", None) if is_key else parent[1]
                    if [step[2] for step in here] == list(path[: len(here)]):
                        best = line
                        if len(here) == len(path):
                            break
                parent[1] += 1
            if isinstance(event, yaml.CollectionStartEvent):
                here.append([isinstance(event, yaml.MappingStartEvent), 0, None])
                if len(here) > MAX_DEPTH:
                    break
    except Broken:
        pass  # JSON that YAML cannot read: the object's own line has to do.
    return best
