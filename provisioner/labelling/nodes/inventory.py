"""An inventory of nodes, hosts and racks: CSV as spreadsheets save it, or YAML."""

import csv
import io
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import yaml

from provisioner.errors import UsageError
from provisioner.kube.api.names import is_dns_subdomain, is_label_value
from provisioner.labelling.nodes.labels import HOST, RACK, Machine, Placement
from provisioner.topology.segments import some

MAX_BYTES = 4 << 20
_NODE = "node"
_FIELDS = {"node": _NODE, "physicalhost": HOST, "rack": RACK}
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # Lines.
_WRAPPED_LINES = 10
_STILL_SECONDS = 0.2
_EXPECTED = "the fields node, physical-host and rack"


class _Cell(NamedTuple):
    text: str
    line: int


_Row = dict[str, _Cell]


class _Mistake(Exception):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(f"line {line}: {text}")


class Inventory:
    """A source for label-nodes. One that is `watched` waits for a change to end: half a name is a valid name too."""

    def __init__(self, path: Path, watched: bool = False) -> None:
        self._path, self._watched = path, watched
        self._raw = self._read()
        self._placements = parse(self._raw, str(path))

    def __call__(self, _: Mapping[str, Machine]) -> Mapping[str, Placement]:
        if self._watched and (raw := self._read()) != self._raw:
            time.sleep(_STILL_SECONDS)
            if self._read() == raw:
                self._placements, self._raw = parse(raw, str(self._path)), raw
        return self._placements

    def _read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read the inventory {self._path}: {error.strerror}.") from None


def parse(raw: bytes, name: str) -> dict[str, Placement]:
    """An empty cell says nothing. Raises UsageError, with the line of every mistake."""
    if len(raw) > MAX_BYTES:
        raise UsageError(f"The inventory {name} is larger than {MAX_BYTES >> 20} MiB. Keep only {_EXPECTED}.")
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"The inventory {name} is a workbook. Save it as CSV.")
    # Names are ASCII, so whatever else a legacy code page holds is in a title or a column that we skip.
    text = re.sub(r"\r+\n|\r", "\n", raw.decode(json.detect_encoding(raw), "replace")).rstrip("\x1a\0")
    try:
        placements, mistakes = _placements(_rows(text, Path(name).suffix.lower()))
    except _Mistake as mistake:
        placements, mistakes = {}, [mistake]
    if mistakes:
        listed = some(map(str, mistakes), most=20, joint="\n  ")
        raise UsageError(f"The inventory {name} cannot be used, so nothing was changed.\n  {listed}")
    return placements


def _rows(text: str, suffix: str) -> Iterable[_Row]:
    is_yaml = suffix in (".yaml", ".yml", ".json")
    if not is_yaml and (header := _find_header(text)):
        return _csv_rows(text, *header)
    if text.strip() and (is_yaml or re.search(r"(?m)^\s*[-\[{]|:(\s|$)", text)) and suffix not in (".csv", ".tsv"):
        rows = list(_yaml_rows(text))
        if rows and all(row.keys() == {_NODE} for row in rows):
            raise _Mistake(rows[0][_NODE].line, "no entry has the field physical-host or rack. Put them beside node.")
        return rows
    raise _Mistake(1, f"found neither a header row nor a YAML list with {_EXPECTED}.")


def _field(heading: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\W_]", "", heading).lower())


def _trimmed(text: str) -> str:
    return text.strip().strip("\ufeff\u200b").strip()


def _is_header(cells: list[str]) -> bool:
    fields = set(map(_field, cells))
    return _NODE in fields and not fields.isdisjoint((HOST, RACK))


def _find_header(text: str) -> tuple[int, str] | None:
    """The number of lines above it, and the delimiter. A title may name the fields too: the last before data wins."""
    lines, found = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], None
    for above, line in enumerate(lines):
        if delimiter := next((each for each in _DELIMITERS if _is_header(_first_row(lines[above:], each))), None):
            found = above, delimiter
        elif found and re.search(r"\w", line):
            break
    return found


def _first_row(lines: list[str], delimiter: str) -> list[str]:
    """A heading that wraps takes several lines."""
    with suppress(csv.Error):
        return next(csv.reader(lines[:_WRAPPED_LINES], delimiter=delimiter, skipinitialspace=True), [])
    return []


def _csv_rows(text: str, above: int, delimiter: str) -> Iterator[_Row]:
    """A later header starts a table of its own."""
    body = io.StringIO(text.split("\n", above)[-1] if above else text)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    header: list[str | None] = []
    line, first_is_text = above + 1, False
    try:
        for cells in reader:
            cells, start, line = [_trimmed(cell) for cell in cells], line, above + reader.line_num + 1
            if any(_is_row(inner.split(delimiter), header) for cell in cells for inner in cell.split("\n")[1:]):
                raise _Mistake(start, "a quote is not closed, and takes in the rows below. Close or remove it.")
            # In a column of tickets or row numbers, # starts no comment.
            comment = bool(cells) and cells[0].startswith("#") and not (first_is_text and _is_row(cells, header))
            if not header or (_is_header(cells) and not comment):
                header = _header(cells, start)
                first_is_text = bool(cells[0]) and not header[0]
            elif any(cells) and not comment:
                if any(cells[len(header) :]):
                    raise _Mistake(start, f"it has more cells than the header's {len(header)}. Remove the others.")
                yield {field: _Cell(cell, start) for field, cell in zip(header, cells, strict=False) if field}
    except csv.Error as error:
        raise _Mistake(line, f"this is not CSV: {error}.") from None


