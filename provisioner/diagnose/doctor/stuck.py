"""A summary of what `explain -A` finds stuck, or not at its desired state."""

import re
from collections.abc import Iterator, Sequence

from provisioner.diagnose.doctor.reports import Finding
from provisioner.diagnose.explain.reports import CauseGroup
from provisioner.diagnose.explain.triage import triage
from provisioner.diagnose.scheduler.cluster import Cluster

_TITLED_WARNING = re.compile(r"((?:pod|pvc|pv|sts|vs)/\S+): (.*)", re.DOTALL)


def stuck_findings(cluster: Cluster, others: Sequence[Finding]) -> Iterator[Finding]:
    """One finding for each cause. A PV that is already a problem among the `others` is not reported twice."""
    state = cluster.state
    if not state.live and not state.nodes:
        return  # These are manifests, whose claims are yet to be made.
    reported = {name for finding in others if finding.severity == "problem" for name in finding.objects}
    report = triage(cluster)
    for group in report.groups:
        yield from _of_group(group, reported)
    dead_sidecars = cluster.evidence.dead_sidecars()
    causes = {group.cause for group in report.groups}
    for driver, problem in dead_sidecars.items():
        if problem.cause not in causes:
            objects = [f"driver/{driver}"]
            yield Finding(
                check="stuck", severity="warning", objects=objects, message=problem.summary, remedy=problem.remedy
            )
    said = {problem.summary for problem in dead_sidecars.values()}
    for warning in report.warnings:
        titled = _TITLED_WARNING.fullmatch(warning)
        objects, message = ([titled[1]], titled[2]) if titled else ([], warning)
        if message not in said and reported.isdisjoint(objects):
            yield Finding(check="unsettled", severity="warning", objects=objects, message=message)
    is_empty_cluster = state.live and not state.claims and not state.volumes
    if not (report.confirmed or report.groups or report.warnings or is_empty_cluster):
        state.note_gap(report.summary)


def _of_group(group: CauseGroup, reported: set[str]) -> Iterator[Finding]:
    storage = [name for name in group.objects if name.startswith(("pvc/", "pv/"))]
    if not storage:  # A pod can be stuck for a cause that has nothing to do with its volumes.
        yield Finding(
            check="stuck", severity="warning", objects=group.objects, message=group.cause, remedy=group.remedy
        )
    elif objects := [name for name in storage if name not in reported]:
        yield Finding(check="stuck", objects=objects, message=group.cause, remedy=group.remedy)
