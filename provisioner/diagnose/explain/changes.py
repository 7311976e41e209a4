"""Why a bound claim does not get the size or the VolumeAttributesClass that it asks for.

A change that is merely under way is not stuck. It only keeps the claim from its tick, as `doubts` says.
"""

from provisioner.diagnose import remedies
from provisioner.diagnose.explain import reported
from provisioner.diagnose.explain.secrets import with_secret
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.evidence import RESIZER
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import Claim, Condition, Volume
from provisioner.volumes.drivers import driver_behind

_LONG_CHANGE = 1800  # Seconds. Some storage systems take their time over a large volume.
_SEE_RESIZER = "See the logs of the driver and its resizer."
_SEE_NODE_PLUGIN = "See the log of the driver's node plugin on the pod's node."
_ASK_LESS = (
    f"{_SEE_RESIZER} If the size is too large, lower the claim's request to one above its present size, which "
    "Kubernetes allows since 1.32."
)
_RESIZE_EVENTS = ("VolumeResizeFailed", "FileSystemResizeFailed")


def change_problem(cluster: Cluster, claim: Claim, volume: Volume) -> Problem | None:
    """Some remedies restart the claim's pods."""
    problem = _resize_problem(cluster, claim, volume) or _modify_problem(cluster, claim, volume)
    if problem is None:
        return None
    return problem._replace(remedy=remedies.retain_before_pods_go(cluster.state, cluster.users(claim), problem.remedy))


def _resize_problem(cluster: Cluster, claim: Claim, volume: Volume) -> Problem | None:
    status = claim.status
    stage = status.allocated_resource_statuses.storage
    failure = _condition(claim, "ControllerResizeError", "NodeResizeError")
    is_final = stage.endswith(("Infeasible", "Failed"))
    if not (0 < status.size < claim.size or failure or is_final):
        return None
    is_grown = volume.size >= claim.size
    waits_for_node = _condition(claim, "FileSystemResizePending") or not _condition(claim, "Resizing")
    on_node = failure.type == "NodeResizeError" if failure else is_grown and bool(waits_for_node)
    said = _words_of(failure) or _last_warning(cluster, claim, _RESIZE_EVENTS)
    if said or is_final:
        found: Problem | None = _refused(
            claim, volume, said or stage, "resize", _SEE_NODE_PLUGIN if on_node else _ASK_LESS
        )
    else:
        found = _waiting_for_node(cluster, claim) if on_node else _waiting_for_resizer(cluster, claim, volume)
    if found is None:
        return None
    if source := volume.spec.csi:
        secret = source.node_expand_secret_ref if on_node else source.controller_expand_secret_ref
        found = with_secret(cluster.state, found, secret)
    sizes = f"It asks for {format_bytes(claim.size)}, and has {format_bytes(status.size or volume.size)}."
    return found._replace(summary=f"{sizes} {found.summary}")


def _waiting_for_node(cluster: Cluster, claim: Claim) -> Problem | None:
    """A file system grows when a pod mounts it, so a claim without a running pod is only waiting."""
    pending = _condition(claim, "FileSystemResizePending")
    running = [pod for pod in cluster.users(claim) if pod.status.phase == "Running"]
    began = pending.since if pending else cluster.evidence.resize_asked_at(claim.metadata)
    waited = cluster.evidence.long_wait(began, limit=_LONG_CHANGE) if running else ""
    if not waited:
        return None
    return Problem(
        f"The disk has grown, but the file system has waited {waited} for node {running[0].spec.node_name}.",
        f"Restart pod {running[0].metadata.name}, since some drivers grow a file system only when it is mounted. "
        f"{_SEE_NODE_PLUGIN}",
        "The claim's disk has grown, but its file system has not.",
    )


