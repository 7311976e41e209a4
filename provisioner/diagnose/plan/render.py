"""The answer of plan, for people."""

from collections.abc import Iterator

from rich.text import Text

from provisioner.diagnose.explain.render import claim_text
from provisioner.diagnose.plan.reports import ObjectPlan, Plan, Replica, WorkloadPlan
from provisioner.diagnose.terminal import BAD, FAINT, GOOD, ODD, Row, Terminal, text

_MOST_REPLICAS = 12
_MOST_FAILURES = 5


def show_plan(page: Terminal, report: Plan, notes: list[str]) -> None:
    page.headline("Plan", report.ok, report.summary, confirmed=report.confirmed)
    for refused in (one for one in report.objects if not one.ok):
        _object(page, refused)
    for workload in report.workloads:
        _workload(page, workload, GOOD if all(one.ok for one in report.objects) else ODD)
    if report.claims:
        page.heading("Claims without a pod")
        page.pairs((text(f"{claim.namespace}/{claim.name}"), claim_text(page, claim)) for claim in report.claims)
    shown = {warning for workload in report.workloads for warning in workload.warnings}
    page.footer([*(warning for warning in report.warnings if warning not in shown), *notes], report.not_judged)


def _object(page: Terminal, report: ObjectPlan) -> None:
    name = "/".join(filter(None, (report.namespace, report.name)))
    page.heading(f"{report.kind} {name}" + (report.made_by and f", which {report.made_by} would make"))
    rows: list[Row] = []
    for problem in report.problems:
        rows += [(page.mark(BAD), text(problem.message, BAD)), ("Remedy", problem.remedy)]
        rows += [("", f"{number}. {step}") for number, step in enumerate(problem.steps, 1)]
    if report.server_message and report.problems[0].rule != "apiServer":
        rows.append(("Server", text(report.server_message, FAINT)))
    page.pairs(rows)


def _workload(page: Terminal, workload: WorkloadPlan, placed_style: str) -> None:
    """A pod that has a place gets no tick while something that it may need would be refused."""
    page.heading(f"{workload.kind} {workload.namespace}/{workload.name}")
    placed = [one for one in workload.replicas if one.ok]
    failed = [one for one in workload.replicas if not one.ok]
    shown = workload.replicas if page.wide else [*placed[:_MOST_REPLICAS], *failed[:_MOST_FAILURES]]
    in_order = sorted(shown, key=lambda one: one.replica)
    page.pairs(row for replica in in_order for row in _replica_rows(page, replica, placed_style))
    if not workload.replicas:
        page.show(text("no replicas", FAINT), 2)
    if more := len(workload.replicas) - len(shown):
        unplaced = max(len(failed) - _MOST_FAILURES, 0)
        page.show(text(f"and {more:,} more, of which {unplaced:,} cannot be placed; see -o wide", FAINT), 2)
    remedies = dict.fromkeys(cause.remedy for one in shown for cause in one.conflict)
    warnings = [("Warning", text(warning, ODD)) for warning in workload.warnings]
    page.pairs([*(("Remedy", remedy) for remedy in remedies), *warnings])


def _replica_rows(page: Terminal, replica: Replica, placed_style: str) -> Iterator[Row]:
    label = Text.assemble(page.mark(placed_style if replica.ok else BAD), " ", text(replica.name))
    if not replica.node:
        yield label, text(replica.summary, BAD)
        return
    place = f"node {replica.node}" + (replica.zone and f" in zone {replica.zone}")
    yield label, Text.assemble(text(place), text(f" (of {replica.possible_nodes:,} possible)", FAINT))
    if replica.conflict:
        yield "", text(replica.summary, BAD)
    for claim in replica.claims:
        yield "", claim_text(page, claim, f"claim {claim.name}: ", replica.node)
