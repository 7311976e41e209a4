"""Why an object that exists cannot become what its manifest says, and what to do instead."""

import json
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from provisioner.diagnose import remedies
from provisioner.diagnose.plan.documents import at
from provisioner.diagnose.plan.immutable import Change, changes
from provisioner.diagnose.plan.reports import Objection
from provisioner.diagnose.plan.workloads import claims_from
from provisioner.diagnose.reports import Json
from provisioner.diagnose.state.cluster_state import ClusterState, Manifest, key_of
from provisioner.diagnose.state.manifests import Workload
from provisioner.diagnose.wording import kubectl, listed
from provisioner.kube.api.pods import NodeAffinity, Pod
from provisioner.kube.api.quantity import format_bytes, size_of
from provisioner.kube.api.types import BETA_CLASS, Claim
from provisioner.volumes.repairs import move_command

_MOST_CHANGES_SHOWN = 3
_PUT_BACK = "Put the former value back into the manifest."
_KEEP_CLAIMS = '{"spec":{"persistentVolumeClaimRetentionPolicy":{"whenDeleted":"Retain"}}}'


class Hindrance(NamedTuple):
    clause: str
    remedy: str


def objections_to_update(state: ClusterState, manifest: Manifest, new: Json) -> Iterator[Objection]:
    """`new` is the object as it would be stored."""
    if manifest.kind == "Pod":
        yield from _for_pod(state, manifest.existing, manifest.obj)
    if manifest.kind == "Job":
        yield from _for_job(manifest.existing, manifest.obj)
    if manifest.stored is None:
        return
    found = changes(manifest.kind, manifest.stored, new)
    if manifest.kind == "PersistentVolumeClaim":
        found += _other_changes_to_claim(manifest.existing, new)
        yield from _for_size(state, manifest.existing, size_of(at(new, "spec.resources.requests.storage")))
    if not found:
        return
    more = len(found[_MOST_CHANGES_SHOWN:])
    what = "; ".join(map(str, found[:_MOST_CHANGES_SHOWN])) + (f"; and {more} more" if more else "")
    remedy, *steps = _remedy(state, manifest, found)
    yield Objection(rule="immutable", message=f"It changes what is immutable: {what}.", remedy=remedy, steps=steps)


def patch_sizes(claims: list[Claim], size: int) -> str:
    patch = json.dumps({"spec": {"resources": {"requests": {"storage": format_bytes(size)}}}}, separators=(",", ":"))
    names = (claim.metadata.name for claim in claims)
    return kubectl("patch", "pvc", *names, "-p", patch, namespace=claims[0].metadata.namespace)


def move_to_class(stateful_set: Workload, class_name: str) -> str:
    namespace, name = key_of(stateful_set)
    return f"`{shlex.join(['csi-provisioner', 'move', f'sts/{name}', '-n', namespace, f'--class={class_name}'])}`"


def hindrance_to_growth(state: ClusterState, claim: Claim) -> Hindrance | None:
    """Why the API server would not let the claim grow. Admission goes by the claim's class."""
    name = state.class_name_of(claim)
    storage_class = state.classes.get(name)
    if not name and (claim.metadata.uid or state.knows("StorageClass")):
        return Hindrance("it has no class, and only a class with allowVolumeExpansion lets a claim grow", _PUT_BACK)
    if storage_class is None:
        if not state.knows("StorageClass"):
            state.note_lack("StorageClass", "it is not known whether a growing claim's class has allowVolumeExpansion")
            return None
        remedy = f"Create class {name} again with allowVolumeExpansion: true."
        return Hindrance(f"its class {name} {state.absent('StorageClass')}", remedy)
    if storage_class.allow_volume_expansion:
        return None
    command = kubectl("patch", "storageclass", name, "-p", '{"allowVolumeExpansion":true}')
    remedy = f"If {storage_class.provisioner} can expand volumes, allow that with {command}, and plan again."
    return Hindrance(f"class {name} does not have allowVolumeExpansion: true", f"{remedy} Otherwise keep the size.")


