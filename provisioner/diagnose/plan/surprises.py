"""Warnings about manifests that are applied without an error, and then do something else with data than was meant."""

from collections.abc import Iterator

from provisioner.diagnose import remedies
from provisioner.diagnose.plan.documents import at
from provisioner.diagnose.plan.updates import hindrance_to_growth, move_to_class, patch_sizes
from provisioner.diagnose.plan.workloads import replica_claims
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState, Manifest, key_of
from provisioner.diagnose.state.manifests import Workload
from provisioner.diagnose.wording import listed
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.disks import VolumesByDisk, disk_behind
from provisioner.volumes.repairs import repair_of

_LEAST_MEANT = 1024  # Bytes. People write 10 for 10Gi, and 500m for 500Mi.


def warnings_about(state: ClusterState, manifest: Manifest) -> Iterator[str]:
    existing = manifest.existing
    if existing and existing.metadata.deletion_timestamp:
        yield f"{manifest.kind} {manifest.name} is being deleted, and applying its manifest does not stop that."
    if manifest.kind == "StatefulSet" and manifest.obj:
        for template in manifest.obj.spec.volume_claim_templates:
            yield from _kept_claims(state, manifest.obj, template)
        yield from _scaled_away(state, manifest)
    if manifest.kind in ("PersistentVolume", "PersistentVolumeClaim") and existing and (repair := repair_of(existing)):
        yield (
            f"A {repair.operation} of {manifest.kind} {manifest.name} is under way, or was interrupted. Finish it with "
            f"`{repair.command}` before you apply the manifest."
        )
    if manifest.kind == "PersistentVolume" and existing:
        yield from _changed_volume(existing, manifest.obj)
    if manifest.kind == "PersistentVolumeClaim" and manifest.obj and 0 < manifest.obj.size < _LEAST_MEANT:
        size = at(manifest.document, "spec.resources.requests.storage")
        yield f"Claim {manifest.name} asks for {size}, which is less than 1Ki. Give a unit such as Mi or Gi."


def shared_disks(state: ClusterState) -> Iterator[str]:
    """For new PVs whose disk another PV has too."""
    new = [one.obj for one in state.manifests if one.kind == "PersistentVolume" and one.obj and not one.existing]
    by_disk = VolumesByDisk(state.volumes.values() if new else ())
    for volume in new:
        sharing = by_disk.of(disk_behind(volume))
        if len(sharing) > 1 and any(one.spec.reclaim_policy == "Delete" for one in sharing):
            names = listed("PV", (one.metadata.name for one in sharing))
            stored = (one for one in sharing if one.metadata.uid)
            remedy = remedies.retain_first(stored, "Give each of them the policy Retain in its manifest.")
            yield f"The {names} refer to one disk, which the reclaim policy Delete would take from all. {remedy}"


def _changed_volume(old: Volume, new: Volume) -> Iterator[str]:
    name = old.metadata.name
    if old.spec.reclaim_policy == "Retain" and new.spec.reclaim_policy != "Retain":
        when = "at once" if old.status.phase == "Released" else "when its claim is deleted"
        yield f"PV {name} would lose the reclaim policy Retain, so its data would be deleted {when}."
    holder, wanted = old.spec.claim_ref, new.spec.claim_ref
    if holder and holder.uid and wanted and (holder.namespace, holder.name) != (wanted.namespace, wanted.name):
        warning = f"PV {name} keeps the UID of claim {holder.name} in its claimRef, so it would become Released."
        yield f"{warning} {remedies.hand_over(old, (wanted.namespace, wanted.name))}"


def left_behind(cluster: Cluster, claim: Claim) -> Iterator[str]:
    """For a claim that gets a new volume, although an earlier claim of its name has left one."""
    key = key_of(claim)
    for volume in cluster.free_volumes.left_behind(key)[:1]:
        yield (
            f"Claim {key[1]} would get an empty volume, while PV {volume.metadata.name} is Released with the data of "
            f"an earlier claim of that name. {remedies.hand_over(volume, key)}"
        )


def _kept_claims(state: ClusterState, workload: Workload, template: Claim) -> Iterator[str]:
    """A StatefulSet's controller uses any claim that has the right name, and never changes one."""
    kept = [state.claims[key] for key in map(key_of, replica_claims(workload, template)) if key in state.claims]
    subject = f"StatefulSet {workload.metadata.name} keeps its"
    wanted = template.class_name
    if others := [claim for claim in kept if wanted and _class_of_data(state, claim) != wanted]:
        classes = ", ".join(sorted({_class_of_data(state, claim) or '""' for claim in others}))
        command = move_to_class(workload, wanted)
        yield f"{subject} {_names(others)} of class {classes}, though its template says {wanted}. See {command}."
    if smaller := [claim for claim in kept if claim.size < template.size]:
        sizes = f"of {format_bytes(smaller[0].size)}, though its template says {format_bytes(template.size)}"
        remedy = f"To grow, use {patch_sizes(smaller, template.size)}."
        if hindrance := hindrance_to_growth(state, smaller[0]):
            remedy = f"Claim {smaller[0].metadata.name} cannot grow, because {hindrance.clause}."
        yield f"{subject} {_names(smaller)} {sizes}. {remedy}"
    wanted_modes = set(template.spec.access_modes), template.spec.volume_mode
    if unlike := [claim for claim in kept if (set(claim.spec.access_modes), claim.spec.volume_mode) != wanted_modes]:
        yield f"{subject} {_names(unlike)}, with other accessModes or another volumeMode than its template has."


def _class_of_data(state: ClusterState, claim: Claim) -> str:
    """A claim names its first class for ever, so after a move only its PV tells."""
    volume = state.volumes.get(claim.spec.volume_name)
    return volume.class_name if volume and volume.class_name else state.class_name_of(claim)


def _scaled_away(state: ClusterState, manifest: Manifest) -> Iterator[str]:
    path = "spec.persistentVolumeClaimRetentionPolicy.whenScaled"
    if not manifest.existing or (at(manifest.document, path) or at(manifest.stored, path)) != "Delete":
        return
    if at(manifest.document, "spec.replicas") is None:
        return
    templates = manifest.existing.spec.volume_claim_templates
    staying = {key_of(claim) for template in templates for claim in replica_claims(manifest.obj, template)}
    present = (claim for template in templates for claim in replica_claims(manifest.existing, template))
    if going := [state.claims[key] for key in map(key_of, present) if key in state.claims and key not in staying]:
        warning = f"With whenScaled: Delete, StatefulSet {manifest.name} deletes its {_names(going)} as it shrinks."
        volumes = (state.volumes.get(claim.spec.volume_name) for claim in going)
        yield f"{warning} {remedies.retain_first(volumes, '')}".strip()


def _names(claims: list[Claim]) -> str:
    return listed("claim", (claim.metadata.name for claim in claims))
