"""What keeps an object that is not stuck from its tick.

A tick says that the object is at its desired state. So this lists what we know to be harmless, and quotes all else: a
condition, a phase, a finalizer on a deleted object, a recent Warning, or a status that differs from its spec.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from provisioner.diagnose import remedies
from provisioner.diagnose.explain.attachments import attachment_doubts
from provisioner.diagnose.explain.reported import quoted
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState, key_of
from provisioner.diagnose.state.kinds import KINDS
from provisioner.diagnose.state.manifests import Workload
from provisioner.diagnose.wording import listed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import BriefMeta, Claim, Condition, Event, Volume
from provisioner.volumes.builder import source_of
from provisioner.volumes.drivers import driver_behind
from provisioner.volumes.repairs import FORMER_NAME

_CLAIM_TROUBLE = (
    *("Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"),
    *("ModifyingVolume", "ModifyVolumeError"),
)
_POD_PROGRESS = (
    "PodScheduled",
    "PodReadyToStartContainers",
    "PodHasNetwork",
    "Initialized",
    "ContainersReady",
    "Ready",
)
_POD_TROUBLE = ("DisruptionTarget", "PodResizePending", "PodResizeInProgress", "AllContainersRestarting")
# Pairs of a condition's type and status. A claim's condition Unused only says whether a pod names it.
_SOUND_FOR_CLAIMS = {("Unused", "True"), ("Unused", "False"), *((name, "False") for name in _CLAIM_TROUBLE)}
_SOUND_FOR_PODS = {*((name, "True") for name in _POD_PROGRESS), *((name, "False") for name in _POD_TROUBLE)}

# The reasons of Warnings that are over once the object has come that far.
_BEFORE_BINDING = frozenset({"ProvisioningFailed", "FailedBinding", "VolumeMismatch", "ClaimLost"})
_BEFORE_GROWING = frozenset({"ExternalExpanding", "VolumeResizeFailed", "FileSystemResizeFailed"})
_BEFORE_MODIFYING = frozenset({"VolumeModifyFailed"})
_BEFORE_STARTING = frozenset({"FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedCreatePodSandBox"})
_BEFORE_READINESS = frozenset({"FailedScheduling", "Unhealthy"})
FOR_VOLUMES = ("PersistentVolumeClaim", "PersistentVolume", "Node", "CSINode")
_HEEDED = ("Pod", "Event", "VolumeAttachment")
_STORAGE_REASON = re.compile("Volume|Mount|FileSystem")
_JUDGED = ("Pod", "PersistentVolumeClaim", "PersistentVolume", "StatefulSet", "VolumeSnapshot", "VolumeSnapshotContent")
_ABOUT_VOLUMES = re.compile(r"volume|\bpvc\b|requests\.storage", re.IGNORECASE)
_NOT_READY = "node.kubernetes.io/not-ready"


def of_claim(cluster: Cluster, claim: Claim) -> list[str]:
    clauses = list(_deletion(claim.metadata))
    if cluster.state.is_terminating(claim.metadata.namespace):
        clauses.append("is in a namespace that is Terminating")
    if claim.status.phase == "Bound":
        clauses += _bound_claim_clauses(cluster, claim)
    elif claim.status.phase not in ("", "Pending"):
        clauses.append(f"is in the phase {claim.status.phase}")
    return [f"Claim {claim.metadata.name} {clause}." for clause in clauses] + left_behind(cluster, claim)


def of_volume(cluster: Cluster, volume: Volume) -> list[str]:
    own = [f"PV {volume.metadata.name} {clause}." for clause in _volume_clauses(cluster, volume)]
    return own + attachment_doubts(cluster, volume)


def of_pod(cluster: Cluster, pod: Pod) -> list[str]:
    """For a pod that has started."""
    return [f"Pod {pod.metadata.name} {clause}." for clause in _pod_clauses(cluster, pod)]


def of_use(cluster: Cluster, pod: Pod) -> list[str]:
    """Only what concerns the pod's volumes, since a claim is sound whatever the containers do."""
    if pod.finished or not pod.started:
        return []
    clauses = [*_node_clauses(cluster, pod), *_pod_warnings(cluster, pod, _STORAGE_REASON)]
    return [f"Pod {pod.metadata.name} {clause}." for clause in clauses]


