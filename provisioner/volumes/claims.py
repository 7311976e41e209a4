"""Whether a claim is ours to serve now."""

from enum import Enum, auto

from provisioner.kube.api.types import Claim, StorageClass
from provisioner.volumes.builder import belongs_to_populator, serves


class NotNow(Enum):
    """Why a pending claim gets no CreateVolume just now."""

    CLASS_MISSING = auto()
    OTHER_PROVISIONER = auto()  # The claim is handed to us, but its class now names another provisioner.
    WAITS_FOR_POD = auto()
    WAITS_FOR_NODE_ELECTION = auto()  # In per-node mode, a claim that binds immediately has no node until one takes it.
    WAITS_FOR_POPULATOR = auto()


def needs_volume(claim: Claim) -> bool:
    return not claim.spec.volume_name and not claim.metadata.deletion_timestamp


def is_pending(claim: Claim, driver: str, own_node: str = "") -> bool:
    """Whether the claim waits for this sidecar. `own_node` is the node that it serves in per-node mode."""
    if not needs_volume(claim) or not claim.handed_to(driver):
        return False
    return not own_node or claim.selected_node in ("", own_node)


def why_not_now(claim: Claim, storage_class: StorageClass | None, driver: str, *, per_node: bool) -> NotNow | None:
    """For a pending claim. None means that it is to be served."""
    if storage_class is None:
        return NotNow.CLASS_MISSING
    if not serves(driver, storage_class.provisioner):
        return NotNow.OTHER_PROVISIONER
    if storage_class.waits_for_pod and not claim.selected_node:
        return NotNow.WAITS_FOR_POD
    if per_node and not claim.selected_node:
        return NotNow.WAITS_FOR_NODE_ELECTION
    if belongs_to_populator(claim):
        return NotNow.WAITS_FOR_POPULATOR
    return None
