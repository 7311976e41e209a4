"""The headline figures as an SVG. It has no background, and only mid tones, which show on light and dark pages."""

from collections.abc import Iterator, Sequence
from html import escape
from statistics import median

from hack.bench import BenchError
from hack.bench.results import BURST, CPU, LONE, OURS, PEAK, PEER, START, Results, Section, rounded

_ROWS = {PEAK: "less", CPU: "less", BURST: "more", LONE: "less", START: "less"}
_INK = "#737c87"
_COLOURS = {OURS: "#2f81f7", PEER: "#c98a2b"}
_LABELS, _COLUMN, _LONGEST_BAR = 160, 345, 230
_TOP, _ROW, _BAR, _GAP = 70, 56, 16, 4


def _text(x: float, y: float, words: str, size: int = 13, weight: int = 400) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" font-weight="{weight}">{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, who: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{_COLOURS[who]}"/>'


def _row(top: int, figure: str, columns: Sequence[Section], sides: Sequence[str]) -> Iterator[str]:
    """All bars of a row start at zero and share one scale."""
    name, _, unit = figure.rpartition(", ")
    width = _LABELS + _COLUMN * len(columns)
    yield f'<path d="M0 {top}H{width}" stroke="{_INK}" stroke-opacity="0.3"/>'
    yield _text(0, top + 25, name, 14, 600)
    yield _text(0, top + 42, f"{_ROWS[figure]} is better", 12)
    medians = {
        (column, line): median(samples)
        for column, section in enumerate(columns)
        for line, who in enumerate(sides)
        if (samples := section.of(who, figure))
    }
    longest = max(medians.values(), default=0) or 1
    margin = (_ROW - len(sides) * (_BAR + _GAP) + _GAP) // 2
    for (column, line), value in medians.items():
        x, y = _LABELS + column * _COLUMN, top + margin + line * (_BAR + _GAP)
        length = max(1, _LONGEST_BAR * value / longest)
        yield _box(x, y, length, _BAR, sides[line])
        yield _text(x + length + 6, y + 12.5, f"{rounded(value)} {unit}")


def svg(results: Results) -> str:
    columns = [found for key in ("small", "large") if (found := results.sections.get(key)) and found.samples]
    if not columns:
        raise BenchError("The chart needs figures of the scenario small or large, and there are none.")
    sides = [who for who in (OURS, PEER) if any(who in section.samples for section in columns)]
    titles = [section.title.partition(";")[0] for section in columns]
    parts = []
    for line, who in enumerate(sides):
        x = _LABELS + line * 150
        parts += [_box(x, 8, 14, 14, who), _text(x + 20, 20, results.name_of(who), 14)]
    parts += [_text(_LABELS + column * _COLUMN, _TOP - 12, title, 15, 600) for column, title in enumerate(titles)]
    for row, figure in enumerate(_ROWS):
        parts += _row(_TOP + row * _ROW, figure, columns, sides)
    width, height = _LABELS + _COLUMN * len(columns), _TOP + _ROW * len(_ROWS)
    about = f"{' and '.join(map(results.name_of, sides))} at {' and at '.join(titles)}"
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" fill="{_INK}" font-family="Segoe UI, Helvetica, Arial, sans-serif">'
    )
    return "\n".join([head, f"<title>{escape(about)}</title>", *parts, "</svg>\n"])