def _is_row(cells: list[str], header: list[str | None]) -> bool:
    own = {field: _trimmed(cell) for field, cell in zip(header, cells, strict=False) if field}
    return len(own) > 1 and is_dns_subdomain(own.get(_NODE, "").lower()) and all(map(is_label_value, own.values()))


def _header(cells: list[str], line: int) -> list[str | None]:
    header = list(map(_field, cells))
    for field in _FIELDS.values():
        if header.count(field) > 1:
            raise _Mistake(line, f"two columns are called {field}. Keep one.")
    _check_spelling([cell for cell in cells if not _field(cell)], set(header), line)
    return header


def _check_spelling(unknown: list[str], present: set[str | None], line: int) -> None:
    """Other fields are skipped, but not one that seems to stand for a field that is missing."""
    for missing in sorted({HOST, RACK} - present):
        for heading in unknown:
            lower = heading[:100].lower()
            if {*re.findall("[a-z]+", lower)} & {*missing.split("-")} or get_close_matches(lower, [missing], 1, 0.75):
                raise _Mistake(line, f"there is a field {heading[:100]!r}, but no {missing}. Rename it.")


def _yaml_rows(text: str) -> Iterator[_Row]:
    """Reads nodes, not values: they know their line, and a rack 010 or `no` stays as it was typed."""
    # JSON may be indented with tabs, which YAML forbids.
    try:
        loader = yaml.SafeLoader(text.replace("\t", " ") if text.lstrip().startswith(("[", "{")) else text)
        while loader.check_node():
            for entry, name in _entries(loader.get_node()):
                yield _yaml_row(loader, entry, name)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _Mistake(line, f"this is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise _Mistake(text.count("\n", 0, error.position) + 1, "it has a character that YAML forbids.") from None
    except RecursionError:
        raise _Mistake(1, f"it is nested too deeply. Write a list of entries with {_EXPECTED}.") from None


def _entries(document: yaml.Node | None) -> Iterator[tuple[yaml.Node, yaml.Node | None]]:
    """A list, lists under any keys, one entry, or entries by their node's name, which then comes with each."""
    if isinstance(document, yaml.SequenceNode):
        yield from ((entry, None) for entry in document.value if not _is_null(entry))
    elif isinstance(document, yaml.MappingNode) and not any(_field(str(k.value)) == _NODE for k, _ in document.value):
        lists = [value for _, value in document.value if isinstance(value, yaml.SequenceNode)]
        wrapped = [value for key, value in document.value if str(key.value).lower() == "nodes"]
        for inner in wrapped or lists:
            yield from _entries(inner)
        if not wrapped and not lists:
            yield from ((value, key) for key, value in document.value)
    elif document is not None and not _is_null(document):
        yield document, None


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _yaml_row(loader: yaml.SafeLoader, entry: yaml.Node, name: yaml.Node | None) -> _Row:
    line = entry.start_mark.line + 1
    if not isinstance(entry, yaml.MappingNode):
        raise _Mistake(line, f"expected an entry with {_EXPECTED}.")
    own = [field for key, _ in entry.value if (field := _field(str(key.value)))]
    if len(set(own)) < len(own):
        raise _Mistake(line, "this entry has a field twice. Is a dash missing before the next node?")
    loader.flatten_mapping(entry)
    values = {_NODE: name} if name else {}
    values |= {field: value for key, value in entry.value if (field := _field(str(key.value)))}
    _check_spelling([str(key.value) for key, _ in entry.value if not _field(str(key.value))], set(values), line)
    if not values:
        raise _Mistake(line, f"expected an entry with {_EXPECTED}.")
    row = {}
    for field, value in values.items():
        if not isinstance(value, yaml.ScalarNode):
            raise _Mistake(value.start_mark.line + 1, f"the {field} must be one value, not a list or a map.")
        row[field] = _Cell("" if _is_null(value) else _trimmed(value.value), value.start_mark.line + 1)
    return row


def _placements(rows: Iterable[_Row]) -> tuple[dict[str, Placement], list[_Mistake]]:
    known: dict[str, _Row] = {}
    mistakes = []
    for row in rows:
        cells = {field: cell for field, cell in row.items() if cell.text}
        if not cells:
            continue
        name, line = cells.pop(_NODE, _Cell("", min(cell.line for cell in cells.values())))
        if not is_dns_subdomain(name.lower()):
            wrong = f"{name[:100]!r} is not a node's name" if name else "the node is missing"
            mistakes.append(_Mistake(line, f"{wrong}. Give the name that kubectl get nodes shows."))
            continue
        seen = known.setdefault(name.lower(), {})  # Kubernetes has only lower-case names.
        for field, cell in cells.items():
            if not is_label_value(cell.text):
                rule = "Use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end."
                mistakes.append(_Mistake(cell.line, f"the {field} {cell.text[:100]!r} is not a label value. {rule}"))
            elif (first := seen.setdefault(field, cell)).text != cell.text:
                both = f"{cell.text} here, but {first.text} on line {first.line}"
                mistakes.append(_Mistake(cell.line, f"node {name} is listed twice: its {field} is {both}. Keep one."))
    return {name: {field: cell.text for field, cell in seen.items()} for name, seen in known.items()}, mistakes
