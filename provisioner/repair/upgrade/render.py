"""What `upgrade-volumes` shows to people: its progress on standard error, and its report on standard output."""

from itertools import groupby

from rich.progress import MofNCompleteColumn, Progress

from provisioner.repair.console import plain_console
from provisioner.repair.upgrade.results import PLANNED, ReportedVolume, Result, ResultGroup, Status, UpgradeReport
from provisioner.topology.segments import short_list

_NAMESPACES_SHOWN = 8
_VOLUMES_SHOWN = 3  # For each namespace.
_PROGRESS_LINES = 10
_STYLES = {
    **dict.fromkeys((*PLANNED, Status.UPGRADED, Status.CONVERTED, Status.RESUMED), "green"),
    **dict.fromkeys((Status.UNFINISHED, Status.FAILED), "red"),
}


class ProgressDisplay:
    """A bar on a terminal. Elsewhere, as in a Job's log, about ten lines."""

    def __init__(self, *, every_volume: bool) -> None:
        self._every_volume = every_volume
        self._console = plain_console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=self._console, transient=True)
        self._task = self._bar.add_task("PVs", total=0)
        self._expected = 0
        self.finished = 0

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def expect(self, count: int) -> None:
        self._expected += count
        self._bar.update(self._task, total=self._expected)
        if count and self._console.is_terminal:
            self._bar.start()
        if count and self._every_volume:
            self._console.print(f"Working on {_count(count)}. One that is in use is converted when its pod restarts.")

    def done(self, result: Result) -> None:
        self.finished += 1
        self._bar.advance(self._task)
        step = max(self._expected // _PROGRESS_LINES, 1)
        milestone = self.finished % step == 0 or self.finished == self._expected
        if self._every_volume or (milestone and not self._console.is_terminal):
            self._console.print(f"[{self.finished}/{self._expected}] {result.status} {result.name}")


def print_report(report: UpgradeReport, *, wide: bool) -> None:
    console = plain_console(stderr=False)
    for group in report.groups:
        heading = f"{_count(len(group.volumes))} {group.status}: {group.summary}"
        console.print(heading, style=_STYLES.get(group.status, "yellow"))
        for line in _every_volume(group) if wide else _by_namespace(group):
            console.print(f"  {line}")
        if group.remedy:
            console.print(f"  {group.remedy}")
        console.print()
    counts = [f"{count:,} {status}" for status, count in report.counts.items()]
    summary = ", ".join([*counts, f"{report.nothing_to_do:,} with nothing to do."])
    if any(report.counts.get(status) for status in PLANNED):
        summary += " Nothing was changed: add --apply."
    console.print(summary, style="bold")


def _count(number: int) -> str:
    return "1 PV" if number == 1 else f"{number:,} PVs"


def _describe(volume: ReportedVolume) -> str:
    if volume.claim:
        detail = f"; {volume.detail}" if volume.detail else ""
        return f"{volume.claim} (PV {volume.name}{detail})"
    return f"{volume.name} ({volume.detail})" if volume.detail else volume.name


def _heading(namespace: str) -> str:
    return f"namespace {namespace}" if namespace else "no claim"


def _every_volume(group: ResultGroup) -> list[str]:
    return [f"{_heading(volume.namespace)}: {_describe(volume)}" for volume in group.volumes]


def _by_namespace(group: ResultGroup) -> list[str]:
    namespaces = [list(volumes) for _, volumes in groupby(group.volumes, lambda volume: volume.namespace)]
    namespaces.sort(key=len, reverse=True)
    lines = [
        f"{_heading(volumes[0].namespace)}: {short_list(map(_describe, volumes), most=_VOLUMES_SHOWN)}"
        for volumes in namespaces[:_NAMESPACES_SHOWN]
    ]
    if hidden := namespaces[_NAMESPACES_SHOWN:]:
        lines.append(f"and {_count(sum(map(len, hidden)))} in other namespaces. -o wide lists every PV.")
    return lines
