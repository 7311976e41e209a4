"""Where a PV stands, and why one that should be gone is still there."""

from provisioner.diagnose import remedies
from provisioner.diagnose.explain import doubts, reported
from provisioner.diagnose.explain.attachments import attachment_problem, still_attached
from provisioner.diagnose.explain.placement import VOLUME_BEING_DELETED
from provisioner.diagnose.explain.pods import user_warnings
from provisioner.diagnose.explain.prediction import affinity_json, out_of_reach, without_driver
from provisioner.diagnose.explain.repairs import repair_problem
from provisioner.diagnose.explain.reports import VolumeReport
from provisioner.diagnose.explain.secrets import deletion_secret, with_secret
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.volumes.reach import is_of_lost_node, unreachable
from provisioner.diagnose.wording import listed
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.disks import handle_if_readable
from provisioner.volumes.drivers import driver_behind


def explain_volume(cluster: Cluster, volume: Volume) -> VolumeReport:
    owner = volume.spec.claim_ref
    report = VolumeReport(
        name=volume.metadata.name,
        phase=volume.status.phase,
        claim=f"{owner.namespace}/{owner.name}" if owner else "",
        storage_class=volume.class_name,
        driver=driver_behind(volume),
        reclaim_policy=volume.spec.reclaim_policy,
        node_affinity=affinity_json(volume),
        attached_to=sorted(
            one.spec.node_name for one in cluster.evidence.attachments_of(volume) if one.status.attached
        ),
    )
    if problem := volume_problem(cluster, volume):
        return report.stuck(problem)
    report.doubted(doubts.of_volume(cluster, volume))
    if _awaits_deletion(volume) or volume.metadata.deletion_timestamp:
        return report.well("It is about to be deleted.", confirmed=False)
    claim = _claim_named_by(cluster, volume)
    if report.phase == "Released":
        if claim and claim.spec.volume_name in ("", report.name):
            report.warnings.append(f"A new claim {report.claim} exists, and cannot bind to this PV.")
        elif claim:
            report.warnings += doubts.left_behind(cluster, claim)
        if owner:
            report.remedy = f"No claim can bind to it. {remedies.hand_over(volume, (owner.namespace, owner.name))}"
        summary = f"It was claim {report.claim}'s, and it is kept, since its reclaim policy is {report.reclaim_policy}."
        return report.well(summary, confirmed=True)
    if report.phase == "Bound":
        if claim:
            report.doubted([*doubts.of_claim(cluster, claim), *user_warnings(cluster, claim)])
        report.doubted(doubts.of_input(cluster.state, owner.namespace if owner else ""))
        return report.well(f"It is bound to claim {report.claim}.", confirmed=True)
    report.doubted(doubts.of_input(cluster.state, "", ("Node", "CSINode")))
    summary = f"It is reserved for claim {report.claim}." if owner else "It is free for a claim."
    return report.well(summary, confirmed=report.phase == "Available")


def volume_problem(cluster: Cluster, volume: Volume) -> Problem | None:
    phase = volume.status.phase
    if problem := repair_problem(volume, _claim_named_by(cluster, volume) if phase == "Bound" else None):
        return problem
    if phase == "Failed" or _awaits_deletion(volume) or volume.metadata.deletion_timestamp:
        # Whatever lets such a PV go also deletes its disk.
        problem = _not_gone(cluster, volume)
        return problem._replace(remedy=remedies.retain_first([volume], problem.remedy)) if problem else None
    if phase == "Released":
        return None
    if plugin := volume.spec.removed_plugin:
        fault = f"of the in-tree plugin {plugin}, which Kubernetes has removed."
        return Problem(
            f"It is {fault}",
            remedies.replace_removed_plugin(volume),
            f"The claim names a PV {fault}" if volume.spec.claim_ref else f"The PV is {fault}",
        )
    return out_of_reach(cluster, volume) or without_driver(cluster, volume) or attachment_problem(cluster, volume)


