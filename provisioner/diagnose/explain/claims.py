"""Where a claim stands. One that waits for a pod is as stuck as all of its pods are."""

from provisioner.diagnose.explain.pods import PodDiagnosis, stuck_user_warnings
from provisioner.diagnose.explain.prediction import predict_claim, source_warnings
from provisioner.diagnose.explain.progress import weigh
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.explain.volumes import volume_problem
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.diagnose.wording import listed
from provisioner.kube.api.pods import ClaimSource, Pod, PodSpec, PodVolume, Toleration
from provisioner.kube.api.types import BriefMeta, Claim
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM


def explain_claim(cluster: Cluster, claim: Claim) -> ClaimReport:
    """The claim's own state, and for a bound one also what is wrong with its PV or its pods."""
    report = claim_report(cluster, claim)
    volume = cluster.state.volumes.get(report.volume)
    if report.state != "Bound":
        return report
    if volume and not volume.metadata.deletion_timestamp and (problem := volume_problem(cluster, volume)):
        report.warnings.append(f"Its PV is stuck. {problem.summary}")
    else:
        report.warnings += stuck_user_warnings(cluster, claim)
    return report


def claim_report(cluster: Cluster, claim: Claim) -> ClaimReport:
    report = predict_claim(cluster, claim, claim.selected_node).report
    if claim.metadata.deletion_timestamp:
        return _being_deleted(cluster, claim, report)
    if report.state != "WaitingForPod":
        if report.request and report.node:
            report.warnings += source_warnings(cluster, claim, cluster.nodes.named([report.node]))
        return weigh(cluster, claim, report)
    users = [pod for pod in cluster.users(claim) if not pod.finished and not pod.metadata.deletion_timestamp]
    if users:
        return _waiting_for(cluster, claim, users, report)
    if "Node" in cluster.state.unread or not cluster.state.nodes:
        return report
    return _without_pod(cluster, claim, report)


def _being_deleted(cluster: Cluster, claim: Claim, report: ClaimReport) -> ClaimReport:
    """A pod that has a node keeps the claim for as long as the pod exists, even after it has ended."""
    meta = claim.metadata
    if users := [pod.metadata.name for pod in cluster.users(claim) if pod.spec.node_name or not pod.finished]:
        summary = f"It is being deleted, but is still in use by {listed('pod', users)}."
        cause = "The claim is being deleted, but is still in use by a pod."
        return report.stuck(Problem(summary, "Delete its pods, and the claim will go.", cause))
    overdue = cluster.evidence.long_wait(meta.deleted_at)
    if not overdue:
        report.confirmed = False
        report.warnings.append(f"Claim {meta.name} is being deleted.")
        return report
    held = f"it has the {listed('finalizer', meta.finalizers)}" if meta.finalizers else "it has not gone"
    if FINALIZERS[CLAIM] in meta.finalizers:
        remedy = "The sidecar keeps it while a clone of it is Pending. Let that clone finish, or delete it."
    else:
        remedy = "Check the controller that owns the finalizer. If that is gone for good, remove the finalizer."
    return report.stuck(
        Problem(f"It was deleted {overdue} ago, but {held}.", remedy, f"The claim was deleted, but {held}.")
    )


def _waiting_for(cluster: Cluster, claim: Claim, users: list[Pod], report: ClaimReport) -> ClaimReport:
    problems = []
    for pod in users:
        diagnosis = PodDiagnosis(cluster, pod)
        own = diagnosis.claims[report.name]
        if not own.ok:
            return own
        subject = f"It waits for pod {pod.metadata.name}"
        if (problem := diagnosis.problem) is None:
            outlook = f" What follows holds if that goes to {own.node}." if own.node else ""
            return own.in_state(
                "WaitingForPod", f"It waits for the scheduler to place pod {pod.metadata.name}.{outlook}"
            )
        if diagnosis.conflict:
            fate = f"cannot run on node {pod.spec.node_name}" if pod.spec.node_name else "no node can take"
            summary = f"{subject}, which {fate}: {diagnosis.conflict.because}."
            if diagnosis.complaint:
                report.warnings.append(f"The scheduler last said of pod {pod.metadata.name}: {diagnosis.complaint}")
            problems.append(problem._replace(summary=summary))
        else:
            problems.append(problem._replace(summary=f"{subject}, which is stuck. {problem.summary}"))
    return report.stuck(problems[0])


def _without_pod(cluster: Cluster, claim: Claim, report: ClaimReport) -> ClaimReport:
    """Judges the claim for a pod that has no rules of its own, and tolerates every taint."""
    volume = PodVolume(persistent_volume_claim=ClaimSource(report.name))
    spec = PodSpec(tolerations=(Toleration(operator="Exists"),), volumes=(volume,))
    verdict = Verdict(cluster, Pod(BriefMeta(namespace=report.namespace), spec))
    if rules := verdict.conflict():
        head = "No node could take a pod that uses"
        return report.stuck(
            Problem(
                f"{head} it: {'; '.join(clause for _, clause in rules)}.",
                " ".join(dict.fromkeys(rule.remedy for rule, _ in rules)),
                f"{head} the claim: {'; '.join(rule.gist for rule, _ in rules)}.",
            )
        )
    node = verdict.best_node
    report = predict_claim(cluster, claim, node, verdict.storage.free_volume(report.name, node)).report
    if not report.ok:
        return report
    if report.request and (problem := cluster.evidence.sidecar_problem(report.driver)):
        report.warnings.append(f"{problem.summary} {problem.remedy}")
    summary = f"It waits for a pod that uses it: none does yet. What follows holds if that goes to {node}."
    return report.in_state("WaitingForPod", summary)
