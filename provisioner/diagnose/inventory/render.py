"""The answer of volumes, for people and for spreadsheets."""

import csv
import sys

import msgspec

from provisioner.diagnose.inventory.reports import Inventory, VolumeRow
from provisioner.diagnose.terminal import Terminal, text
from provisioner.diagnose.wording import counted, duration
from provisioner.kube.api.quantity import format_bytes

_HEADERS = ("NAME", "STATE", "CLAIM", "CLASS", "ZONE", "SIZE", "POLICY", "AGE")
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_UNITS = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def show_inventory(now: float, page: Terminal, report: Inventory, notes: list[str]) -> None:
    """The rows are never wrapped, so that grep and sort can take them."""
    if report.volumes:
        lines = [_HEADERS, *(_cells(now, page, row) for row in report.volumes)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
        print()
    page.pairs(
        ((name, f"{counted(total.volumes, 'PV')}, {_size(total.bytes)}") for name, total in report.totals.items()),
        indent=0,
    )
    unfinished = [
        f"Work on PV {row.name} is under way, or was interrupted. `{row.unfinished}` finishes it."
        for row in report.volumes
        if row.unfinished
    ]
    page.footer([*unfinished, *notes])


def write_csv(_: Terminal, report: Inventory, notes: list[str]) -> None:
    """The columns are the fields of the JSON. Notes go to standard error."""
    writer = csv.writer(sys.stdout)
    writer.writerow(field.encode_name for field in msgspec.structs.fields(VolumeRow))
    for row in report.volumes:
        writer.writerow(map(_csv_cell, msgspec.to_builtins(row).values()))
    for note in notes:
        print(text(note).plain, file=sys.stderr)


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    plain = _one_line(value)
    return f"'{plain}" if plain.lstrip().startswith(_FORMULA_STARTS) else plain


def _cells(now: float, page: Terminal, row: VolumeRow) -> tuple[str, ...]:
    age = duration(max(now - row.created.timestamp(), 0)) if row.created else ""
    zones = page.names(row.zones, joint=",")
    cells = (row.name, row.state, row.claim, row.storage_class, zones, _size(row.bytes), row.reclaim_policy, age)
    return tuple(_one_line(cell) or "-" for cell in cells)


def _one_line(words: str) -> str:
    return words if words.isprintable() else repr(words)[1:-1]


def _size(size: int) -> str:
    """Exact if that is short, and otherwise rounded."""
    exact = format_bytes(size)
    if len(exact) <= len("1023Mi") or size < 1024:
        return exact
    power = min((size.bit_length() - 1) // 10, len(_UNITS))
    return f"{size / 1024**power:.1f}{_UNITS[power - 1]}"
