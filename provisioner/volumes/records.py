"""What is kept of a PV, and what it asks of us. Pure."""

from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from provisioner.kube.api.selectors import volume_admits
from provisioner.kube.api.types import MIGRATED_TO, PROVISIONED_BY, Expression, Volume
from provisioner.topology.original import ORIGINAL_TOPOLOGY, original_segments
from provisioner.topology.segments import Segment, segment, within
from provisioner.volumes.builder import serves
from provisioner.volumes.disks import DiskId, disk_behind, handle_if_readable
from provisioner.volumes.pv import FINALIZER

WATCH_NONCE = "csi-provisioner/watch-nonce"  # sidecar/evidence.py says what it is for.


class Action(Enum):
    PROTECT = "add the finalizer"
    UNPROTECT = "remove the finalizer"
    DELETE = "delete the volume"


class PendingAction(NamedTuple):
    task: Action
    uid: str
    policy: str
    finalizer_at: int  # -1 if ours is not among them.
    terminating: bool
    class_name: str
    phase_since: float | None  # Seconds since the epoch.


class VolumeRecord(Struct, frozen=True, gc=False):
    handle: str  # What the driver is given for this PV. Empty if the PV names no disk of the driver.
    disk: DiskId | None
    claim_uid: str
    action: PendingAction | None
    released_with_retain: bool = False  # Its claim is gone, and its disk is kept.
    affinity_keys: frozenset[str] = frozenset()  # The labels that give its place, and so not a guard's.
    watch_nonce: str = ""

    @property
    def due_for_deletion(self) -> bool:
        return self.action is not None and self.action.task is Action.DELETE


def is_ours(volume: Volume, driver: str) -> bool:
    """Whether this driver's provisioner deletes it."""
    annotations = volume.metadata.annotations
    if PROVISIONED_BY in annotations:
        return serves(driver, annotations[PROVISIONED_BY]) or serves(driver, annotations.get(MIGRATED_TO, ""))
    return serves(driver, volume.spec.csi.driver if volume.spec.csi else annotations.get(MIGRATED_TO, ""))


def reachable(volume: Volume, node_labels: Mapping[str, str] | None) -> bool:
    """`node_labels` are the topology of the one node that we serve, or None if we serve all."""
    affinity = volume.spec.node_affinity
    if not node_labels or affinity is None or volume_admits(affinity.required, node_labels):
        return True
    # The affinity may also hold the node selector, whose labels are no part of the driver's topology.
    original = original_segments(volume.metadata.annotations)
    return original is not None and (not original or any(within(place, node_labels) for place in original))


def pending_action_of(volume: Volume, driver: str) -> PendingAction | None:
    task = _task_for(volume)
    if task is None or not is_ours(volume, driver):
        return None
    meta = volume.metadata
    changed = volume.status.last_phase_transition_time
    return PendingAction(
        task=task,
        uid=meta.uid,
        policy=volume.spec.reclaim_policy,
        finalizer_at=meta.finalizers.index(FINALIZER) if FINALIZER in meta.finalizers else -1,
        terminating=meta.deletion_timestamp is not None,
        class_name=volume.spec.storage_class_name,
        phase_since=changed.timestamp() if changed else None,
    )


def _task_for(volume: Volume) -> Action | None:
    protected = FINALIZER in volume.metadata.finalizers
    terminating = volume.metadata.deletion_timestamp is not None
    if volume.spec.reclaim_policy != "Delete":
        return Action.UNPROTECT if protected else None
    if volume.status.phase == "Released":
        # Whoever took our finalizer off a PV that is being deleted wants the disk left alone.
        return Action.DELETE if protected or not terminating else None
    return Action.PROTECT if volume.status.phase == "Bound" and not protected and not terminating else None


def record_of(volume: Volume, driver: str) -> VolumeRecord | None:
    handle = handle_if_readable(volume, driver)
    action = pending_action_of(volume, driver)
    claim = volume.spec.claim_ref
    if not handle and not action:
        return None
    return VolumeRecord(
        handle=handle,
        disk=disk_behind(volume) if handle else None,
        claim_uid=claim.uid if claim else "",
        action=action,
        released_with_retain=volume.status.phase == "Released" and volume.spec.reclaim_policy == "Retain",
        affinity_keys=_affinity_keys(volume),
        watch_nonce=volume.metadata.annotations.get(WATCH_NONCE, ""),
    )


def _affinity_keys(volume: Volume) -> frozenset[str]:
    affinity = volume.spec.node_affinity
    terms = affinity.required.node_selector_terms if affinity and affinity.required else ()
    expressions = (expression for term in terms for expression in term.match_expressions)
    return _shared(frozenset(expression.key for expression in expressions if expression.operator == "In"))


@lru_cache(maxsize=64)
def _shared(keys: frozenset[str]) -> frozenset[str]:
    """Thousands of PVs name the same keys, so their records share one set."""
    return keys


def segments_of(volume: Volume) -> list[Segment]:
    """Where the PV's disk is, in the driver's keys. Empty if that is not known."""
    if ORIGINAL_TOPOLOGY in volume.metadata.annotations:
        return original_segments(volume.metadata.annotations) or []
    affinity = volume.spec.node_affinity
    if volume.spec.csi is None or affinity is None or affinity.required is None:
        return []
    return [
        segment({each.key: each.values[0] for each in term.match_expressions if _names_one_value(each)})
        for term in affinity.required.node_selector_terms
    ]


def _names_one_value(expression: Expression) -> bool:
    return expression.operator == "In" and len(expression.values) == 1