def of_deployment(workload: Workload) -> list[str]:
    wanted, status = workload.spec.replicas, workload.status
    if status is None or status.ready_replicas >= wanted:
        return []
    return [
        f"Deployment {workload.metadata.name} asks for {wanted:,} replicas, and has {status.ready_replicas:,} ready."
    ]


def of_stateful_set(cluster: Cluster, workload: Workload) -> list[str]:
    return [f"StatefulSet {workload.metadata.name} {clause}." for clause in _stateful_set_clauses(cluster, workload)]


def of_others(cluster: Cluster, namespace: str | None) -> Iterator[str]:
    """What concerns volumes, and belongs to no object that is judged: an operator's own kinds, for instance."""
    state = cluster.state
    for event in state.events.values():
        about = event.involved_object
        if event.type != "Warning" or about.kind in _JUDGED or namespace not in (None, about.namespace):
            continue
        if _ABOUT_VOLUMES.search(f"{about.kind} {event.reason} {event.message}") and cluster.evidence.is_recent(event):
            name = f"{about.namespace}/{about.name}".lstrip("/")
            yield f"{about.kind} {name} has the warning {event.reason}: {quoted(event.message)}."
    for attachment in state.attachments.values() if namespace is None and state.knows("PersistentVolume") else ():
        name = attachment.spec.source.persistent_volume_name
        if name and name not in state.volumes:
            error = attachment.status.detach_error or attachment.status.attach_error
            yield (
                f"VolumeAttachment {attachment.metadata.name} on node {attachment.spec.node_name} is for PV {name}, "
                f"which {state.absent('PersistentVolume')}{_detail('', error.message if error else '')}."
            )


def of_input(state: ClusterState, namespace: str, needed: Iterable[str] = FOR_VOLUMES) -> list[str]:
    """For an answer about a volume in use. A sound cluster may have no object of the kinds that are not `needed`."""
    unseen = [kind for kind in needed if not state.knows(kind, namespace if KINDS[kind].namespaced else "")]
    refused = [kind for kind in _HEEDED if kind in state.unread and kind not in unseen]
    unseen += [kind for kind in refused if not state.knows(kind, namespace if KINDS[kind].namespaced else "")]
    return [f"Not seen, or not all: {', '.join(f'{kind}s' for kind in unseen)}."] if unseen else []


def left_behind(cluster: Cluster, claim: Claim) -> list[str]:
    """A claim that was created again gets an empty volume, unless it is a copy or is given an older PV."""
    born = claim.metadata.created_at
    own = cluster.state.volumes.get(claim.spec.volume_name)
    if born is None or source_of(claim) or (own and (own.metadata.created_at or born) < born):
        return []
    if own and FORMER_NAME in own.metadata.annotations:  # `rebind` has put an older disk into a new PV.
        return []
    # A PV that is younger than the claim is one that `move` or `rebind` has kept as the way back.
    older = [one for one in cluster.free_volumes.left_behind(key_of(claim)) if (one.metadata.created_at or 0) < born]
    return [
        f"Claim {claim.metadata.name} was created again, and does not have its earlier data, which is on the Released "
        f"PV {volume.metadata.name}. {remedies.hand_over(volume, key_of(claim))}"
        for volume in older[:1]
    ]


def _bound_claim_clauses(cluster: Cluster, claim: Claim) -> Iterator[str]:
    spec, status = claim.spec, claim.status
    over = _BEFORE_BINDING
    if 0 < status.size < claim.size:
        yield f"asks for {format_bytes(claim.size)}, and has {format_bytes(status.size)} until it is resized"
    elif status.size:
        over |= _BEFORE_GROWING
    if resizing := status.allocated_resource_statuses.storage:
        yield f"has the resize status {resizing}"
    wanted, current = spec.volume_attributes_class_name or "", status.current_volume_attributes_class_name or ""
    if wanted != current:
        yield f'asks for the VolumeAttributesClass "{wanted}", and has "{current}"'
    elif current:
        over |= _BEFORE_MODIFYING
    if modifying := status.modify_volume_status:
        yield f'has the status {modifying.status} for its change to "{modifying.target_volume_attributes_class_name}"'
    yield from _conditions(status.conditions, _SOUND_FOR_CLAIMS)
    if volume := cluster.state.volumes.get(spec.volume_name):
        yield from _differences(claim, volume)
    yield from _recent(cluster, cluster.evidence.warnings_of("PersistentVolumeClaim", claim.metadata), over)


