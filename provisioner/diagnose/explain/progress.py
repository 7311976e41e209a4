"""Weighs what the cluster reports about a claim against what its objects predict. The report wins."""

from provisioner.diagnose.explain import reported
from provisioner.diagnose.explain.prediction import predict_claim
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.evidence import LONG_WAIT
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.builder import source_of
from provisioner.volumes.volume_request import CLAIM

_LONG_COPY = 1800  # Restoring or cloning a large volume takes its time.


def judge_binding(cluster: Cluster, claim: Claim, node: str = "", free_volume: Volume | None = None) -> ClaimReport:
    """Whether the claim has or gets a volume. `node` and `free_volume` are as for `predict_claim`."""
    report = predict_claim(cluster, claim, claim.selected_node or node, free_volume).report
    if report.state in ("Bound", "WaitingForPod"):
        return report
    names = (claim.metadata.name, claim.metadata.namespace, report.storage_class, report.node)
    events = cluster.evidence.warnings_of("PersistentVolumeClaim", claim.metadata)
    last_warning = reported.from_event(events[0], names) if events else None
    if not report.ok:
        report.warnings += [last_warning.summary] if last_warning else []
        problem = _stuck_source(cluster, claim, report)
    else:
        problem = cluster.evidence.sidecar_problem(report.driver) if report.request else None
        problem = problem or last_warning or _long_wait(cluster, claim, report)
    return report.stuck(problem) if problem else report


def _stuck_source(cluster: Cluster, clone: Claim, report: ClaimReport) -> Problem | None:
    """A clone waits for its source to be bound. A source that is a copy is not followed, as that can go round."""
    source = source_of(clone)
    if source is None or source.kind != CLAIM or clone.spec.volume_name:
        return None
    original = cluster.state.claims.get((source.namespace, source.name))
    if original is None or original.spec.volume_name or source_of(original):
        return None
    problem = judge_binding(cluster, original).problem
    return (
        problem._replace(summary=f"{report.summary} Claim {source.name} is stuck. {problem.summary}")
        if problem
        else None
    )


def _long_wait(cluster: Cluster, claim: Claim, report: ClaimReport) -> Problem | None:
    if claim.metadata.created_at is None:
        return None
    if report.state == "Unknown" and not cluster.users(claim):  # It may only be waiting for a pod.
        return None
    began = [claim.metadata.created_at]
    if report.node:
        if not claim.selected_node:
            return None
        # Nothing records when the node was selected. It cannot have been before the node and a pod were there.
        began += [pod.metadata.created_at or 0 for pod in cluster.users(claim)]
        if node := cluster.state.nodes.get(report.node):
            began.append(node.metadata.created_at or 0)
    waited = cluster.evidence.long_wait(*began, limit=_LONG_COPY if source_of(claim) else LONG_WAIT)
    if not waited:
        return None
    if report.request:
        awaited = f"the sidecar of {report.driver}"
        remedy = (
            f"Check that the driver {report.driver} is installed, that its sidecar runs and can reach the driver's "
            "socket, and see their logs. Events expire after an hour, so an earlier refusal may have left none."
        )
    elif report.state == "Unknown":
        awaited = "a volume"
        remedy = "Check that its class exists, and that the class has a provisioner that runs or a free PV that fits."
    elif report.state == "Binding":
        awaited = f"Kubernetes to bind it to a PV of class {report.storage_class!r}"
        remedy = "Check that kube-controller-manager runs, and see its log."
    else:
        awaited = f"the provisioner or populator of class {report.storage_class}"
        remedy = "Check that it is installed and running, and see its log."
    source = claim.spec.data_source_ref or claim.spec.data_source
    filled_from = f" Its data source is the {source.kind} {source.name}." if source else ""
    return Problem(
        f"It has waited {waited} for {awaited}, and no event says why.{filled_from}",
        remedy,
        f"The claim has waited long for {awaited}, and no event says why.",
    )
