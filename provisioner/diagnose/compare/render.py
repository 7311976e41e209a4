"""The answer of compare, for people."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from rich.text import Text

from provisioner.diagnose.compare.reports import ActionKind, Comparison, StartAction, VolumeDifference, VolumeGroup
from provisioner.diagnose.terminal import BAD, FAINT, ODD, Terminal, text
from provisioner.diagnose.wording import counted
from provisioner.volumes.comparison import AFFINITY

_MOST_ROWS = 10
_ACTIONS: dict[ActionKind, tuple[str, str]] = {
    "create": ("make", "volume"),
    "delete": ("delete", "volume"),
    "addFinalizer": ("add a finalizer to", "object"),
    "removeFinalizer": ("remove a finalizer from", "object"),
}


def show_comparison(page: Terminal, report: Comparison, notes: list[str]) -> None:
    source = f", with the flags of {report.sidecar}" if report.sidecar else ""
    page.headline(f"Driver {report.driver}{source}", report.ok, report.summary, confirmed=report.confirmed)
    _differences(page, "Unintended differences", [one for one in report.differences if not one.intended], BAD)
    _differences(page, "Intended differences", [one for one in report.differences if one.intended], FAINT)
    _groups(page, "Changed since provisioning, which is no difference", report.drift, FAINT)
    _groups(page, "Not compared", report.not_compared, ODD)
    page.heading("A sidecar started now would")
    if not report.at_start:
        page.show(text("change nothing"), 2)
    _actions(page, report.at_start)
    if report.held_back:
        page.heading("It would not yet")
        _actions(page, report.held_back)
    page.footer(notes)


def _differences(page: Terminal, heading: str, differences: Sequence[VolumeDifference], style: str) -> None:
    """Intended ones are grouped by their reason and others by their field, each with one example."""
    groups = defaultdict(list)
    for difference in differences:
        groups[difference.reason if difference.intended else difference.field].append(difference)
    if groups:
        page.heading(heading)
    for alike in sorted(groups.values(), key=len, reverse=True):
        volumes = list(dict.fromkeys(difference.volume for difference in alike))
        example = next((difference for difference in alike if difference.field == AFFINITY), alike[0])
        lines = [text(f"{counted(len(volumes), 'PV')}: {page.names(volumes, 1)}", "cyan")]
        for shown in alike if page.wide else [example]:
            lines.append(text(f"{shown.field} of {shown.volume}"))
            lines.append(text(f"  theirs  {_spelled(shown.theirs)}"))
            lines.append(text(f"  ours    {_spelled(shown.ours)}"))
        if example.reason:
            lines.append(text(example.reason, FAINT))
        page.pairs([(page.mark(style), Text("\n").join(lines))], gap=1)


def _spelled(value: object) -> str:
    if value is None:
        return "(not set)"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _groups(page: Terminal, heading: str, groups: Sequence[VolumeGroup], style: str) -> None:
    if groups:
        page.heading(heading)
    shown = groups if page.wide else groups[:_MOST_ROWS]
    for group in shown:
        names = text(f"{counted(len(group.volumes), 'PV')}: {page.names(group.volumes, 1)}", "cyan")
        page.pairs([(page.mark(style), Text("\n").join([names, text(group.reason)]))], gap=1)
    if len(shown) < len(groups):
        page.show(text(f"and {len(groups) - len(shown):,} more; see -o wide", FAINT), 2)


def _actions(page: Terminal, actions: Sequence[StartAction]) -> None:
    for kind, (verb, noun) in _ACTIONS.items():
        alike = [action for action in actions if action.action == kind]
        if not alike:
            continue
        shown = alike if page.wide else alike[:_MOST_ROWS]
        page.show(text(f"{verb} {counted(len(alike), noun)}", ODD if kind == "delete" else ""), 2)
        page.pairs(((text(action.object, "cyan"), action.detail) for action in shown), indent=4)
        if len(shown) < len(alike):
            page.show(text(f"and {len(alike) - len(shown):,} more; see -o wide", FAINT), 4)