def _differences(claim: Claim, volume: Volume) -> Iterator[str]:
    """Kubernetes binds a reserved PV unchecked. Another class is harmless, and is what `move --class` leaves."""
    name = volume.metadata.name
    if volume.spec.claim_ref is None or volume.status.phase not in ("", "Bound"):
        yield f"is bound to PV {name}, which is not bound to it"
    if 0 < volume.size < (claim.status.size or claim.size):
        yield f"is bound to PV {name}, which has only {format_bytes(volume.size)}"
    if volume.spec.volume_mode != claim.spec.volume_mode:
        yield f"asks for the volumeMode {claim.spec.volume_mode}, and PV {name} has {volume.spec.volume_mode}"
    for given in (claim.status.access_modes, volume.spec.access_modes):
        if given and (lacking := set(claim.spec.access_modes) - set(given)):
            yield f"asks for the {listed('access mode', lacking)}, and has {', '.join(given)}"
            break


def _volume_clauses(cluster: Cluster, volume: Volume) -> Iterator[str]:
    status, owner = volume.status, volume.spec.claim_ref
    yield from _deletion(volume.metadata)
    if status.phase not in ("", "Available", "Bound", "Released"):
        yield f"is in the phase {status.phase}"
    elif status.phase == "Released" and volume.spec.reclaim_policy != "Retain":
        yield f"is Released, and its reclaim policy {volume.spec.reclaim_policy} has yet to be carried out"
    if status.message:
        yield f"has the message: {quoted(status.message)}"
    state = cluster.state
    claim = state.claims.get((owner.namespace, owner.name)) if owner else None
    if status.phase == "Available" and claim and claim.spec.volume_name == volume.metadata.name:
        yield f"is still Available: claim {claim.metadata.name} names it, but the PV is not bound to it"
    if status.phase == "Bound":
        if owner is None:
            yield "is Bound, and has no claimRef"
        elif claim is None and state.knows("PersistentVolumeClaim", owner.namespace):
            yield f"is bound to claim {owner.namespace}/{owner.name}, which {state.absent('PersistentVolumeClaim')}"
        elif claim and claim.spec.volume_name != volume.metadata.name:
            yield f"is bound to claim {owner.namespace}/{owner.name}, which is not bound to it"
    over = _BEFORE_BINDING if status.phase == "Bound" else ()
    yield from _recent(cluster, cluster.evidence.warnings_of("PersistentVolume", volume.metadata), over)


def _pod_clauses(cluster: Cluster, pod: Pod) -> Iterator[str]:
    status = pod.status
    yield from _deletion(pod.metadata)
    if status.phase not in ("", "Running", "Succeeded"):
        yield f"is in the phase {status.phase}{_detail(status.reason, status.message)}"
    if pod.finished:
        return
    for name, waiting in pod.waiting_containers.items():
        yield f"has container {name} in {waiting.reason}"
    if 0 < status.observed_generation < pod.metadata.generation:
        yield "has a spec that the kubelet has not taken up yet"
    ready = next((one for one in status.conditions if one.type == "Ready"), None)
    if ready and ready.status != "True":
        yield f"is not ready{_detail(ready.reason, ready.message)}"
    else:
        gates = {(gate.condition_type, "True") for gate in pod.spec.readiness_gates}
        yield from _conditions(status.conditions, _SOUND_FOR_PODS | gates if gates else _SOUND_FOR_PODS)
    node = cluster.state.nodes.get(pod.spec.node_name)
    if node and any((one.type, one.status) == ("DiskPressure", "True") for one in node.status.conditions):
        yield f"is on node {node.metadata.name}, which has DiskPressure and may evict it"
    yield from _node_clauses(cluster, pod)
    yield from _pod_warnings(cluster, pod)


