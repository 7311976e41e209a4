"""The layout of `--help`: what a command does, its examples and its own flags, on one screen."""

import argparse
import shutil
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

_WIDEST_PAGE = 120
_NARROWEST_PAGE = 60
_NAME_COLUMN = 28
# As in Go, a switch takes its value only after an equals sign.
SWITCH_VALUE = "[=BOOL]"


class Example(NamedTuple):
    purpose: str
    command_line: str


def paragraph(text: str, first_indent: str = "", indent: str = "") -> str:
    width = max(_NARROWEST_PAGE, min(shutil.get_terminal_size().columns, _WIDEST_PAGE))
    return textwrap.fill(text, width, initial_indent=first_indent, subsequent_indent=indent, break_on_hyphens=False)


def example_list(examples: Iterable[Example]) -> str:
    """No line of a command is wrapped, so that it can be copied."""
    return "\n".join(f"{paragraph(purpose, '  # ', '  # ')}\n  {command_line}" for purpose, command_line in examples)


def flag_list(actions: Iterable[argparse.Action]) -> str:
    """Operands come first."""
    margin = " " * _NAME_COLUMN
    rows = []
    for action in sorted(actions, key=lambda action: bool(action.option_strings)):
        if action.help == argparse.SUPPRESS or action.dest == "help":
            continue
        name = f"  {_spelling(action)}  "
        meaning = (action.help or "").replace("%%", "%")
        if meaning and len(name) <= _NAME_COLUMN:
            rows.append(paragraph(meaning, name.ljust(_NAME_COLUMN), margin))
        else:
            rows += [name.rstrip(), paragraph(meaning, margin, margin)]
    return "\n".join(filter(None, rows))


def _spelling(action: argparse.Action) -> str:
    choices = "|".join(map(str, action.choices or ()))
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    gap = "" if value == SWITCH_VALUE else " "
    return f"{', '.join(action.option_strings)}{gap}{value}".strip()