def _for_size(state: ClusterState, claim: Claim, size: int) -> Iterator[Objection]:
    if size == claim.size or size <= 0:
        return
    former = format_bytes(claim.size)
    change = f"It changes its size from {former} to {format_bytes(size)}"
    if claim.status.phase != "Bound":
        remedy = f"Keep {former} until it is bound."
        yield Objection(rule="resize", message=f"{change}, but only a bound claim can be resized.", remedy=remedy)
    elif size > claim.size:
        if hindrance := hindrance_to_growth(state, claim):
            yield Objection(rule="resize", message=f"{change}, but {hindrance.clause}.", remedy=hindrance.remedy)
    elif size <= (claim.status.size or claim.size):  # A request that has not been met yet may be lowered.
        remedy = f"Write {former} in the manifest. For a smaller volume, copy the data into a claim of another name."
        yield Objection(rule="resize", message=f"{change}, but a volume cannot shrink.", remedy=remedy)


def _other_changes_to_claim(claim: Claim, new: Json) -> Iterator[Change]:
    """Those that depend on more than the field itself."""
    old_class = claim.metadata.annotations.get(BETA_CLASS)
    new_class = (at(new, "metadata.annotations") or {}).get(BETA_CLASS)
    if old_class != new_class:
        yield Change(f"the annotation {BETA_CLASS}", old_class, new_class)
    old, wanted = claim.spec.volume_attributes_class_name or None, at(new, "spec.volumeAttributesClassName") or None
    is_given_up = wanted is None and claim.status.current_volume_attributes_class_name
    if old != wanted and (claim.status.phase != "Bound" or is_given_up):
        yield Change("spec.volumeAttributesClassName", old, wanted)


def _for_pod(state: ClusterState, old: Pod, new: Pod) -> Iterator[Objection]:
    """Admission adds volumes and selectors to a pod, so only what the manifest gives is compared."""
    claims = {volume.name: old.claim_name(volume) for volume in old.spec.volumes}
    differs = {
        "spec.volumes": any(claims.get(volume.name) != new.claim_name(volume) for volume in new.spec.volumes),
        "spec.nodeSelector": not new.spec.node_selector.items() <= old.spec.node_selector.items(),
        "spec.affinity": new.spec.affinity.node_affinity not in (NodeAffinity(), old.spec.affinity.node_affinity),
        "spec.nodeName": new.spec.node_name not in ("", old.spec.node_name),
    }
    if (fields := [name for name in differs if differs[name]]) and not old.spec.scheduling_gates:
        remedy = remedies.retain_before_pods_go(state, [old], "Delete the pod, and then apply the manifest.")
        yield Objection(rule="immutable", message=f"It changes what is immutable: {'; '.join(fields)}.", remedy=remedy)


def _for_job(old: Workload, new: Workload) -> Iterator[Objection]:
    """Only what the API server stores just as it was given is compared."""
    before, after = old.spec.template.spec, new.spec.template.spec
    claims = [{one.name: one.persistent_volume_claim for one in spec.volumes} for spec in (before, after)]
    programs = [[(one.image, one.command, one.args) for one in spec.containers] for spec in (before, after)]
    if claims[0] != claims[1] or programs[0] != programs[1]:
        message = "It changes what is immutable: spec.template."
        yield Objection(rule="immutable", message=message, remedy="Give the manifest a new name.")


def _remedy(state: ClusterState, manifest: Manifest, found: list[Change]) -> list[str]:
    """A sentence, and any steps that follow it."""
    old = manifest.existing
    match manifest.kind:
        case "StatefulSet" if not any(change.path.startswith("spec.selector") for change in found):
            return _for_stateful_set(state, manifest)
        case "PersistentVolumeClaim":
            return [_for_claim(state, old, found)]
        case "PersistentVolume":
            return [f"{_PUT_BACK} Otherwise: {remedies.create_again(old, 'the new value')}"]
        case "StorageClass" | "CSIDriver":
            command = kubectl("delete", manifest.kind.lower(), manifest.name)
            return [f"Delete it with {command}, and apply the manifest at once. Existing volumes stay as they are."]
        case "VolumeAttributesClass" | "VolumeSnapshot" | "VolumeSnapshotContent":
            return ["Give the manifest a new name."]
    return [_PUT_BACK]


