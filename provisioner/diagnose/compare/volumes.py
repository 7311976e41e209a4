"""Compares each provisioned PV of a driver with the one that this sidecar would have written for its claim.

A PV was made from the claim and class of its day, and any of the three may have changed since. Such drift is told
apart from a difference between the two sidecars, and a PV whose origin is lost is not compared at all.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from provisioner.diagnose.compare.placement import PlacementJudge
from provisioner.diagnose.compare.reports import VolumeDifference
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.errors import Refusal
from provisioner.kube.api.types import PROVISIONED_BY, Claim, StorageClass, Volume
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import Policy
from provisioner.volumes import builder, comparison, pv
from provisioner.volumes.comparison import REFUSED, Difference
from provisioner.volumes.drivers import driver_behind
from provisioner.volumes.options import RequestOptions

_MADE_IN_TREE = "kubernetes.io/createdby"
# The fields that can be edited, and that no flag has a part in.
_EDITABLE = {
    "spec.persistentVolumeReclaimPolicy": "The reclaim policy was edited.",
    "spec.mountOptions": "The mount options were edited, on the PV or its class.",
    "spec.accessModes": "The access modes were edited.",
    "spec.storageClassName": "The class name was edited.",
}
_FLAGS_BEHIND = {
    comparison.NAME: "--volume-name-prefix, --volume-name-uuid-length and --volume-name-template",
    comparison.AFFINITY: "the gate Topology",
    "fsType": "--default-fstype",
    "readOnly": "--controller-publish-readonly",
    "volumeAttributesClassName": "the gate VolumeAttributesClass",
}
_UID_DIGITS = 8  # So many digits of a claim's UID in a PV's name show that it was made for that claim.


class _NotComparable(Exception):
    """Its message is the reason, worded so that many PVs can share it."""


@dataclass
class ComparedVolumes:
    """`drift` and `not_compared` hold the names of PVs, by the reason."""

    compared: list[Volume] = field(default_factory=list)
    differences: list[VolumeDifference] = field(default_factory=list)
    drift: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    not_compared: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def compare_volumes(state: ClusterState, options: RequestOptions, policy: Policy, index: NodeIndex) -> ComparedVolumes:
    outcome = ComparedVolumes()
    judge = PlacementJudge(index, policy)
    for name, volume in sorted(state.volumes.items()):
        if driver_behind(volume) != options.driver:
            continue
        try:
            claim = _claim_of(state, volume, options)
            storage_class = _class_of(state, claim, options.driver)
            differences = _differences(volume, claim, storage_class, options, judge, state.now)
        except _NotComparable as reason:
            outcome.not_compared[str(reason)].append(name)
            continue
        outcome.compared.append(volume)
        drifted = set()
        for difference in differences:
            if drift := _drift(difference, volume, claim, storage_class):
                drifted.add(drift)
            else:
                outcome.differences.append(_reported(name, difference))
        for drift in sorted(drifted):
            outcome.drift[drift].append(name)
    return outcome


def _claim_of(state: ClusterState, volume: Volume, options: RequestOptions) -> Claim:
    """The claim for which a sidecar made the PV."""
    annotations = volume.metadata.annotations
    if not builder.serves(options.driver, annotations.get(PROVISIONED_BY, "")):
        raise _NotComparable("It was made by hand, not by this driver's provisioner.")
    if _MADE_IN_TREE in annotations:
        raise _NotComparable("It was made by the in-tree plugin, not by a sidecar.")
    reference = volume.spec.claim_ref
    claim = state.claims.get((reference.namespace, reference.name)) if reference else None
    if reference is None or claim is None or reference.uid not in ("", claim.metadata.uid):
        if claim is not None:
            raise _NotComparable("It no longer belongs to the claim that it names.")
        raise _NotComparable("Its claim is gone." if state.live else "Its claim is gone, or not in the files.")
    if builder.belongs_to_populator(claim):
        raise _NotComparable("A populator had it made for a temporary claim.")
    if not _is_named_after(volume, claim):
        raise _NotComparable("It was not made for the claim that has it, as happens with a restored or reused PV.")
    return claim


def _is_named_after(volume: Volume, claim: Claim) -> bool:
    """Under any flags, a PV's name ends in the claim's UID or in its first digits."""
    name = volume.metadata.name
    digits = claim.metadata.uid.replace("-", "")
    if not digits:
        return False
    return digits[:_UID_DIGITS] in name.replace("-", "") or digits.startswith(name.rpartition("-")[2])


def _class_of(state: ClusterState, claim: Claim, driver: str) -> StorageClass:
    storage_class = state.classes.get(claim.class_name)
    if storage_class is None:
        raise _NotComparable(f"Its class {claim.class_name} {state.absent('StorageClass')}.")
    if not builder.serves(driver, storage_class.provisioner):
        raise _NotComparable(f"Its class {claim.class_name} was replaced by one of another provisioner.")
    return storage_class


def _differences(
    volume: Volume,
    claim: Claim,
    storage_class: StorageClass,
    options: RequestOptions,
    judge: PlacementJudge,
    now: float,
) -> list[Difference]:
    """The claim's data source is not looked up: it leaves no trace on the PV, and may be long gone."""
    try:
        csi_class = builder.as_csi(storage_class, options.driver)
        request = builder.build_request(claim, csi_class, options)
    except Refusal as refusal:
        if _was_replaced(storage_class, volume) or _reads_annotations(storage_class):
            raise _NotComparable(f"Its class or claim has changed since. {refusal.cause}") from None
        return [Difference(REFUSED, "provisioned", f"refused: {refusal}")]
    # An in-tree class may have been replaced by one that names the driver.
    request = replace(request, provisioner=volume.metadata.annotations[PROVISIONED_BY])
    try:
        differences = comparison.compare_volume(volume, request, judge.index, judge.policy, now)
        reply = pv.reported_segments(request, comparison.reply_behind(volume, options.driver))
    except Refusal as refusal:
        raise _NotComparable(refusal.cause) from None
    if not request.topology:
        return differences
    # What another request would lead to says more than what we would make of the same reply.
    of_request = judge.differences(builder.placement(claim, csi_class), reply)
    if _was_replaced(storage_class, volume):  # The reply was to the terms of another class.
        of_request = [difference for difference in of_request if difference.field == REFUSED]
    superseded = {difference.field for difference in of_request}
    return [one for one in differences if not (one.intended and one.field in superseded)] + of_request