def _pod_warnings(cluster: Cluster, pod: Pod, reasons: re.Pattern[str] | None = None) -> Iterator[str]:
    """What went wrong before the pod became ready is over. If that moment is not known, the reason must tell."""
    events = cluster.evidence.warnings_of("Pod", pod.metadata)
    if not events:
        return
    ready = next((one.since for one in pod.status.conditions if (one.type, one.status) == ("Ready", "True")), None)
    later = [event for event in events if not 0 < event.last_seen <= (ready or 0)]
    over = _BEFORE_READINESS if ready else _BEFORE_READINESS | _BEFORE_STARTING
    yield from _recent(cluster, [event for event in later if not reasons or reasons.search(event.reason)], over)


def _node_clauses(cluster: Cluster, pod: Pod) -> Iterator[str]:
    """A pod goes on running where it could not start again."""
    state, name = cluster.state, pod.spec.node_name
    node = state.nodes.get(name)
    if node is None:
        if state.knows("Node"):
            yield f"is on node {name}, which {state.absent('Node')}"
        return
    is_unready = any(one.type == "Ready" and one.status != "True" for one in node.status.conditions)
    if is_unready or any(taint.key == _NOT_READY for taint in node.spec.taints):
        yield f"is on node {name}, which is not ready"
    if node.metadata.deletion_timestamp:
        yield f"is on node {name}, which is being deleted"
    for claim_name in pod.claim_names:
        claim = state.claims.get((pod.metadata.namespace, claim_name))
        if claim is None:
            if state.knows("PersistentVolumeClaim", pod.metadata.namespace):
                yield f"uses claim {claim_name}, which {state.absent('PersistentVolumeClaim')}"
        elif claim.metadata.deletion_timestamp:
            yield f"uses claim {claim_name}, which is being deleted"
        elif volume := state.volumes.get(claim.spec.volume_name):
            yield from _mount_clauses(cluster, name, volume)


def _mount_clauses(cluster: Cluster, node: str, volume: Volume) -> Iterator[str]:
    state, driver = cluster.state, driver_behind(volume)
    subject = f"uses PV {volume.metadata.name} on node {node}"
    if node not in cluster.by_affinity(volume):
        yield f"{subject}, which that PV's node affinity does not admit"
    if driver and state.knows("CSINode") and node not in cluster.with_driver(driver):
        yield f"{subject}, where the driver {driver} is not registered"
    must_attach = driver in state.drivers and state.drivers[driver].spec.attach_required
    if must_attach and not cluster.evidence.attachments_of(volume, node):
        yield f"{subject}, and the VolumeAttachment for that {state.absent('VolumeAttachment')}"


def _stateful_set_clauses(cluster: Cluster, workload: Workload) -> Iterator[str]:
    status, wanted = workload.status, workload.spec.replicas
    yield from _deletion(workload.metadata)
    if status:
        if status.observed_generation < workload.metadata.generation:
            yield "has a spec that its controller has not taken up yet"
        if status.ready_replicas != wanted:
            yield f"asks for {wanted:,} replicas, and has {status.ready_replicas:,} ready"
        elif status.updated_replicas is not None and status.updated_replicas < wanted:
            yield f"has {status.updated_replicas:,} of its {wanted:,} replicas at its newest template"
        yield from _conditions(status.conditions, ())
    is_complete = status is not None and status.ready_replicas == wanted
    over = ("FailedCreate", "RecreatingFailedPod") if is_complete else ()
    yield from _recent(cluster, cluster.evidence.warnings_of("StatefulSet", workload.metadata), over)


def _deletion(meta: BriefMeta) -> Iterator[str]:
    if meta.deletion_timestamp:
        yield "is being deleted" + (f", and has the {listed('finalizer', meta.finalizers)}" if meta.finalizers else "")


def _conditions(conditions: Iterable[Condition], sound: Collection[tuple[str, str]]) -> Iterator[str]:
    for one in conditions:
        if (one.type, one.status) not in sound:
            yield f"has the condition {one.type}={one.status}{_detail(one.reason, one.message)}"


def _recent(cluster: Cluster, warnings: Iterable[Event], over: Collection[str]) -> Iterator[str]:
    """The last of each reason, unless that reason is `over`."""
    told = set()
    for event in warnings:
        if event.reason not in over and event.reason not in told and cluster.evidence.is_recent(event):
            told.add(event.reason)
            yield f"has the warning {event.reason}: {quoted(event.message)}"


def _detail(reason: str, message: str) -> str:
    return f": {quoted(message or reason)}" if message or reason else ""
