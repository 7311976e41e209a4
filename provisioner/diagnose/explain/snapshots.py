"""Why a VolumeSnapshot is not ready or does not go. That also holds up its source and the claims that it restores."""

from provisioner.diagnose.explain import reported
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.wording import listed
from provisioner.volumes.sources import Content, VolumeSnapshot

_SEE_SNAPSHOTTER = "See the logs of the snapshot controller, and of the driver and its snapshotter."


def is_ready(snapshot: VolumeSnapshot) -> bool:
    return bool(snapshot.status and snapshot.status.ready_to_use)


def snapshot_problem(cluster: Cluster, snapshot: VolumeSnapshot) -> Problem | None:
    """None if it is ready, or too young to tell."""
    if overdue := cluster.evidence.long_wait(snapshot.metadata.deleted_at):
        return _not_gone(cluster, snapshot, overdue)
    if is_ready(snapshot):
        return None
    meta, class_name = snapshot.metadata, snapshot.spec.volume_snapshot_class_name
    subject = f"VolumeSnapshot {meta.name}"
    if error := _error_of(cluster, snapshot):
        names = (meta.name, meta.namespace, snapshot.content_name, snapshot.spec.source.persistent_volume_claim_name)
        return Problem(
            f"{subject} has failed: {reported.quoted(error)}.",
            reported.remedy_for(error, _SEE_SNAPSHOTTER),
            f"A VolumeSnapshot has failed: {reported.without_names(error, names)}.",
        )
    waited = "" if snapshot.content_name else cluster.evidence.long_wait(meta.created_at)
    if not waited:
        return None
    wanted = f"the VolumeSnapshotClass {class_name}" if class_name else "a default VolumeSnapshotClass"
    return Problem(
        f"{subject} has waited {waited} for a VolumeSnapshotContent.",
        f"Check that the snapshot controller runs, and that {wanted} exists.",
        "A VolumeSnapshot has waited long for its VolumeSnapshotContent.",
    )


def snapshot_doubts(snapshot: VolumeSnapshot) -> list[str]:
    """For one that is not stuck. A large snapshot can take hours, so its age tells nothing."""
    if snapshot.metadata.deletion_timestamp:
        return [f"VolumeSnapshot {snapshot.metadata.name} is being deleted."]
    return [] if is_ready(snapshot) else [f"VolumeSnapshot {snapshot.metadata.name} is not ready to use yet."]


def _not_gone(cluster: Cluster, snapshot: VolumeSnapshot, overdue: str) -> Problem:
    meta, error = snapshot.metadata, _error_of(cluster, snapshot)
    reason = reported.quoted(error) or (f"it has the {listed('finalizer', meta.finalizers)}" if meta.finalizers else "")
    general = reported.without_names(reason, (meta.name, meta.namespace, snapshot.content_name))
    return Problem(
        f"VolumeSnapshot {meta.name} was deleted {overdue} ago, and is still there: {reason or 'nothing says why'}.",
        f"Look for a Pending claim that is restored from it. {_SEE_SNAPSHOTTER}",
        f"A VolumeSnapshot was deleted, and is still there: {general or 'nothing says why'}.",
    )


def _error_of(cluster: Cluster, snapshot: VolumeSnapshot) -> str:
    content: Content | None = cluster.state.tables["VolumeSnapshotContent"].get(snapshot.content_name)
    for status in (snapshot.status, content.status if content else None):
        if status and status.error and status.error.message:
            return status.error.message
    events = cluster.evidence.warnings_of("VolumeSnapshot", snapshot.metadata)
    events += cluster.evidence.warnings_of("VolumeSnapshotContent", content.metadata) if content else []
    return events[0].message if events else ""
