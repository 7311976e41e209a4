"""A whole PV at each stage of its conversion. No I/O.

A PV that is being converted carries one annotation, the `Mark`. It records the stage and everything that the conversion
has taken from the PV, so any later run can finish the work or undo it. Each function returns a changed copy.
"""

from copy import deepcopy
from enum import StrEnum
from typing import Any

import msgspec
from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.topology.segments import REGION

Manifest = dict[str, Any]

CONVERSION = "csi-provisioner/conversion"
# The scheduler enforces a PV's region label for new pods, and nothing enforces it for running ones. The zone label
# would do the same, but an in-tree GCE volume takes its id from that.
HOLD_REGION = "csi-provisioner-converting"
_POLICY = "persistentVolumeReclaimPolicy"
_PV_PROTECTION = "kubernetes.io/pv-protection"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_OWN_METADATA = ("name", "labels", "annotations", "finalizers", "ownerReferences")


class ConversionStage(StrEnum):
    HELD = "Held"  # The scheduler places no new pod that uses the PV.
    RETAINED = "Retained"  # It is also safe to delete: its policy is Retain, and no storage finalizer is on it.
    RECREATED = "Recreated"  # This is the new PV. It keeps Retain until its claim is Bound again.


class VolumeChange(msgspec.Struct, rename="camel", frozen=True):
    """What a conversion gives a PV."""

    node_affinity: dict[str, Any]
    labels: dict[str, str]
    annotations: dict[str, str]


class Mark(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """The stage, and the PV's own values for the fields that the stage has changed."""

    stage: ConversionStage
    region_label: str | None = None
    reclaim_policy: str | None = None
    finalizers: tuple[str, ...] = ()
    change: VolumeChange | None = None


def mark_of(pv: Manifest) -> Mark | None:
    text = pv["metadata"].get("annotations", {}).get(CONVERSION)
    if text is None:
        return None
    try:
        return msgspec.json.decode(text, type=Mark)
    except msgspec.DecodeError:
        raise Refusal(
            f"The annotation {CONVERSION} cannot be read.",
            "Compare the PV's labels, finalizers and reclaim policy with its backup, then remove the annotation.",
        ) from None


def is_terminating(pv: Manifest) -> bool:
    return "deletionTimestamp" in pv["metadata"]


def held(pv: Manifest) -> Manifest:
    result = deepcopy(pv)
    labels = result["metadata"].setdefault("labels", {})
    mark = Mark(ConversionStage.HELD, region_label=labels.get(REGION))
    labels[REGION] = HOLD_REGION
    return _marked(result, mark)


def retained(pv: Manifest, mark: Mark, change: VolumeChange) -> Manifest:
    """The held PV, made safe to delete."""
    return _with_retain(pv, replace(mark, stage=ConversionStage.RETAINED, change=change))


def without_finalizers(pv: Manifest) -> Manifest:
    """Writing this ends a PV that is being deleted."""
    result = deepcopy(pv)
    result["metadata"]["finalizers"] = []
    result["spec"][_POLICY] = "Retain"
    return result


def recreated(saved: Manifest) -> Manifest:
    """What to create for a saved manifest."""
    return _with_retain(saved, Mark(ConversionStage.RECREATED))


def unmarked(pv: Manifest, mark: Mark) -> Manifest:
    """The PV with all that the mark records given back."""
    result = deepcopy(pv)
    metadata = result["metadata"]
    del metadata["annotations"][CONVERSION]
    if metadata.get("labels", {}).get(REGION) == HOLD_REGION:
        del metadata["labels"][REGION]
        if mark.region_label is not None:
            metadata["labels"][REGION] = mark.region_label
    metadata["finalizers"] = list(dict.fromkeys((*mark.finalizers, *metadata.get("finalizers", ()))))
    if mark.reclaim_policy:
        result["spec"][_POLICY] = mark.reclaim_policy
    return result


def changed(pv: Manifest, change: VolumeChange) -> Manifest:
    """A label that the PV already has stays as it is."""
    result = deepcopy(pv)
    metadata = result["metadata"]
    metadata["labels"] = change.labels | metadata.get("labels", {})
    metadata["annotations"] = metadata.get("annotations", {}) | change.annotations
    metadata["annotations"].pop(_LAST_APPLIED, None)
    result["spec"]["nodeAffinity"] = change.node_affinity
    return result


def for_creation(pv: Manifest) -> Manifest:
    """Without what the API server adds. The claim's UID stays in claimRef, so no other claim can take the disk."""
    metadata = {field: pv["metadata"][field] for field in _OWN_METADATA if pv["metadata"].get(field)}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": pv["spec"]}


def _with_retain(pv: Manifest, mark: Mark) -> Manifest:
    """Other finalizers go too: their controllers must not take the PV's deletion for the end of its disk."""
    result = deepcopy(pv)
    finalizers = tuple(result["metadata"].get("finalizers", ()))
    mark = replace(mark, reclaim_policy=result["spec"][_POLICY], finalizers=finalizers)
    result["metadata"]["finalizers"] = [name for name in finalizers if name == _PV_PROTECTION]
    result["spec"][_POLICY] = "Retain"
    return _marked(result, mark)


def _marked(pv: Manifest, mark: Mark) -> Manifest:
    pv["metadata"].setdefault("annotations", {})[CONVERSION] = msgspec.json.encode(mark).decode()
    return pv
