"""A summary of what `explain -A` finds stuck."""

from collections.abc import Iterator, Sequence

from provisioner.diagnose.doctor.reports import Finding
from provisioner.diagnose.explain.triage import triage
from provisioner.diagnose.scheduler.cluster import Cluster


def stuck_findings(cluster: Cluster, others: Sequence[Finding]) -> Iterator[Finding]:
    """One finding for each cause. A PV that is already a problem among the `others` is not reported twice."""
    if not cluster.state.live and not cluster.state.nodes:
        return  # These are manifests, whose claims are yet to be made.
    reported = {name for finding in others if finding.severity == "problem" for name in finding.objects}
    groups = triage(cluster).groups
    for group in groups:
        storage = [name for name in group.objects if name.startswith(("pvc/", "pv/"))]
        if not storage:  # A pod can be stuck for a cause that has nothing to do with its volumes.
            yield Finding(
                check="stuck", severity="warning", objects=group.objects, message=group.cause, remedy=group.remedy
            )
        elif objects := [name for name in storage if name not in reported]:
            yield Finding(check="stuck", objects=objects, message=group.cause, remedy=group.remedy)
    causes = {group.cause for group in groups}
    for driver, problem in cluster.evidence.dead_sidecars().items():
        if problem.cause not in causes:
            objects = [f"driver/{driver}"]
            yield Finding(
                check="stuck", severity="warning", objects=objects, message=problem.summary, remedy=problem.remedy
            )
