"""Whether a volume can be copied through a snapshot, and with which classes. No I/O."""

from collections.abc import Sequence

from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.errors import Refusal
from provisioner.kube.api.types import Claim, Object, StorageClass, Volume
from provisioner.repair.upgrade.vendor_keys import belongs_to_one_node
from provisioner.topology.policy import Policy

_IS_DEFAULT = "snapshot.storage.kubernetes.io/is-default-class"
_OWN_NAMES = ("${pvc.name}", "${pvc.annotations", "${pv.name}")
_COPY_FILES = "Copy its files to a new claim instead."


class SnapshotClass(Object, frozen=True):
    driver: str = ""


def driver_to_copy(claim: Claim, volume: Volume) -> str:
    name = claim.metadata.name
    if volume.spec.csi is None:
        raise Refusal(f"The PV of claim {name} is not a CSI volume, and only those have snapshots.", _COPY_FILES)
    if "ReadWriteMany" in volume.spec.access_modes:
        cause = f"Claim {name} is ReadWriteMany, so nothing shows when its last writer has stopped."
        raise Refusal(cause, _COPY_FILES)
    if belongs_to_one_node(volume, Policy()):
        raise Refusal(f"The disk of claim {name} is on one node, and so are its snapshots.", _COPY_FILES)
    return volume.spec.csi.driver


def class_for_copy(state: ClusterState, volume: Volume, driver: str, wanted: str) -> StorageClass:
    """A claim names its first class for ever, so without `wanted` it is the PV's."""
    name = wanted or volume.class_name
    remedy = f"Name a class of {driver} with --class."
    found = state.classes.get(name)
    if found is None:
        raise Refusal(f"There is no StorageClass {name[:300]!r} to make the new disk with.", remedy)
    if found.provisioner != driver:
        raise Refusal(
            f"Class {name} belongs to {found.provisioner}, which cannot restore a snapshot of {driver}.", remedy
        )
    for key, value in found.parameters.items():
        if "secret-name" in key.lower() and any(token in value for token in _OWN_NAMES):
            cause = f"Class {name} finds a Secret by each claim or PV ({key}), and the copy is made under other names."
            raise Refusal(cause, remedy)
    if not found.waits_for_pod:
        _check_no_spare_volume(state, found, volume)
    return found


def _check_no_spare_volume(state: ClusterState, storage_class: StorageClass, volume: Volume) -> None:
    """Kubernetes binds a claim of such a class to any PV that fits, whatever the claim's data source."""
    name = storage_class.metadata.name
    for other in state.volumes.values():
        if other.spec.claim_ref is None and other.class_name == name and other.size >= volume.size:
            raise Refusal(
                f"Class {name} binds at once, and its Available PV {other.metadata.name} would be taken for the copy.",
                "Reserve that PV with a claimRef, or name a WaitForFirstConsumer class with --class.",
            )


def snapshot_class_for(classes: Sequence[SnapshotClass], driver: str, wanted: str) -> str:
    """The wanted one, or else the driver's default, or else its only one."""
    own = [each.metadata for each in classes if each.driver == driver]
    if wanted:
        if not any(each.name == wanted for each in own):
            raise Refusal(f"{driver} has no VolumeSnapshotClass {wanted[:300]!r}.", "Correct --snapshot-class.")
        return wanted
    if not own:
        raise Refusal(
            f"There is no VolumeSnapshotClass for {driver}, and a move goes through a snapshot.",
            "Create one. It needs the snapshot controller, and the driver's csi-snapshotter sidecar.",
        )
    candidates = [each for each in own if each.annotations.get(_IS_DEFAULT) == "true"] or own
    if len(candidates) > 1:
        names = ", ".join(sorted(each.name for each in candidates))
        raise Refusal(f"{driver} has more than one VolumeSnapshotClass: {names}.", "Name one with --snapshot-class.")
    return candidates[0].name
