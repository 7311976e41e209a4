"""Results as Markdown, padded so that it also reads well in a terminal."""

from collections.abc import Iterator, Sequence
from statistics import median

from hack.bench.results import CPU, OURS, PEER, Results, Section, rounded


def summary(samples: Sequence[float]) -> str:
    if not samples:
        return ""
    middle, low, high = (rounded(pick(samples)) for pick in (median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Of the medians. Empty where it would mean nothing."""
    if not above or not below or median(above) < 0 or median(below) <= 0:
        return ""
    return f"{median(above) / median(below):.2f}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    rows = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    first, *others = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _section(results: Results, section: Section) -> Iterator[str]:
    yield f"### {section.title}"
    sides = [who for who in (OURS, PEER) if who in section.samples]
    if figures := section.figures():
        counts = sorted({len(section.of(who, figures[0])) for who in sides})
        runs = " or ".join(map(str, counts)) + (" run" if counts == [1] else " runs")
        rows = [[f"Figure ({runs})", *map(results.name_of, sides)]]
        rows += [[name, *(summary(section.of(who, name)) for who in sides)] for name in figures]
        if len(sides) == 2:
            ratios = ["Ratio", *(ratio(section.of(OURS, name), section.of(PEER, name)) for name in figures)]
            rows = [[*row, last] for row, last in zip(rows, ratios, strict=True)]
        yield _table(rows)
    yield from (f"Failed: {failure}" for failure in section.failures)


def _growth(results: Results, before: Section, after: Section) -> Iterator[str]:
    rows = [["Figure", *(section.title.partition(";")[0] for section in (before, after)), "Factor"]]
    for who in (OURS, PEER):
        for name in after.figures():
            old, new = before.of(who, name), after.of(who, name)
            if old and new and (name == CPU or name.endswith("MiB")):
                rows.append([f"{results.name_of(who)}: {name}", summary(old), summary(new), ratio(new, old)])
    if rows[1:]:
        yield f"### Growth to {rows[0][2]}"
        yield _table(rows)


def markdown(results: Results) -> str:
    sections = results.sections.values()
    parts = [f"Measured on {machine}." for machine in dict.fromkeys(section.machine for section in sections)]
    legend = "Each figure is a median, with the lowest and highest run in brackets."
    compared = any(PEER in section.samples for section in sections)
    parts.append(legend + (f" A ratio is {results.name_of(OURS)} ÷ {results.peer_name}." if compared else ""))
    for section in sections:
        parts += _section(results, section)
        if before := results.sections.get(section.grown_from):
            parts += _growth(results, before, section)
    return "\n\n".join(parts)
