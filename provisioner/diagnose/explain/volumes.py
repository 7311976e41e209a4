"""Where a PV stands, and why one that should be gone is still there."""

from provisioner.diagnose.explain import reported
from provisioner.diagnose.explain.attachments import attachment_error, stale_attachment_warnings, still_attached
from provisioner.diagnose.explain.placement import VOLUME_BEING_DELETED
from provisioner.diagnose.explain.pods import stuck_user_warnings
from provisioner.diagnose.explain.prediction import affinity_json, out_of_reach, without_driver
from provisioner.diagnose.explain.reports import VolumeReport
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.volumes.binding import held_by_another
from provisioner.diagnose.scheduler.volumes.obstacles import MOVE_TO_CSI
from provisioner.diagnose.wording import listed
from provisioner.kube.api.types import Volume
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
    if _awaits_deletion(volume) or volume.metadata.deletion_timestamp:
        return report.well("It is about to be deleted.", confirmed=False)
    report.warnings += stale_attachment_warnings(cluster, volume)
    claim = cluster.state.claims.get((owner.namespace, owner.name)) if owner else None
    if report.phase == "Released":
        if claim and claim.spec.volume_name in ("", report.name):
            report.warnings.append(f"A new claim {report.claim} exists, and cannot bind to this PV.")
        summary = (
            f"Its claim {report.claim} is gone, and it is kept, since its reclaim policy is {report.reclaim_policy}."
        )
        report.remedy = f"No claim can bind to it. {held_by_another(volume).remedy}"
        return report.well(summary, confirmed=True)
    if report.phase == "Bound":
        if claim:
            report.warnings += stuck_user_warnings(cluster, claim)
        elif cluster.state.knows("PersistentVolumeClaim"):
            report.warnings.append(f"Claim {report.claim} {cluster.state.absent('PersistentVolumeClaim')}.")
        return report.well(f"It is bound to claim {report.claim}.", confirmed=True)
    summary = f"It is reserved for claim {report.claim}." if owner else "It is free for a claim."
    return report.well(summary, confirmed=report.phase == "Available")


def volume_problem(cluster: Cluster, volume: Volume) -> Problem | None:
    if volume.status.phase == "Failed":
        return _failed(volume)
    if _awaits_deletion(volume):
        return _not_deleted(cluster, volume)
    if volume.metadata.deletion_timestamp:
        return _terminating(cluster, volume)
    if volume.status.phase == "Released":
        return None
    if plugin := volume.spec.removed_plugin:
        fault = f"of the in-tree plugin {plugin}, which Kubernetes has removed."
        return Problem(
            f"It is {fault}",
            MOVE_TO_CSI,
            f"The claim names a PV {fault}" if volume.spec.claim_ref else f"The PV is {fault}",
        )
    return out_of_reach(cluster, volume) or without_driver(cluster, volume) or attachment_error(cluster, volume)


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
    for event in evidence.warnings_of("PersistentVolume", volume.metadata):
        return reported.from_event(event, [volume.metadata.name])
    if not waited:
        return None
    deleter = f"the sidecar of {driver}" if driver else "its provisioner"
    return Problem(
        f"It is Released, and has waited {waited} for {deleter} to delete it. No event says why.",
        f"Check that {deleter} runs, and see its log. To keep the disk, set the PV's reclaim policy to Retain.",
        f"The PV is Released, and {deleter} has not deleted it. No event says why.",
    )


def _terminating(cluster: Cluster, volume: Volume) -> Problem | None:
    meta, owner = volume.metadata, volume.spec.claim_ref
    if owner and volume.status.phase == "Bound":
        return Problem(
            f"It is being deleted, but is still bound to claim {owner.namespace}/{owner.name}.",
            "It goes once the claim is deleted. To keep the data, set the PV's reclaim policy to Retain first, and "
            "create the PV again afterwards.",
            VOLUME_BEING_DELETED,
        )
    overdue = cluster.evidence.long_wait(meta.deleted_at)
    if not overdue:
        return None
    held = f"it has the {listed('finalizer', meta.finalizers)}" if meta.finalizers else "it has not gone"
    remedy = "Check the controller that owns the finalizer. Removing a finalizer by hand can leave the disk behind."
    return still_attached(cluster, volume) or Problem(
        f"It was deleted {overdue} ago, but {held}.", remedy, f"The PV was deleted, but {held}."
    )