def _claim_named_by(cluster: Cluster, volume: Volume) -> Claim | None:
    owner = volume.spec.claim_ref
    return cluster.state.claims.get((owner.namespace, owner.name)) if owner else None


def _not_gone(cluster: Cluster, volume: Volume) -> Problem | None:
    if volume.status.phase == "Failed":
        return _failed(volume)
    return _not_deleted(cluster, volume) if _awaits_deletion(volume) else _terminating(cluster, volume)


def _awaits_deletion(volume: Volume) -> bool:
    return volume.status.phase == "Released" and volume.spec.reclaim_policy == "Delete"


def _failed(volume: Volume) -> Problem:
    message = volume.status.message or "it gives no reason"
    remedy = "Nothing will reclaim it. Delete its disk by hand if the data can go, and then the PV."
    general = reported.without_names(message, [volume.metadata.name])
    return Problem(f"It is Failed: {reported.quoted(message)}.", remedy, f"The PV is Failed: {general}.")


def _not_deleted(cluster: Cluster, volume: Volume) -> Problem | None:
    """A deletion takes seconds, so a PV that waits for one is stuck unless it is known to be just released."""
    evidence = cluster.evidence
    driver = driver_behind(volume)
    if driver and (problem := evidence.sidecar_problem(driver)):
        return problem
    released = volume.status.last_phase_transition_time
    waited = evidence.long_wait(released.timestamp()) if released else "an unknown time"
    if waited and (problem := still_attached(cluster, volume)):
        return problem
    handle = handle_if_readable(volume, driver)
    if driver and (blocker := cluster.deletion_blocker(volume)) and not blocker.node:
        return Problem(blocker.cause, blocker.remedy, reported.without_names(blocker.cause, [handle]) + ".")
    for event in evidence.warnings_of("PersistentVolume", volume.metadata):
        problem = reported.from_event(event, [volume.metadata.name, handle])
        owner = volume.spec.claim_ref
        snapshots = cluster.snapshots_taken_of((owner.namespace, owner.name)) if owner else []
        if snapshots and "snapshot" in event.message.lower():
            names = listed("VolumeSnapshot", (one.metadata.name for one in snapshots))
            problem = problem._replace(summary=f"{problem.summary} Its claim is the source of the {names}.")
        return with_secret(cluster.state, problem, deletion_secret(volume))
    if not waited:
        return None
    if cluster.nodes.all and is_of_lost_node(cluster, volume):
        return Problem(
            f"It is Released, but its disk is inside a node that is gone: it {unreachable(cluster, volume)[0]}.",
            "Bring the node back. If it is gone for good, delete the PV by hand.",
            "The PV is Released, but its disk is inside a node that is gone.",
        )
    deleter = f"the sidecar of {driver}" if driver else "its provisioner"
    problem = Problem(
        f"It is Released, and has waited {waited} for {deleter} to delete it. No event says why.",
        f"Check that {deleter} runs, and see its log.",
        f"The PV is Released, and {deleter} has not deleted it. No event says why.",
    )
    return with_secret(cluster.state, problem, deletion_secret(volume))


def _terminating(cluster: Cluster, volume: Volume) -> Problem | None:
    meta, owner = volume.metadata, volume.spec.claim_ref
    if owner and volume.status.phase == "Bound":
        return Problem(
            f"It is being deleted, but is still bound to claim {owner.namespace}/{owner.name}.",
            remedies.outlast_deletion(volume),
            VOLUME_BEING_DELETED,
        )
    overdue = cluster.evidence.long_wait(meta.deleted_at)
    if not overdue:
        return None
    held = f"it has the {listed('finalizer', meta.finalizers)}" if meta.finalizers else "it has not gone"
    remedy = f"{remedies.ASK_FINALIZER_OWNER} That can leave the disk behind."
    return still_attached(cluster, volume) or Problem(
        f"It was deleted {overdue} ago, but {held}.", remedy, f"The PV was deleted, but {held}."
    )
