"""What `move` and `rebind` show to people: their progress on standard error, and their report on standard output."""

import math
import time
from collections import Counter

from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from provisioner.diagnose.terminal import text
from provisioner.diagnose.wording import counted, listed
from provisioner.repair.console import plain_console
from provisioner.repair.swap.outcomes import SUCCESSES, ClaimChange, Outcome, Report, Status


def _title(outcome: Outcome) -> str:
    return f"{outcome.namespace}/{','.join(change.name for change in outcome.claims)}"


class ProgressDisplay:
    """On a terminal, one live line for each group in hand. Elsewhere, as in a Job's log, a line for each step."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        self._live = Progress(*columns, console=self._console, transient=True)
        self._lines: dict[str, TaskID] = {}
        self._began = time.monotonic()
        self._expected = 0
        self._finished = 0

    def close(self) -> None:
        if self._live.live.is_started:
            self._live.stop()

    def expect(self, count: int) -> None:
        self._expected += count
        if count and self._console.is_terminal:
            self._live.start()

    def step(self, outcome: Outcome, activity: str) -> None:
        title, activity = _title(outcome), text(activity).plain  # It may quote a driver or an event.
        if not self._console.is_terminal:
            self._print(f"{title}: {activity}")
        elif title in self._lines:
            self._live.update(self._lines[title], description=f"{title}: {activity}")
        else:
            self._lines[title] = self._live.add_task(f"{title}: {activity}")

    def done(self, outcome: Outcome) -> None:
        title = _title(outcome)
        if title in self._lines:
            self._live.remove_task(self._lines.pop(title))
        self._finished += 1
        self._print(f"{title}: {outcome.status} ({self._finished} of {self._expected})")

    def _print(self, line: str) -> None:
        self._console.print(f"[{time.monotonic() - self._began:4.0f} s] {line}")


def print_report(report: Report) -> None:
    console = plain_console(stderr=False)
    for group in report.groups:
        heading = f"{listed('claim', (change.name for change in group.claims))} in namespace {group.namespace}"
        console.print(text(f"{group.status.capitalize()}: {heading}", "green" if group.status in SUCCESSES else "red"))
        for line in filter(None, _lines_of(group)):
            console.print(text(f"  {line}"))
        console.print()
    for note in report.notes:
        console.print(note)
    console.print(_summary(report), style="bold")


def _lines_of(group: Outcome) -> list[str]:
    lines = [_describe(change) for change in group.claims]
    if group.status is Status.PLANNED:
        if group.pods:
            lines.append(f"Stops {listed('pod', group.pods, most=10)}, by eviction.")
        if any(change.volume for change in group.claims):
            lines.append("Keeps each old disk, as a Released PV with the policy Retain.")
    if group.downtime_seconds is not None:
        lines.append(f"The pods were down for at most {math.ceil(group.downtime_seconds)} s.")
    lines += [f"{group.cause} {group.remedy}".strip(), *group.notes]
    if group.go_back:
        lines += [f"The old disk of {each.name} is kept as PV {each.kept_volume}." for each in group.claims]
        lines += ["To go back, which leaves out what is written from now on:", f"  {group.go_back} --apply"]
    if group.free_old_disks:
        lines += ["To delete the old disks for good, once you have checked the data:", f"  {group.free_old_disks}"]
    return lines


def _describe(change: ClaimChange) -> str:
    if change.given_volume:
        return f"{change.name}: the disk of PV {change.given_volume}, with the policy Retain"
    parts = []
    if change.to_zone and change.from_zones != [change.to_zone]:
        origin = f"from {listed('zone', change.from_zones)} " if change.from_zones else ""
        parts.append(f"{origin}to zone {change.to_zone}")
    if change.to_class and change.to_class != change.from_class:
        parts.append(f"from class {change.from_class or 'none'} to class {change.to_class}")
    return f"{change.name}: {', and '.join(parts) or 'a new disk in the same zone'}" if change.to_class else ""


def _summary(report: Report) -> str:
    counts: Counter[Status] = Counter()
    for group in report.groups:
        counts[group.status] += len(group.claims)
    if not counts:
        return "No claim matches, so there is nothing to do."
    summary = ", ".join(f"{counted(counts[status], 'claim')} {status}" for status in Status if counts[status])
    return f"{summary}. Nothing was changed: add --apply." if counts[Status.PLANNED] else f"{summary}."
