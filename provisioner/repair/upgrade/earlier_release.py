"""Turns each conversion that release 0.1.0 left half done into a record, which is then finished like any other.

That release kept its state in an annotation on the PV, held the PV by a region label, and had only the backup folder
while the PV was missing.
"""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import NAMESPACES, VOLUMES
from provisioner.kube.api.types import Object
from provisioner.kube.client import Client
from provisioner.repair.replace import manifests
from provisioner.repair.replace.manifests import POLICY, Manifest, Step, VolumeChange, annotations_of
from provisioner.repair.replace.records import Record
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.upgrade import backups
from provisioner.repair.upgrade.backups import Backup
from provisioner.topology.segments import REGION
from provisioner.volumes.repairs import OLD_CONVERSION, OLD_HOLD_REGION, Operation


class _Mark(msgspec.Struct, rename="camel"):
    """The stage, and the PV's own values for the fields that the stage had changed."""

    stage: Literal["Held", "Retained", "Recreated"]
    region_label: str | None = None
    reclaim_policy: str | None = None
    finalizers: tuple[str, ...] = ()
    change: VolumeChange | None = None


async def unfinished_backups(client: Client, folder: Path | None) -> list[Backup]:
    """A cluster is known by the UID of its namespace kube-system."""
    if folder is None or not backups.has_unfinished(folder):
        return []
    namespace = await client.get(NAMESPACES, Object, "kube-system")
    return backups.read_unfinished(folder, namespace.metadata.uid if namespace else "")


async def adopt(replacer: Replacer, name: str, backup: Backup | None) -> None:
    """Can be repeated. Afterwards neither the PV's annotation nor the backup is needed."""
    pv = await replacer.read(name)
    if pv is None and backup:
        member = await replacer.member_for(backup.new | {"metadata": backup.new["metadata"] | {"uid": backup.old_uid}})
        await replacer.begin(Record(Operation.CONVERSION, [member], _id_for(name)))
    elif pv and OLD_CONVERSION in annotations_of(pv):
        mark = _mark_of(pv)
        member = await replacer.member_for(_as_it_was(pv, mark))
        if manifests.is_terminating(pv):
            member.change = mark.change
        if mark.stage == "Recreated":
            member.uid = ""  # This is not the PV that the claim was bound to, so the claim may still be Lost.
        await replacer.save(Record(Operation.CONVERSION, [member], _id_for(name)))
        relabelled = manifests.marked(_without_mark(pv, mark), Operation.CONVERSION, Step.ORIGINAL)
        await replacer.client.update(VOLUMES, msgspec.Raw, relabelled)
    elif pv and backup and manifests.source_of(pv) != manifests.source_of(backup.old):
        raise Refusal(
            "Someone else created a PV of this name while it was being re-created.",
            "Compare it with its new.json in the backup folder, and remove the file `unfinished` there.",
        )


def _id_for(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _mark_of(pv: Manifest) -> _Mark:
    try:
        return msgspec.json.decode(annotations_of(pv)[OLD_CONVERSION], type=_Mark)
    except msgspec.DecodeError:
        raise Refusal(
            f"The annotation {OLD_CONVERSION} cannot be read.",
            "Compare the PV's labels, finalizers and reclaim policy with its backup, then remove the annotation.",
        ) from None


def _without_mark(pv: Manifest, mark: _Mark) -> Manifest:
    result = manifests.unmarked(pv)
    metadata = result["metadata"]
    del metadata["annotations"][OLD_CONVERSION]
    if metadata.get("labels", {}).get(REGION) == OLD_HOLD_REGION:
        del metadata["labels"][REGION]
        if mark.region_label is not None:
            metadata["labels"][REGION] = mark.region_label
    return result


def _as_it_was(pv: Manifest, mark: _Mark) -> Manifest:
    taken = {"metadata": {"finalizers": mark.finalizers}, "spec": {POLICY: mark.reclaim_policy or pv["spec"][POLICY]}}
    return manifests.unmarked(_without_mark(pv, mark), like=taken)
