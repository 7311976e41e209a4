"""A terminal page. All that is written to it is plain text: users' names are never markup or escape codes."""

import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

Row = tuple[Text | str, RenderableType]
GOOD, BAD, ODD, FAINT = "green", "red", "yellow", "dim"
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDEST = 120
_UNBROKEN = 100_000


def text(words: str, style: str = "") -> Text:
    return Text(_UNSAFE.sub(lambda found: repr(found[0])[1:-1], words), style)


def verdict_style(*, ok: bool, confirmed: bool) -> str:
    """A tick needs evidence that all is well. That nothing was found is not enough."""
    if not ok:
        return BAD
    return GOOD if confirmed else ODD


def hanging(rows: Iterable[Row], gap: int = 2) -> Table:
    """Labels with text that hangs beside them."""
    grid = Table.grid(padding=(0, gap, 0, 0))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, words in rows:
        grid.add_row(
            text(label, FAINT) if isinstance(label, str) else label, text(words) if isinstance(words, str) else words
        )
    return grid


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with status 1, which here means that a problem was found."""
        raise BrokenPipeError


class Terminal:
    """Lines are wrapped for a terminal only, so that a log or grep gets whole sentences. `wide` shortens no list."""

    def __init__(self, wide: bool = False) -> None:
        self.wide = wide
        self._console = _Console(highlight=False, markup=False, emoji=False)
        wraps = sys.stdout.isatty() or "COLUMNS" in os.environ
        self._console.width = min(max(self._console.width, 40), _WIDEST) if wraps else _UNBROKEN
        self._plain = not self._console.encoding.startswith("utf")

    def mark(self, style: str) -> Text:
        marks = {GOOD: "✓+", BAD: "✗x", ODD: "!!", FAINT: "·."}
        return Text(marks[style][self._plain], style)

    def names(self, names: Sequence[str], most: int = 3, joint: str = ", ") -> str:
        if self.wide or len(names) <= most + 1:
            return joint.join(names)
        return f"{joint.join(names[:most])} and {len(names) - most:,} more"

    def show(self, what: RenderableType, indent: int = 0) -> None:
        for line in self._console.render_lines(Padding(what, (0, 0, 0, indent), expand=False), pad=False):
            joined = Text.assemble(*((piece.text, piece.style or "") for piece in line))
            joined.rstrip()
            self._console.print(joined, soft_wrap=True)

    def headline(self, subject: str, ok: bool, summary: str, *, confirmed: bool = True) -> None:
        style = verdict_style(ok=ok, confirmed=confirmed)
        self.show(text(subject, "bold"))
        self.pairs([(self.mark(style), text(summary, f"bold {style}"))], indent=0, gap=1)

    def heading(self, words: str) -> None:
        self._console.print()
        self.show(text(words, "bold"))

    def pairs(self, rows: Iterable[Row], indent: int = 2, gap: int = 2) -> None:
        if (grid := hanging(rows, gap)).row_count:
            self.show(grid, indent)

    def table(self, *headers: str) -> Table:
        table = Table(box=None, pad_edge=False, header_style=FAINT)
        for header in headers:
            table.add_column(text(header), overflow="fold")
        return table

    def footer(self, notes: Sequence[str], not_judged: Sequence[str] = ()) -> None:
        if notes or not_judged:
            self._console.print()
        self.pairs(((self.mark(ODD), text(note, ODD)) for note in notes), indent=0, gap=1)
        if not_judged:
            self.show(text(f"Not judged: {'; '.join(not_judged)}.", FAINT))
