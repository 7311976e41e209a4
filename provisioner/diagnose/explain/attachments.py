"""What a PV's VolumeAttachments show to be wrong."""

from provisioner.diagnose import remedies
from provisioner.diagnose.explain import reported
from provisioner.diagnose.explain.secrets import with_secret
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.evidence import ATTACHER
from provisioner.kube.api.types import Attachment, Volume

_SEE_ATTACHER = "See the logs of the driver and its attacher."


def attachment_problem(cluster: Cluster, volume: Volume, node: str = "") -> Problem | None:
    """An attachment or a detachment that fails or hangs, on this node or on any."""
    for attachment in cluster.evidence.attachments_of(volume, node):
        if problem := _error(volume, attachment):
            secret = volume.spec.csi.controller_publish_secret_ref if volume.spec.csi else None
            return with_secret(cluster.state, problem, secret)
        if problem := _unanswered(cluster, volume, attachment):
            return problem
    return None


def still_attached(cluster: Cluster, volume: Volume) -> Problem | None:
    """For a PV that waits for its deletion."""
    for attachment in cluster.evidence.attachments_of(volume):
        node = attachment.spec.node_name
        gone = ", which does not exist" if _is_gone(cluster, node) else ""
        remedy = f"{_SEE_ATTACHER} Remove the VolumeAttachment's finalizer only once the disk is really detached."
        return attachment_problem(cluster, volume) or Problem(
            f"It cannot be deleted while VolumeAttachment {attachment.metadata.name} holds it on node {node}{gone}.",
            remedies.detach_from_lost_node(attachment) if gone else remedy,
            f"The PV cannot be deleted while a VolumeAttachment holds it on a node{gone}.",
        )
    return None


def attachment_doubts(cluster: Cluster, volume: Volume) -> list[str]:
    """A sound attachment is complete, and is to a node on which a pod uses the volume."""
    attachments, owner = cluster.evidence.attachments_of(volume), volume.spec.claim_ref
    users = cluster.users_of((owner.namespace, owner.name)) if owner and attachments else ()
    used_on = {pod.spec.node_name for pod in users}
    doubts = []
    for attachment in attachments:
        node = attachment.spec.node_name
        if _is_gone(cluster, node):
            state = f", which {cluster.state.absent('Node')}. {remedies.detach_from_lost_node(attachment)}"
        elif attachment.metadata.deletion_timestamp:
            state = ", and is being deleted."
        elif not attachment.status.attached:
            state = ", and is not attached yet."
        elif node not in used_on:
            state = ", where no pod is seen to use it."
        else:
            continue
        doubts.append(
            f"VolumeAttachment {attachment.metadata.name} holds PV {volume.metadata.name} on node {node}{state}"
        )
    return doubts


def _error(volume: Volume, attachment: Attachment) -> Problem | None:
    name, node, status = volume.metadata.name, attachment.spec.node_name, attachment.status
    error = status.detach_error or status.attach_error
    if error is None:
        return None
    verb = "detached from" if status.detach_error else "attached to"
    handle = volume.spec.csi.volume_handle if volume.spec.csi else ""
    return Problem(
        f"PV {name} cannot be {verb} node {node}, says VolumeAttachment {attachment.metadata.name}: "
        f"{reported.quoted(error.message)}.",
        reported.remedy_for(error.message, _SEE_ATTACHER),
        f"The PV cannot be {verb} its node: {reported.without_names(error.message, (name, node, handle))}.",
    )


def _unanswered(cluster: Cluster, volume: Volume, attachment: Attachment) -> Problem | None:
    meta, driver = attachment.metadata, attachment.spec.attacher
    if attachment.status.attached and not meta.deletion_timestamp:
        return None
    waited = cluster.evidence.long_wait(meta.created_at, meta.deleted_at)
    if not waited:
        return None
    verb = "detached from" if meta.deletion_timestamp else "attached to"
    summary = (
        f"PV {volume.metadata.name} has waited {waited} to be {verb} node {attachment.spec.node_name}, and "
        f"VolumeAttachment {meta.name} has no answer."
    )
    state, companion = cluster.state, cluster.evidence.companion_problem(driver, ATTACHER)
    # An attacher puts its finalizer on each VolumeAttachment before it calls the driver.
    if driver not in state.drivers and state.knows("CSIDriver") and not meta.finalizers:
        cause = f"The driver {driver} has no CSIDriver object, so Kubernetes waits for an attacher."
        remedy = "If the driver attaches nothing, create its CSIDriver with attachRequired: false."
        return Problem(f"{summary} {cause}", f"{remedy} Otherwise check that its attacher runs.", cause)
    if companion:
        return companion._replace(summary=f"{summary} {companion.summary}")
    return Problem(summary, _SEE_ATTACHER, f"The attacher of {driver} does not answer a VolumeAttachment.")


def _is_gone(cluster: Cluster, node: str) -> bool:
    return cluster.state.knows("Node") and node not in cluster.state.nodes
