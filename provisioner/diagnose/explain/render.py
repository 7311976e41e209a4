"""The answers of explain, for people."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from provisioner.diagnose import remedies
from provisioner.diagnose.explain.reports import ClaimReport, NodeGroup, ObjectReport, PodReport, Triage, VolumeReport
from provisioner.diagnose.explain.triage import CLAIM, POD, VOLUME, title
from provisioner.diagnose.reports import Cause, Json, LateJson
from provisioner.diagnose.terminal import BAD, FAINT, GOOD, Row, Terminal, hanging, text, verdict_style
from provisioner.diagnose.wording import counted, describe_terms, sentence
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import NodeSelector

_MOST_ZONES = 12
_MOST_GROUPS = 6
_MOST_CAUSES = 20
_MOST_OBJECTS = 6
_MOST_WARNINGS = 10
_TITLES = {
    "volumeAffinity": "volume",
    "volumeZone": "PV zone",
    "selectedNode": "claim",
    "staticVolume": "free PV",
    "allowedTopologies": "class",
    "driverTopology": "keys",
    "nodeSelector": "selector",
    "nodeAffinity": "node aff.",
    "podAffinity": "pod aff.",
    "podAntiAffinity": "anti-aff.",
    "existingAntiAffinity": "others",
    "topologySpread": "spread",
    "volumeLimit": "limit",
    "removedPlugin": "plugin",
    "lifecycleMode": "mode",
    "readWriteOnce": "in use",
    "volumeDeleted": "PV",
    "sameVolume": "volumes",
    "totalCapacity": "capacity",
}


def _headline(page: Terminal, subject: str, report: ObjectReport) -> None:
    page.headline(subject, report.ok, report.summary, confirmed=report.confirmed)


def _remedy(page: Terminal, report: ObjectReport) -> None:
    if report.remedy:
        page.heading("Remedy")
        page.show(text(report.remedy), 2)


def show_triage(subject: str, page: Terminal, report: Triage, notes: list[str]) -> None:
    page.headline(subject, report.ok, report.summary, confirmed=report.confirmed)
    shown = report.groups if page.wide else report.groups[:_MOST_CAUSES]
    for group in shown:
        page.heading(f"{counted(len(group.objects), 'object')}: {group.cause}")
        rows = {
            "Objects": page.names(group.objects, _MOST_OBJECTS),
            "The first": group.example if group.example != group.cause else "",
            "Remedy": group.remedy,
        }
        page.pairs((label, words) for label, words in rows.items() if words)
    if len(shown) < len(report.groups):
        page.heading(f"and {counted(len(report.groups) - len(shown), 'more cause')}; see -o wide")
    by_kind: dict[str, Sequence[ObjectReport]] = {POD: report.pods, CLAIM: report.claims, VOLUME: report.volumes}
    named = {title(kind, (one.namespace, one.name)): one for kind, reports in by_kind.items() for one in reports}
    if named:
        page.heading("Each object")
        page.pairs(_object_row(page, name, one) for name, one in named.items())
    warnings = report.warnings if page.wide else report.warnings[:_MOST_WARNINGS]
    if len(warnings) < len(report.warnings):
        warnings = [*warnings, f"And {counted(len(report.warnings) - len(warnings), 'more warning')}; see -o wide."]
    page.footer([*warnings, *notes], report.not_judged)


def _object_row(page: Terminal, name: str, report: ObjectReport) -> Row:
    style = verdict_style(ok=report.ok, confirmed=report.confirmed)
    return Text.assemble(page.mark(style), " ", text(name)), report.summary


def show_volume(page: Terminal, report: VolumeReport, notes: list[str]) -> None:
    _headline(page, f"PV {report.name}", report)
    _remedy(page, report)
    page.heading("Where it stands")
    facts = {
        "Phase": report.phase,
        "Claim": report.claim,
        "Class": report.storage_class,
        "Driver": report.driver,
        "Reclaim policy": report.reclaim_policy,
        "Node affinity": _described(report.node_affinity) or "none",
        "Attached to": page.names(report.attached_to),
    }
    page.pairs((label, value) for label, value in facts.items() if value)
    page.footer([*report.warnings, *notes])


def show_claim(page: Terminal, report: ClaimReport, notes: list[str]) -> None:
    _headline(page, f"Claim {report.namespace}/{report.name}", report)
    _remedy(page, report)
    page.heading("Where it stands")
    facts = {"State": report.state, "Class": report.storage_class, "Driver": report.driver, "Node": report.node}
    page.pairs((label, value) for label, value in (facts | {"PV": report.volume}).items() if value)
    if report.request:
        page.heading("The sidecar's CreateVolume request")
        page.pairs(_request_rows(page, report.request))
    if report.request or report.volume:
        page.heading(
            "The PV's node affinity" + (", if the driver takes the first preferred place" if report.request else "")
        )
        page.show(text(_affinity(report)), 2)
    page.footer([*report.warnings, *notes])


def _described(affinity: Json | None) -> str:
    return describe_terms(msgspec.convert(affinity["required"], NodeSelector)) if affinity else ""


def _affinity(report: ClaimReport) -> str:
    return _described(report.node_affinity) or ("left to the driver" if report.request else "none")


def _place(place: Json) -> str:
    return " and ".join(f"{key}={value}" for key, value in place["segments"].items())


def _places(page: Terminal, places: list[Json]) -> RenderableType:
    shown = places if page.wide or len(places) <= 5 else places[:4]
    rows = [(str(number), _place(place)) for number, place in enumerate(shown, 1)]
    return hanging(rows + ([("", f"and {len(places) - len(shown):,} more")] if len(shown) < len(places) else []), 1)


def _size(request: LateJson) -> str:
    return format_bytes(int(request["capacityRange"].get("requiredBytes", 0)))


def _request_rows(page: Terminal, request: LateJson) -> Iterator[Row]:
    yield "Name", request["name"]
    yield "Size", _size(request)
    for one in request.get("volumeCapabilities", ()):
        kind = "block" if "block" in one else one.get("mount", {}).get("fsType", "file system")
        yield "Access", f"{one['accessMode']['mode']}, {kind}"
    for label, field in (("Parameters", "parameters"), ("Mutable", "mutableParameters")):
        if field in request:
            yield label, "\n".join(f"{key}={value}" for key, value in sorted(request[field].items()))
    for kind, source in request.get("volumeContentSource", {}).items():
        yield "Source", " ".join([kind, *source.values()])
    for label, places in request.get("accessibilityRequirements", {}).items():
        yield label.title(), _places(page, places)


def show_pod(page: Terminal, report: PodReport, notes: list[str]) -> None:
    warnings = dict.fromkeys([*report.warnings, *(warning for claim in report.claims for warning in claim.warnings)])
    _headline(page, f"Pod {report.namespace}/{report.name}", report)
    # The pod's own remedy says more than its rules' if another object is behind them, or if data is at stake.
    if report.conflict and report.remedy == remedies.joined(cause.remedy for cause in report.conflict):
        page.heading("Remedies (lift any one of the rules that conflict)" if len(report.conflict) > 1 else "Remedy")
        page.pairs((_TITLES.get(cause.rule, cause.rule), cause.remedy) for cause in report.conflict)
    else:
        _remedy(page, report)
    if report.node_groups and not (report.node and report.feasible_nodes):
        page.heading("Nodes")
        _node_table(page, report)
        if report.rules:
            page.heading("Rules")
            page.pairs((_title(n, rule), sentence(rule.message)) for n, rule in enumerate(report.rules))
    if report.ranking:
        page.heading("Ranking by preferred terms")
        ranks = [(score, [one.node for one in same]) for score, same in groupby(report.ranking, lambda one: one.score)]
        page.pairs((f"{score:>3}", page.names(nodes)) for score, nodes in ranks[: None if page.wide else 5])
    if report.claims:
        page.heading("Claims")
        page.pairs((text(claim.name), claim_text(page, claim)) for claim in report.claims)
    if report.scheduler_message:
        page.heading("The scheduler last said")
        page.show(text(report.scheduler_message, FAINT), 2)
    page.footer([*warnings, *notes], report.not_judged)


def _title(number: int, rule: Cause) -> str:
    return f"{number + 1} {_TITLES.get(rule.rule, rule.rule)}"


def _node_table(page: Terminal, report: PodReport) -> None:
    """Nodes of one zone that the same rules exclude share a row. Many rules go by their numbers alone."""
    titles = [_title(n, rule) if len(report.rules) <= 4 else str(n + 1) for n, rule in enumerate(report.rules)]
    table = page.table("Zone", "", "Nodes", *titles)
    for column in table.columns[3:]:
        column.justify, column.no_wrap = "center", True
    zones = [(zone, list(groups)) for zone, groups in groupby(report.node_groups, lambda group: group.zone)]
    hidden: list[NodeGroup] = []
    if not page.wide and len(zones) > _MOST_ZONES:
        zones.sort(key=lambda zone: bool(zone[1][0].excluded_by))
        zones, hidden = zones[:_MOST_ZONES], [group for _, groups in zones[_MOST_ZONES:] for group in groups]
    for zone, groups in zones:
        shown = groups if page.wide else groups[:_MOST_GROUPS]
        hidden += groups[len(shown) :]
        for group in shown:
            table.add_row(
                text((zone or "(none)") if group is shown[0] else ""),
                page.mark(BAD if group.excluded_by else GOOD),
                text(page.names(group.nodes, 1 if len(group.nodes[0]) > 16 else 3), "" if group.excluded_by else GOOD),
                *(page.mark(BAD if n in group.excluded_by else FAINT) for n in range(len(titles))),
            )
    page.show(table, 2)
    if hidden:
        page.show(text(f"and {counted(sum(len(group.nodes) for group in hidden), 'more node')}; see -o wide", FAINT), 2)


def claim_text(page: Terminal, claim: ClaimReport, lead: str = "", node: str = "") -> RenderableType:
    """`node` has been named already."""
    if not claim.ok:
        return text(f"{lead}{claim.summary} {claim.remedy}".strip(), BAD)
    head, rows = claim.summary, []
    if claim.request:
        head = f"new, {_size(claim.request)} of class {claim.storage_class}"
        head += f", for node {claim.node}" if claim.node not in ("", node) else ""
        if wanted := claim.request.get("accessibilityRequirements"):
            rows.append(("request", _preference(page, wanted["preferred"])))
    if claim.request or claim.node_affinity:
        rows.append(("affinity", _affinity(claim)))
    return Group(text(lead + head), hanging(rows)) if rows else text(lead + head)


def _preference(page: Terminal, places: list[Json]) -> str:
    """The first place in full, and of the others only the values in which they differ from it."""
    first = places[0]["segments"]
    others = places[1:] if page.wide else places[1:4]
    if not others:
        return _place(places[0])
    changes = [
        "/".join(dict.fromkeys(value for key, value in place["segments"].items() if first.get(key) != value))
        for place in others
    ]
    hidden = len(places) - 1 - len(others)
    return f"{_place(places[0])}, else {', '.join(changes)}" + (f" and {hidden:,} more" if hidden else "")
