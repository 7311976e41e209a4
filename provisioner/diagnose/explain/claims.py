"""Where a claim stands, through its whole life. One that waits for a pod is as stuck as all of its pods are."""

from collections.abc import Callable, Iterable

from provisioner.diagnose import remedies
from provisioner.diagnose.explain import doubts
from provisioner.diagnose.explain.changes import change_problem
from provisioner.diagnose.explain.holders import deletion_problem
from provisioner.diagnose.explain.pods import PodDiagnosis, mount_problem, user_warnings
from provisioner.diagnose.explain.prediction import predict_claim, source_warnings
from provisioner.diagnose.explain.progress import judge_binding
from provisioner.diagnose.explain.repairs import repair_problem
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.explain.snapshots import snapshot_problem
from provisioner.diagnose.explain.volumes import volume_problem
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.kube.api.pods import ClaimSource, Pod, PodSpec, PodVolume, Toleration
from provisioner.kube.api.types import BriefMeta, Claim

Diagnose = Callable[[Cluster, Pod], PodDiagnosis]


def explain_claim(cluster: Cluster, claim: Claim) -> ClaimReport:
    """The claim's own state, and for a bound one also what is wrong with its PV or its pods."""
    report = claim_report(cluster, claim)
    if report.state != "Bound":
        return report
    volume = cluster.state.volumes.get(report.volume)
    if volume and not volume.metadata.deletion_timestamp and (problem := volume_problem(cluster, volume)):
        return report.stuck(problem._replace(summary=f"Its PV is stuck. {problem.summary}"))
    if problem := mount_problem(cluster, claim):
        return report.stuck(problem)
    snapshots = (snapshot_problem(cluster, snapshot) for snapshot in cluster.snapshots_of(claim))
    report.doubted(problem.summary for problem in snapshots if problem)
    report.doubted(doubts.of_volume(cluster, volume) if volume else [])
    return report.doubted([*user_warnings(cluster, claim), *doubts.of_input(cluster.state, claim.metadata.namespace)])


def claim_report(cluster: Cluster, claim: Claim, diagnose: Diagnose = PodDiagnosis) -> ClaimReport:
    """`diagnose` lets a caller who judges the claim's pods as well do that work once."""
    report = judge_binding(cluster, claim)
    volume = cluster.state.volumes.get(claim.spec.volume_name)
    if claim.metadata.deletion_timestamp and not repair_problem(claim, volume):
        if problem := deletion_problem(cluster, claim):
            return report.stuck(problem)
    elif report.state == "Bound":
        if volume and (problem := change_problem(cluster, claim, volume)):
            report.stuck(problem)
    elif report.state == "WaitingForPod":
        report = _waiting(cluster, claim, report, diagnose)
    elif report.request and report.node:
        report.doubted(source_warnings(cluster, claim, cluster.nodes.named([report.node])))
    return report.doubted(doubts.of_claim(cluster, claim) if report.ok else [])


def _waiting(cluster: Cluster, claim: Claim, report: ClaimReport, diagnose: Diagnose) -> ClaimReport:
    users = [pod for pod in cluster.users(claim) if not pod.finished and not pod.metadata.deletion_timestamp]
    if users:
        return _waiting_for(((pod, diagnose(cluster, pod)) for pod in users), report)
    if "Node" in cluster.state.unread or not cluster.state.nodes:
        return report
    return _without_pod(cluster, claim, report)


def _waiting_for(users: Iterable[tuple[Pod, PodDiagnosis]], report: ClaimReport) -> ClaimReport:
    problems = []
    for pod, diagnosis in users:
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
        shared = next((rule.cause for rule, _ in rules if rule.cause), "")
        return report.stuck(
            Problem(
                f"{head} it: {'; '.join(clause for _, clause in rules)}.",
                remedies.joined(rule.remedy for rule, _ in rules),
                shared or f"{head} the claim: {'; '.join(rule.gist for rule, _ in rules)}.",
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
