"""What keeps a deleted claim from going: a pod, a clone, a snapshot, or another finalizer."""

from provisioner.diagnose import remedies
from provisioner.diagnose.explain.pods import PodDiagnosis
from provisioner.diagnose.explain.progress import judge_binding
from provisioner.diagnose.explain.snapshots import is_ready, snapshot_problem
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.wording import listed
from provisioner.kube.api.types import Claim
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM

_SNAPSHOT_SOURCE = "snapshot.storage.kubernetes.io/pvc-as-source-protection"
_IN_USE = "kubernetes.io/pvc-protection"


def deletion_problem(cluster: Cluster, claim: Claim) -> Problem | None:
    """Whatever frees the claim also deletes its disk, unless the PV has the policy Retain."""
    problem = _held_by_pods(cluster, claim)
    if problem is None and (overdue := cluster.evidence.long_wait(claim.metadata.deleted_at)):
        problem = _held_by_clone(cluster, claim) or _held_by_snapshot(cluster, claim) or _held_by_finalizer(claim)
        problem = problem._replace(summary=f"It was deleted {overdue} ago, but {problem.summary}")
    if problem is None:
        return None
    return problem._replace(remedy=remedies.retain_before_claim_goes(cluster.state, claim, problem.remedy))


def _held_by_pods(cluster: Cluster, claim: Claim) -> Problem | None:
    """A pod that has a node keeps the claim for as long as the pod exists, even after it has ended."""
    users = [pod for pod in cluster.users(claim) if pod.spec.node_name or not pod.finished]
    if not users:
        return None
    summary = f"It is being deleted, but is still in use by {listed('pod', (pod.metadata.name for pod in users))}."
    for pod in users:
        if pod.metadata.deletion_timestamp and (problem := PodDiagnosis(cluster, pod).problem):
            return problem._replace(summary=f"{summary} Pod {pod.metadata.name} is stuck. {problem.summary}")
    remedy = "Delete its pods, and the claim will go."
    if claim.spec.volume_name:
        remedy += f" If it was deleted by mistake: {remedies.give_to_next_claim(claim)}"
    return Problem(
        summary,
        remedies.retain_before_pods_go(cluster.state, users, remedy),
        "The claim is being deleted, but is still in use by a pod.",
    )


def _held_by_clone(cluster: Cluster, claim: Claim) -> Problem | None:
    clones = cluster.pending_clones_of(claim) if FINALIZERS[CLAIM] in claim.metadata.finalizers else []
    if not clones:
        return None
    summary = f"the sidecar keeps it for its Pending {listed('clone', (clone.metadata.name for clone in clones))}."
    remedy = "Let each clone finish, or delete it."
    if problem := judge_binding(cluster, clones[0]).problem:
        summary += f" Claim {clones[0].metadata.name} is stuck. {problem.summary}"
        return Problem(summary, remedy, problem.cause)
    return Problem(summary, remedy, "The claim was deleted, but a clone of it is still Pending.")


def _held_by_snapshot(cluster: Cluster, claim: Claim) -> Problem | None:
    snapshots = cluster.snapshots_of(claim) if _SNAPSHOT_SOURCE in claim.metadata.finalizers else []
    unready = [snapshot for snapshot in snapshots if not is_ready(snapshot)]
    if not snapshots:
        return None
    if not unready:
        names = listed("VolumeSnapshot", (one.metadata.name for one in snapshots))
        held = f"the snapshot controller has not removed its finalizer {_SNAPSHOT_SOURCE}"
        remedy = "Check that the snapshot controller runs, and see its log."
        return Problem(f"{held}, though it has finished the {names}.", remedy, f"The claim was deleted, but {held}.")
    summary = f"it is kept for its unfinished {listed('VolumeSnapshot', (one.metadata.name for one in unready))}."
    remedy = "Let each snapshot finish, or delete it."
    if problem := snapshot_problem(cluster, unready[0]):
        return Problem(f"{summary} {problem.summary}", f"{remedy} {problem.remedy}", problem.cause)
    return Problem(summary, remedy, "The claim was deleted, but a snapshot of it is not ready yet.")


def _held_by_finalizer(claim: Claim) -> Problem:
    finalizers = claim.metadata.finalizers
    held = f"it has the {listed('finalizer', finalizers)}" if finalizers else "it has not gone"
    remedy = remedies.ASK_FINALIZER_OWNER
    if _IN_USE in finalizers:
        remedy = f"Look for a pod that still names the claim. {remedy}"
    return Problem(f"{held}.", remedy, f"The claim was deleted, but {held}.")
