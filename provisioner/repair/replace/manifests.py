"""A whole PV in each form that a repair gives it. No I/O, and each function returns a changed copy."""

import uuid
from copy import deepcopy
from enum import StrEnum
from typing import Any

import msgspec

from provisioner.kube.api.types import Volume
from provisioner.volumes.repairs import HELD, REPAIR, REPAIR_STEP, Operation

Manifest = dict[str, Any]

POLICY = "persistentVolumeReclaimPolicy"
_PV_PROTECTION = "kubernetes.io/pv-protection"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_OWN_METADATA = ("name", "labels", "annotations", "finalizers", "ownerReferences")
_CONTRADICTION = [{"key": HELD, "operator": operator} for operator in ("Exists", "DoesNotExist")]
_BESIDE_THE_SOURCE = {
    *("accessModes", "capacity", "claimRef", "mountOptions", "nodeAffinity", POLICY),
    *("storageClassName", "volumeAttributesClassName", "volumeMode"),
}


class Step(StrEnum):
    """Which of a repair's PVs has the name at the moment."""

    ORIGINAL = "original"
    HELD = "held"
    NEW = "new"


class VolumeChange(msgspec.Struct, rename="camel", frozen=True):
    """What a conversion gives a PV."""

    node_affinity: dict[str, Any]
    labels: dict[str, str]
    annotations: dict[str, str]


def slim(pv: Manifest) -> Volume:
    return msgspec.convert(pv, Volume)


def annotations_of(obj: Manifest) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def is_terminating(obj: Manifest) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def source_of(pv: Manifest) -> object:
    """Tells the PVs that were made from one manifest from all others."""
    if csi := pv["spec"].get("csi"):
        return csi["driver"], csi["volumeHandle"]
    return {field: value for field, value in pv["spec"].items() if field not in _BESIDE_THE_SOURCE}


def stands_for(pv: Manifest, wanted: Manifest, step: Step) -> bool:
    """A webhook may have added to the affinity of a PV that we created, so our mark counts as well."""
    if is_terminating(pv) or source_of(pv) != source_of(wanted):
        return False
    same_affinity = pv["spec"].get("nodeAffinity") == wanted["spec"].get("nodeAffinity")
    if step is Step.HELD:
        return has_hold(pv)
    return bool(same_affinity) or annotations_of(pv).get(REPAIR_STEP) == step


def has_hold(pv: Manifest) -> bool:
    terms = pv["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", [])
    return bool(terms) and all(each in term.get("matchExpressions", ()) for term in terms for each in _CONTRADICTION)


def for_creation(pv: Manifest) -> Manifest:
    """Without what the API server adds. The claim's UID stays in claimRef, so no other claim can take the disk."""
    metadata = {field: pv["metadata"][field] for field in _OWN_METADATA if pv["metadata"].get(field)}
    return deepcopy({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": pv["spec"]})


def changed(pv: Manifest, change: VolumeChange) -> Manifest:
    """A label that the PV already has stays as it is."""
    result = deepcopy(pv)
    metadata = result["metadata"]
    metadata["labels"] = change.labels | metadata.get("labels", {})
    metadata["annotations"] = annotations_of(result) | change.annotations
    metadata["annotations"].pop(_LAST_APPLIED, None)
    result["spec"]["nodeAffinity"] = change.node_affinity
    return result


def held(pv: Manifest) -> Manifest:
    """No node satisfies this affinity. The scheduler enforces it, and so does a kubelet before it mounts."""
    result = deepcopy(pv)
    result["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": _CONTRADICTION}]}}
    return result


def safe_to_delete(pv: Manifest) -> Manifest:
    """Others' finalizers go: their controllers must not take the PV's deletion for the end of its disk."""
    result = deepcopy(pv)
    result["metadata"]["finalizers"] = [name for name in pv["metadata"].get("finalizers", ()) if name == _PV_PROTECTION]
    result["spec"][POLICY] = "Retain"
    return result


def is_safe_to_delete(pv: Manifest) -> bool:
    return pv["spec"][POLICY] == "Retain" and set(pv["metadata"].get("finalizers", ())) <= {_PV_PROTECTION}


def marked(pv: Manifest, operation: Operation, step: Step) -> Manifest:
    """A marked PV always has the policy Retain."""
    result = deepcopy(pv)
    result["metadata"]["annotations"] = annotations_of(result) | {REPAIR: operation, REPAIR_STEP: step}
    result["spec"][POLICY] = "Retain"
    return result


def unmarked(pv: Manifest, like: Manifest | None = None) -> Manifest:
    """With `like`, it also gets that manifest's policy and finalizers."""
    result = deepcopy(pv)
    metadata = result["metadata"]
    metadata["annotations"] = {
        key: text for key, text in annotations_of(pv).items() if key not in (REPAIR, REPAIR_STEP)
    }
    if like:
        finalizers = (*like["metadata"].get("finalizers", ()), *metadata.get("finalizers", ()))
        metadata["finalizers"] = list(dict.fromkeys(finalizers))
        result["spec"][POLICY] = like["spec"][POLICY]
    return result


def nobodys_claim(namespace: str, name: str) -> Manifest:
    """A claimRef that keeps a PV Released. With the UID of a claim that exists, the PV would become Available."""
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "namespace": namespace,
        "name": name,
        "uid": str(uuid.uuid4()),
    }


def kept_copy(pv: Manifest, name: str) -> Manifest:
    """The PV that keeps a claim's former disk."""
    result = renamed(safe_to_delete(pv), name)
    result["metadata"].pop("ownerReferences", None)
    claim = pv["spec"]["claimRef"]
    result["spec"]["claimRef"] = nobodys_claim(claim["namespace"], claim["name"])
    return result


def renamed(pv: Manifest, name: str) -> Manifest:
    result = unmarked(for_creation(pv))
    result["metadata"]["name"] = name
    result["metadata"]["annotations"].pop(_LAST_APPLIED, None)
    return result