def _waiting_for_resizer(cluster: Cluster, claim: Claim, volume: Volume) -> Problem | None:
    driver = driver_behind(volume)
    if not driver:
        summary = "No CSI driver has its PV, so no resizer will grow it."
        return Problem(summary, "Grow the storage by hand, or copy the data to a larger claim.", summary)
    under_way = _condition(claim, "Resizing")
    if problem := _unanswered(cluster, driver, under_way):
        return problem
    is_taken_up = under_way or claim.status.allocated_resource_statuses.storage
    if not is_taken_up and (waited := cluster.evidence.long_wait(cluster.evidence.resize_asked_at(claim.metadata))):
        remedy = f"Check that the driver {driver} can expand volumes, and that its csi-resizer container runs."
        return Problem(f"No resizer has taken it up in {waited}.", remedy, f"No resizer of {driver} takes up a resize.")
    return None


def _modify_problem(cluster: Cluster, claim: Claim, volume: Volume) -> Problem | None:
    status, wanted = claim.status, claim.spec.volume_attributes_class_name
    failure = _condition(claim, "ModifyVolumeError")
    if not (
        failure or status.modify_volume_status or (wanted and wanted != status.current_volume_attributes_class_name)
    ):
        return None
    target = wanted or (status.modify_volume_status and status.modify_volume_status.target_volume_attributes_class_name)
    state, driver = cluster.state, driver_behind(volume)
    attributes = state.attribute_classes.get(target or "")
    remedy = "Give the claim another volumeAttributesClassName, or the one that it had."
    stage = status.modify_volume_status.status if status.modify_volume_status else ""
    said = _words_of(failure) or _last_warning(cluster, claim, ("VolumeModifyFailed",))
    if target and attributes is None and (stage == "Pending" or state.knows("VolumeAttributesClass")):
        summary = f"The VolumeAttributesClass {target} {state.absent('VolumeAttributesClass')}."
        found: Problem | None = Problem(summary, f"Create that class. Otherwise: {remedy}", summary)
    elif attributes and attributes.driver_name != driver:
        summary = f"The VolumeAttributesClass {target} is for the driver {attributes.driver_name}, not the volume's."
        found = Problem(summary, remedy, summary)
    elif said or stage == "Infeasible":
        found = _refused(claim, volume, said or stage, "modification", f"{_SEE_RESIZER} {remedy}")
    else:
        found = _unanswered(cluster, driver, _condition(claim, "ModifyingVolume"))
    return found._replace(summary=f"It asks for the VolumeAttributesClass {target}. {found.summary}") if found else None


def _refused(claim: Claim, volume: Volume, message: str, change: str, remedy: str) -> Problem:
    handle = volume.spec.csi.volume_handle if volume.spec.csi else ""
    names = (claim.metadata.name, claim.metadata.namespace, volume.metadata.name, handle)
    return Problem(
        f"The {change} has failed: {reported.quoted(message)}.",
        remedy if "InvalidArgument" in message else reported.remedy_for(message, remedy),  # No class is to blame.
        f"The claim's {change} has failed: {reported.without_names(message, names)}.",
    )


def _unanswered(cluster: Cluster, driver: str, under_way: Condition | None) -> Problem | None:
    """The resizer makes both kinds of change."""
    if driver and (problem := cluster.evidence.companion_problem(driver, RESIZER)):
        return problem
    if waited := cluster.evidence.long_wait(under_way.since if under_way else None, limit=_LONG_CHANGE):
        cause = f"The resizer of {driver} has long been at work on the claim, and no event says why."
        return Problem(f"The resizer has been at work on it for {waited}, and no event says why.", _SEE_RESIZER, cause)
    return None


def _condition(claim: Claim, *types: str) -> Condition | None:
    return next((one for one in claim.status.conditions if one.type in types and one.status == "True"), None)


def _words_of(condition: Condition | None) -> str:
    return (condition.message or condition.type) if condition else ""


def _last_warning(cluster: Cluster, claim: Claim, reasons: tuple[str, ...]) -> str:
    """The resizer reports to the claim, and the kubelet to the pod."""
    evidence = cluster.evidence
    events = evidence.warnings_of("PersistentVolumeClaim", claim.metadata)
    for pod in cluster.users(claim):
        events += [one for one in evidence.warnings_of("Pod", pod.metadata) if claim.spec.volume_name in one.message]
    return next((event.message for event in events if event.reason in reasons and evidence.is_recent(event)), "")
