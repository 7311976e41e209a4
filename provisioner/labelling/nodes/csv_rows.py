"""The rows of an inventory that a spreadsheet has saved. The `csv` module reads them; this finds the table."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from provisioner.kube.api.names import is_dns_subdomain, is_label_value
from provisioner.labelling.nodes.labels import HOST, RACK
from provisioner.labelling.nodes.rows import NODE, Cell, Row, check_spelling, field_named, trimmed
from provisioner.textfiles import FileError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_LINES_OF_A_HEADER = 10  # A heading that wraps takes several.


class Table(NamedTuple):
    lines_above: int
    delimiter: str


class _Header(NamedTuple):
    fields: list[str | None]  # For each column. None is one that we skip.
    starts_with_notes: bool  # The first column has a heading, but is none of ours.

    def fits(self, cells: list[str]) -> bool:
        """Whether these cells would make a valid row."""
        own = {field: trimmed(cell) for field, cell in zip(self.fields, cells, strict=False) if field}
        return len(own) > 1 and is_dns_subdomain(own.get(NODE, "").lower()) and all(map(is_label_value, own.values()))

    def is_comment(self, cells: list[str]) -> bool:
        """In a column of tickets or row numbers, # starts no comment."""
        return cells[0].startswith("#") and not (self.starts_with_notes and self.fits(cells))


def find_table(lines: Sequence[str]) -> Table | None:
    """The header row. A title may name the fields too, so the last such row before the data counts.

    Its delimiter is the one with which `csv.reader` gives our headings. `csv.Sniffer` would go by frequencies, and
    takes the wrong one where a table with semicolons has commas in its notes.
    """
    found = None
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        candidate = lines[number : number + _LINES_OF_A_HEADER]
        delimiters = [each for each in _DELIMITERS if _is_header(_first_record(candidate, each))]
        if delimiters:
            found = Table(number, delimiters[0])
        elif found and any(map(str.isalnum, line)):
            break
    return found


def csv_rows(lines: Sequence[str], table: Table) -> Iterator[Row]:
    """A later header row starts a table of its own. Raises FileError."""
    records = _records(lines, table)
    header = _header_of(*next(records))
    for cells, line in records:
        swallowed = (inner.split(table.delimiter) for cell in cells for inner in cell.split("\n")[1:])
        if any(map(header.fits, swallowed)):
            raise FileError(line, "a quote is not closed, and takes in the rows below. Close or remove it")
        if header.is_comment(cells):
            continue
        if _is_header(cells):
            header = _header_of(cells, line)
        elif any(cells[len(header.fields) :]):
            raise FileError(line, f"it has more cells than the header's {len(header.fields)}. Remove the others")
        else:
            yield {field: Cell(cell, line) for field, cell in zip(header.fields, cells, strict=False) if field}


def _records(lines: Sequence[str], table: Table) -> Iterator[tuple[list[str], int]]:
    """The cells of each record that is not blank, and the line on which it starts."""
    reader = csv.reader(lines[table.lines_above :], delimiter=table.delimiter, skipinitialspace=True)
    line = table.lines_above + 1
    try:
        for cells in reader:
            if any(cells):
                yield list(map(trimmed, cells)), line
            line = table.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise FileError(line, f"this is not CSV: {error}") from None


def _first_record(lines: Sequence[str], delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    return []


def _is_header(cells: list[str]) -> bool:
    fields = set(map(field_named, cells))
    return NODE in fields and not fields.isdisjoint((HOST, RACK))


def _header_of(cells: list[str], line: int) -> _Header:
    fields = list(map(field_named, cells))
    for field in (NODE, HOST, RACK):
        if fields.count(field) > 1:
            raise FileError(line, f"two columns are called {field}. Keep one")
    check_spelling(cells, line)
    return _Header(fields, starts_with_notes=bool(cells[0]) and not fields[0])
