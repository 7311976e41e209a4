"""What keeps a claim from having a usable volume, on whatever node."""

from typing import NamedTuple

from msgspec.structs import replace

from provisioner.diagnose import remedies
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.forecast.sidecar_model import NO_PROVISIONER
from provisioner.diagnose.scheduler.volumes.binding import differences, held_by_another, is_reserved_for, lacking_modes
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import KINDS
from provisioner.kube.api.plugins import is_removed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import BETA_CLASS, Claim, StorageClass, Volume
from provisioner.topology.segments import short_list

_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"


class Obstacle(NamedTuple):
    """Both clauses follow the words `the claim`. The gist is the same for all claims that have this cause."""

    clause: str
    remedy: str
    gist: str


def obstacle(cluster: Cluster, claim: Claim) -> Obstacle | None:
    state = cluster.state
    if claim.spec.volume_name:
        volume = state.volumes.get(claim.spec.volume_name)
        return _in_named_volume(state, claim, volume) if volume else _volume_missing(state, claim)
    if _BIND_COMPLETED in claim.metadata.annotations:
        clause = f"has the annotation {_BIND_COMPLETED} and no volumeName, so Kubernetes takes it for Lost"
        return Obstacle(clause, "Remove that annotation, which comes from a copy of a bound claim.", clause)
    if cluster.free_volumes.offers(claim).best:
        return None
    class_name = state.class_name_of(claim)
    if storage_class := state.classes.get(class_name):
        return _in_class(cluster, claim, storage_class)
    if cannot_tell(state, "StorageClass", claim) and (class_name or claim.spec.storage_class_name is None):
        return None
    return _with_near_miss(cluster, claim, _class_missing(state, claim, class_name))


def cannot_tell(state: ClusterState, kind: str, user: Claim | Pod) -> bool:
    """Whether an object that `user` needs may exist unseen. A manifest must bring along what it needs."""
    if state.knows(kind, user.metadata.namespace if KINDS[kind].namespaced else ""):
        return False
    return kind in state.unread or bool(user.metadata.uid)


def overridden_class(claim: Claim) -> str:
    """A clause for a claim whose annotation names another class than its spec does, or else ""."""
    if claim.spec.storage_class_name in (None, claim.class_name):
        return ""
    return f'its annotation {BETA_CLASS} wins over its storageClassName "{claim.spec.storage_class_name}"'


def _volume_missing(state: ClusterState, claim: Claim) -> Obstacle | None:
    lost = claim.status.phase == "Lost"
    is_stored = bool(claim.metadata.uid) or claim.status.phase == "Bound"
    is_just_unseen = not state.knows("PersistentVolume") and (state.live or is_stored)
    if is_just_unseen and not lost:
        return None
    verb = "has lost" if lost else "names"
    absent = state.absent("PersistentVolume")
    return Obstacle(
        f"{verb} the PV {claim.spec.volume_name}, which {absent}",
        f"If its disk still exists, create that PV again with the policy Retain and {remedies.RESERVED_FOR_CLAIM}. "
        "A new claim without volumeName would get an empty volume.",
        f"{verb} a PV that {absent}",
    )


def _in_named_volume(state: ClusterState, claim: Claim, volume: Volume) -> Obstacle | None:
    subject = f"names the PV {volume.metadata.name}"
    if volume.spec.claim_ref and not is_reserved_for(volume, claim):
        clause, remedy = held_by_another(volume, claim)
        return Obstacle(f"{subject}, {clause}", remedy, "names a PV whose claimRef is that of another claim")
    if plugin := volume.spec.removed_plugin:
        fault = f"of the in-tree plugin {plugin}, which Kubernetes has removed"
        return Obstacle(f"{subject} {fault}", remedies.replace_removed_plugin(volume), f"names a PV {fault}")
    # Kubernetes does not compare a claim with a PV that is reserved for it.
    if volume.spec.claim_ref or claim.status.phase == "Bound" or _BIND_COMPLETED in claim.metadata.annotations:
        return None
    # A new claim that names no class gets the default one, even if it names a PV.
    as_stored = claim if claim.metadata.uid else replace(claim, spec=replace(claim.spec, volume_name=""))
    for clause, remedy in (
        *differences(claim, state.class_name_of(as_stored), volume),
        *lacking_modes(claim, volume),
    ):
        return Obstacle(f"{subject}, {clause}", remedy, f"names a PV, {clause}")
    return None


def _in_class(cluster: Cluster, claim: Claim, storage_class: StorageClass) -> Obstacle | None:
    name = storage_class.metadata.name
    if is_removed(storage_class.provisioner):
        clause = f"is of class {name}, whose in-tree plugin {storage_class.provisioner} Kubernetes has removed"
        remedy = "Install the storage system's CSI driver, and create the claim again with a class of that driver."
        return Obstacle(clause, remedy, clause)
    if storage_class.provisioner in NO_PROVISIONER and not cannot_tell(cluster.state, "PersistentVolume", claim):
        clause = f"is of class {name}, which makes no volumes, and no free PV fits it"
        return _with_near_miss(cluster, claim, Obstacle(clause, remedies.CREATE_VOLUME, clause))
    if claim.spec.selector is not None and cluster.free_volumes.near_miss(claim):
        clause = "has a selector, so no volume is made for it, and no free PV fits it"
        return _with_near_miss(cluster, claim, Obstacle(clause, "Create the claim again without one.", clause))
    return None


def _class_missing(state: ClusterState, claim: Claim, class_name: str) -> Obstacle:
    choice = f"another class ({short_list(sorted(state.classes))})" if state.classes else "a class"
    if class_name:
        clause = f"needs the StorageClass {class_name}, which {state.absent('StorageClass')}"
        remedy = f"Create that class, or create the claim again with {choice}."
    elif claim.spec.storage_class_name is None:
        clause = "names no StorageClass, no class is the default, and no free PV fits it"
        remedy = f"Mark a class as the default, or create the claim again with {choice}."
    else:
        clause = 'has storageClassName: "", and no free PV fits it'
        remedy = f"Create a PV for it, with {remedies.RESERVED_FOR_CLAIM}. Or name {choice}."
    if overridden := overridden_class(claim):
        clause += f" ({overridden})"
        remedy = "Create the claim again without that annotation."
    return Obstacle(clause, remedy, clause)


def _with_near_miss(cluster: Cluster, claim: Claim, found: Obstacle) -> Obstacle:
    near = cluster.free_volumes.near_miss(claim)
    if near is None:
        return found
    return Obstacle(
        f"{found.clause}; the nearest is {near.clause}", f"{near.remedy} Otherwise: {found.remedy}", found.gist
    )
