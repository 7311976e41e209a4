"""What a PV's VolumeAttachments show to be wrong."""

from provisioner.diagnose.explain import reported
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.kube.api.types import Volume

_SEE_ATTACHER = "See the logs of the driver and its attacher."


def attachment_error(cluster: Cluster, volume: Volume, node: str = "") -> Problem | None:
    """The driver's last failure to attach or detach the volume, on this node or on any."""
    name = volume.metadata.name
    for attachment in cluster.evidence.attachments_of(volume):
        on = attachment.spec.node_name
        error = attachment.status.detach_error or attachment.status.attach_error
        if error and node in ("", on):
            verb = "detached from" if attachment.status.detach_error else "attached to"
            return Problem(
                f"PV {name} cannot be {verb} node {on}: {reported.quoted(error.message)}.",
                reported.remedy_for(error.message, _SEE_ATTACHER),
                f"The PV cannot be {verb} its node: {reported.without_names(error.message, (name, on))}.",
            )
    return None


def still_attached(cluster: Cluster, volume: Volume) -> Problem | None:
    """For a PV that waits for its deletion."""
    for attachment in cluster.evidence.attachments_of(volume):
        node = attachment.spec.node_name
        gone = ", which does not exist" if _is_gone(cluster, node) else ""
        return attachment_error(cluster, volume) or Problem(
            f"It cannot be deleted while VolumeAttachment {attachment.metadata.name} holds it on node {node}{gone}.",
            f"{_SEE_ATTACHER} Remove the VolumeAttachment's finalizer only once the disk is really detached.",
            f"The PV cannot be deleted while a VolumeAttachment holds it on a node{gone}.",
        )
    return None


def stale_attachment_warnings(cluster: Cluster, volume: Volume) -> list[str]:
    return [
        f"VolumeAttachment {attachment.metadata.name} holds PV {volume.metadata.name} on node "
        f"{attachment.spec.node_name}, which {cluster.state.absent('Node')}."
        for attachment in cluster.evidence.attachments_of(volume)
        if _is_gone(cluster, attachment.spec.node_name)
    ]


def _is_gone(cluster: Cluster, node: str) -> bool:
    return cluster.state.knows("Node") and node not in cluster.nodes.all
