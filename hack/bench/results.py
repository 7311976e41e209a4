"""Every sample of a run, as it is saved."""

import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from hack.bench import BenchError

Figures = dict[str, float]
OURS, PEER = "ours", "peer"
PEAK = "Peak memory, MiB"
CPU = "CPU per claim, ms"
BURST = "Burst, claims/s"
LONE = "Lone claim to PV, ms"
START = "Start to first PV, s"


class Section(Struct):
    title: str
    machine: str
    grown_from: str = ""
    samples: dict[str, dict[str, list[float]]] = {}  # By OURS or PEER, then by figure.
    failures: list[str] = []

    def add(self, who: str, figures: Figures) -> None:
        for name, value in figures.items():
            self.samples.setdefault(who, {}).setdefault(name, []).append(value)

    def of(self, who: str, figure: str) -> list[float]:
        return self.samples.get(who, {}).get(figure, [])

    def figures(self) -> list[str]:
        return list({name: None for figures in self.samples.values() for name in figures})


class Results(Struct):
    sections: dict[str, Section]
    peer_name: str = PEER

    def name_of(self, who: str) -> str:
        return "csi-provisioner" if who == OURS else self.peer_name

    def save(self, file: Path) -> None:
        """A run that is cut off here leaves the earlier file whole."""
        draft = file.with_name(f"{file.name}.part")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(file)


def load(files: Sequence[Path]) -> Results:
    """Where two files have a section, the later one counts: samples of different runs are never mixed."""
    merged = Results({})
    for file in files:
        try:
            found = msgspec.json.decode(file.read_text("utf-8-sig"), type=Results)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise BenchError(f"Cannot read {file}: {error}. Give a file that --json wrote.") from None
        merged.sections |= found.sections
        if found.peer_name != PEER:
            merged.peer_name = found.peer_name
    return merged


def rounded(value: float) -> str:
    """Three significant digits, but every digit before the point and at most three after it."""
    value = round(value, 3)
    if value == int(value):
        return f"{int(value):,}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{min(3, max(0, 2 - magnitude))}f}"
