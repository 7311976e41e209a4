"""Weighs what the cluster reports about a claim against what its objects predict. The report wins."""

from provisioner.diagnose.explain import reported
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.evidence import LONG_WAIT
from provisioner.kube.api.types import Claim
from provisioner.volumes.builder import source_of

_FAILED_CHANGES = ("ControllerResizeError", "NodeResizeError", "ModifyVolumeError")
_LONG_COPY = 1800  # Restoring or cloning a large volume takes its time.


def weigh(cluster: Cluster, claim: Claim, report: ClaimReport) -> ClaimReport:
    """For a claim that should get its volume now, or as soon as its pod is placed."""
    warnings = cluster.evidence.warnings_of("PersistentVolumeClaim", claim.metadata)
    names = (claim.metadata.name, claim.metadata.namespace)
    if not report.ok:
        report.warnings += [reported.from_event(event, names).summary for event in warnings[:1]]
        return report
    if report.state == "Bound":
        # A warning from before the claim was bound is history, but one about resizing or modifying it is not.
        later = [event for event in warnings if event.reason != "ProvisioningFailed"]
        report.warnings += [
            f"Claim {report.name} has the warning {e.reason}: {reported.quoted(e.message)}." for e in later[:1]
        ]
        # Events expire, but these conditions stay for as long as the failure does.
        report.warnings += [
            f"Claim {report.name} has the condition {condition.type}: {reported.quoted(condition.message)}."
            for condition in claim.status.conditions
            if condition.type in _FAILED_CHANGES and condition.status == "True"
        ]
        return report
    problem = cluster.evidence.sidecar_problem(report.driver) if report.request else None
    if problem is None and warnings:
        problem = reported.from_event(warnings[0], names)
    problem = problem or _long_wait(cluster, claim, report)
    return report.stuck(problem) if problem else report


def _long_wait(cluster: Cluster, claim: Claim, report: ClaimReport) -> Problem | None:
    if claim.metadata.created_at is None or report.state == "WaitingForPod":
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
    elif report.state == "Binding":
        awaited = f"Kubernetes to bind it to a PV of class {report.storage_class!r}"
        remedy = "Check that kube-controller-manager runs, and see its log."
    else:
        awaited = f"the provisioner or populator of class {report.storage_class}"
        remedy = "Check that it is installed and running, and see its log."
    return Problem(
        f"It has waited {waited} for {awaited}, and no event says why.",
        remedy,
        f"The claim has waited long for {awaited}, and no event says why.",
    )