def _drift(difference: Difference, volume: Volume, claim: Claim, storage_class: StorageClass) -> str:
    """What has changed since the PV was made and so explains the difference, or "" if nothing has."""
    path = difference.field
    is_of_secret = "secret" in path.lower()
    comes_from_class = is_of_secret or path.endswith(("fsType", "ReclaimPolicy", "mountOptions"))
    if comes_from_class and _was_replaced(storage_class, volume):
        return f"The class {storage_class.metadata.name} was replaced."
    if is_of_secret and difference.theirs and _reads_annotations(storage_class):
        return "The claim's annotation that names a Secret was edited."
    claim_wants_other = (claim.spec.volume_attributes_class_name or None) != difference.theirs
    if path.endswith("volumeAttributesClassName") and claim_wants_other:
        return "The claim was given another VolumeAttributesClass."
    return _EDITABLE.get(path, "")


def _was_replaced(storage_class: StorageClass, volume: Volume) -> bool:
    """A class's parameters are immutable, so they differ from those of the PV's day only if the class is younger."""
    of_class, of_volume = storage_class.metadata, volume.metadata
    if of_class.creation_timestamp is None or of_volume.creation_timestamp is None:
        return False
    if of_class.creation_timestamp != of_volume.creation_timestamp:
        return of_class.creation_timestamp > of_volume.creation_timestamp
    # Timestamps have whole seconds. Within one second, etcd's revisions tell the order.
    versions = (of_class.resource_version, of_volume.resource_version)
    return all(re.fullmatch(r"\d{1,20}", version) for version in versions) and int(versions[0]) > int(versions[1])


def _reads_annotations(storage_class: StorageClass) -> bool:
    return any("pvc.annotations[" in value for value in storage_class.parameters.values())


def _reported(volume: str, difference: Difference) -> VolumeDifference:
    flags = next((flags for path, flags in _FLAGS_BEHIND.items() if difference.field.endswith(path)), "")
    advice = f"Check {flags}, which may have been different when the PV was made." if flags else ""
    return VolumeDifference(
        volume=volume,
        field=difference.field,
        theirs=difference.theirs,
        ours=difference.ours,
        intended=difference.intended,
        reason=difference.intention or difference.advice or advice,
    )
