"""A summary of the claims and PVs that `explain -A` finds stuck."""

from collections.abc import Iterator, Sequence

from provisioner.diagnose.doctor.reports import Finding
from provisioner.diagnose.explain.triage import triage
from provisioner.diagnose.scheduler.cluster import Cluster


def stuck_findings(cluster: Cluster, others: Sequence[Finding]) -> Iterator[Finding]:
    """One finding for each cause. A PV that is already a problem among the `others` is not reported twice."""
    if not cluster.snapshot.live and not cluster.snapshot.nodes:
        return  # These are manifests, whose claims are yet to be made.
    reported = {name for finding in others if finding.severity == "problem" for name in finding.objects}
    for group in triage(cluster).groups:
        objects = [name for name in group.objects if name.startswith(("pvc/", "pv/")) and name not in reported]
        if objects:
            yield Finding(check="stuck", objects=objects, message=group.cause, way_out=group.way_out)