def _for_claim(state: ClusterState, claim: Claim, found: list[Change]) -> str:
    if not claim.spec.volume_name:
        return f"{_PUT_BACK} It has no volume yet, so it can also be deleted and created again."
    namespace, name = key = key_of(claim)
    new_values = {change.path: change.new for change in found}
    if isinstance(class_name := new_values.get("spec.storageClassName"), str) and class_name:
        command = move_command(namespace, name, class_name=class_name)
        return f"{_PUT_BACK} A claim names its first class for ever, but `{command}` moves its data to {class_name}."
    if volume := state.volumes.get(str(new_values.get("spec.volumeName"))):
        return f"{_PUT_BACK} {remedies.hand_over(volume, key)}"
    return f"{_PUT_BACK} For a volume with the new value, copy the data into a claim of another name."


def _for_stateful_set(state: ClusterState, manifest: Manifest) -> list[str]:
    """Deleting it with --cascade=orphan leaves its pods and claims, and the new one adopts them."""
    old: Workload = manifest.existing
    new: Workload = manifest.obj
    namespace, name = key_of(old)
    templates = {template.metadata.name: template for template in new.spec.volume_claim_templates}
    formers = old.spec.volume_claim_templates
    if lost := [one.metadata.name for one in formers if one.metadata.name not in templates]:
        return [f"Keep the {listed('template', lost)}. Under another name, the pods would start with empty volumes."]
    steps = []
    for former in formers:
        size = templates[former.metadata.name].size
        claims = claims_from(state, old, former) if former.size < size else []
        smaller = [claim for claim in claims if claim.size < size and claim.status.phase != "Pending"]
        for claim in smaller:
            if hindrance := hindrance_to_growth(state, claim):
                return [f"Claim {claim.metadata.name} cannot grow, because {hindrance.clause}. {hindrance.remedy}"]
        if smaller:
            steps += [*_class_steps(state, smaller), f"Grow its claims: {patch_sizes(smaller, size)}"]
    if at(manifest.stored, "spec.persistentVolumeClaimRetentionPolicy.whenDeleted") == "Delete":
        command = kubectl("patch", "statefulset", name, "-p", _KEEP_CLAIMS, namespace=namespace)
        steps.insert(0, f"Make it retain its claims: {command}")
    new_classes = {templates[one.metadata.name].class_name for one in formers} - {one.class_name for one in formers}
    moves = [f"Move the data to class {one}: {move_to_class(old, one)}" for one in new_classes if one]
    command = kubectl("delete", "statefulset", name, "--cascade=orphan", namespace=namespace)
    return [
        "Put the former value back, or replace the StatefulSet while its pods keep running:",
        *steps,
        f"Delete it without its pods and claims: {command}",
        "Apply the manifest. Existing claims do not follow the template, and new ones do.",
        *(moves if len(formers) == 1 else ()),  # `move` gives all claims of a pod the same class.
    ]


def _class_steps(state: ClusterState, claims: list[Claim]) -> Iterator[str]:
    """For a class that is not known to allow expansion yet."""
    to_apply = {one.name for one in state.manifests if one.kind == "StorageClass" and _enables_expansion(one)}
    for name in sorted(set(map(state.class_name_of, claims))):
        if name in to_apply:
            yield f"Apply the manifest of class {name}, which allows expansion."
        elif name not in state.classes:
            yield "Check that the claims' class has allowVolumeExpansion: true. If not, stop here."


def _enables_expansion(manifest: Manifest) -> bool:
    return bool(manifest.existing and not manifest.existing.allow_volume_expansion)
