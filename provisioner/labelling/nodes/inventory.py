"""An inventory of nodes, hosts and racks: CSV as spreadsheets save it, or YAML."""

import io
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import yaml

from provisioner.errors import UsageError
from provisioner.kube.api.names import is_dns_subdomain, is_label_value
from provisioner.labelling.nodes.csv_rows import csv_rows, find_table
from provisioner.labelling.nodes.labels import Machine, Placement
from provisioner.labelling.nodes.rows import EXPECTED, NODE, Cell, Row
from provisioner.labelling.nodes.yaml_rows import documents_in, yaml_rows
from provisioner.textfiles import FileError, text_of
from provisioner.topology.segments import short_list

MAX_BYTES = 4 << 20
_STILL_SECONDS = 0.2
_MISTAKES_SHOWN = 20
_NO_TABLE = f"found neither a header row nor a YAML list with {EXPECTED}. If this is a workbook, save it as CSV"
_LABEL_RULE = "Use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"


class Inventory:
    """A source for label-nodes. One that is `watched` waits for a change to end: half a name is a valid name too."""

    def __init__(self, path: Path, *, watched: bool = False, sleep: Callable[[float], object] = time.sleep) -> None:
        self._path = path
        self._watched = watched
        self._sleep = sleep
        self._content = self._read()
        self._placements = parse(self._content, str(path))

    def __call__(self, _: Mapping[str, Machine]) -> Mapping[str, Placement]:
        content = self._read() if self._watched else self._content
        if content != self._content:
            self._sleep(_STILL_SECONDS)
            if self._read() == content:
                self._placements = parse(content, str(self._path))
                self._content = content
        return self._placements

    def _read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read the inventory {self._path}: {error.strerror}.") from None


def parse(content: bytes, name: str) -> dict[str, Placement]:
    """An empty cell says nothing. Raises UsageError, with the line of every mistake."""
    if len(content) > MAX_BYTES:
        raise UsageError(f"The inventory {name} is larger than {MAX_BYTES >> 20} MiB. Keep only {EXPECTED}.")
    known: dict[str, Row] = {}
    try:
        rows = _rows(text_of(content), Path(name).suffix.lower())
        mistakes = [mistake for row in rows for mistake in _add_row(known, row)]
    except FileError as mistake:
        mistakes = [mistake]
    if mistakes:
        listed = short_list((f"line {each.line}: {each}." for each in mistakes), most=_MISTAKES_SHOWN, joint="\n  ")
        raise UsageError(f"The inventory {name} cannot be used, so nothing was changed.\n  {listed}")
    return {node: {field: cell.text for field, cell in row.items()} for node, row in known.items()}


def _rows(text: str, suffix: str) -> Iterable[Row]:
    """A file need not have a suffix, and in a ConfigMap it often has none. It is then CSV if it has a header row."""
    named_as_yaml = suffix in (".yaml", ".yml", ".json")
    lines = io.StringIO(text, newline=None).readlines()
    table = None if named_as_yaml else find_table(lines)
    if table:
        return csv_rows(lines, table)
    if suffix in (".csv", ".tsv") or not text.strip():
        raise FileError(1, _NO_TABLE)
    if named_as_yaml:
        return yaml_rows(documents_in(text))
    try:
        documents = list(documents_in(text))
    except FileError as error:
        raise FileError(error.line, f"{_NO_TABLE}. If it is YAML: {error}") from None
    if all(isinstance(document, yaml.ScalarNode) for document in documents):  # To YAML, any text is a scalar.
        raise FileError(1, _NO_TABLE)
    return yaml_rows(documents)


def _add_row(known: dict[str, Row], row: Row) -> list[FileError]:
    """Adds the row's host and rack to what is known of its node. Returns what is wrong with the row."""
    cells = {field: cell for field, cell in row.items() if cell.text}
    if not cells:
        return []
    name, line = cells.pop(NODE, Cell("", min(cell.line for cell in cells.values())))
    if not is_dns_subdomain(name.lower()):
        wrong = f"{name[:100]!r} is not a node's name" if name else "the node is missing"
        return [FileError(line, f"{wrong}. Give the name that kubectl get nodes shows")]
    earlier = known.setdefault(name.lower(), {})  # Kubernetes has only lower-case names.
    mistakes = []
    for field, cell in cells.items():
        if not is_label_value(cell.text):
            mistakes.append(
                FileError(cell.line, f"the {field} {cell.text[:100]!r} is not a label value. {_LABEL_RULE}")
            )
            continue
        first = earlier.setdefault(field, cell)
        if first.text != cell.text:
            both = f"{cell.text} here, but {first.text} on line {first.line}"
            mistakes.append(FileError(cell.line, f"node {name} is listed twice: its {field} is {both}. Keep one"))
    return mistakes
