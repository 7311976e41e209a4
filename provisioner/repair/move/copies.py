"""Makes a move's new disks: a snapshot of each claim, restored through a temporary claim.

The snapshots and temporary claims are in the claims' namespace. They are named after the record, so any run finds them.
"""

import time
from contextlib import suppress
from functools import partial

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.quantity import format_bytes, size_of
from provisioner.kube.api.resources import CLAIMS, CLASSES, EVENTS, SNAPSHOTS, VOLUMES, Resource
from provisioner.kube.api.selectors import volume_admits
from provisioner.kube.api.types import PROVISIONED_BY, SELECTED_NODE, Claim, Event, StorageClass, Volume
from provisioner.kube.client import Json
from provisioner.kube.errors import Conflict
from provisioner.repair.move.snapshots import delete_with_content
from provisioner.repair.replace import manifests
from provisioner.repair.replace.manifests import POLICY, Manifest, slim
from provisioner.repair.replace.records import Member, Record
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.swap.attempt import Attempt
from provisioner.topology.zone_labels import labels_admit
from provisioner.volumes.disks import disk_behind
from provisioner.volumes.sources import VolumeSnapshot

_FIRST, _LAST = "first", "last"
_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
# The snapshot controller tries again after an error, and many errors pass.
_SECONDS_OF_ERRORS = 120
_SEE_DRIVER = "See the logs of the driver and its sidecars, and run this again."


class Copies:
    def __init__(self, replacer: Replacer, record: Record) -> None:
        assert record.target
        self._replacer = replacer
        self._client = replacer.client
        self._persist = replacer.persist
        self._record = record
        self._target = record.target
        self._namespace = record.namespace

    async def rehearse(self) -> None:
        """A quota or an admission policy may refuse these."""
        for member in self._record.members:
            claim = await self._persist(self._temporary_claim, member, 0)
            for resource, body in ((SNAPSHOTS, self._snapshot(member, _LAST)), (CLAIMS, claim)):
                await self._persist(self._create, resource, body, True)

    async def prepare(self, attempt: Attempt, *, pods_run: bool) -> None:
        """Most back ends store only what has changed since the last snapshot, so this one shortens the downtime."""
        if pods_run:
            await self._take_snapshots(attempt, _FIRST, "taking a first snapshot")

    async def provide(self, attempt: Attempt) -> None:
        members = self._record.members
        snapshots = await self._take_snapshots(attempt, _LAST, "taking the last snapshot")
        for member, snapshot in zip(members, snapshots, strict=True):
            size = size_of(snapshot.status.restore_size if snapshot.status else None)
            await self._persist(self._create, CLAIMS, await self._persist(self._temporary_claim, member, size))
        for member in members:
            restored = await attempt.until("restoring the snapshot", partial(self._restored, attempt, member))
            self._check_restored(member, slim(restored))
            await self._persist(self._set_policy, slim(restored), "Retain")
            # Had its claim gone before that write, a sidecar might be deleting the copy.
            await self._persist(self._restored, attempt, member)
            storage_class = await self._persist(self._client.get, CLASSES, StorageClass, member.class_name)
            member.incoming = manifests.for_creation(restored)
            member.successor = successor_of(member.original, restored, storage_class)

    async def clean_up(self) -> list[str]:
        for member in self._record.members:
            assert member.incoming
            await self._persist(self._client.delete, CLAIMS, self._name(member), self._namespace)
            await self._replacer.discard(member.incoming)
        return await self._delete_snapshots()

    async def take_back(self) -> list[str]:
        """The copies are deleted whatever their class's policy: no pod has ever written to them."""
        notes = []
        for member in self._record.members:
            notes += await self._persist(self._delete_copy, member)
        return notes + await self._delete_snapshots()

    def _name(self, member: Member, suffix: str = "") -> str:
        number = next(number for number, each in enumerate(self._record.members) if each is member)
        return "-".join(filter(None, (self._record.name, str(number), suffix)))

    async def _create(self, resource: Resource, body: Json, dry_run: bool = False) -> None:
        """One that exists is an earlier try's. Only an absent one is sent, since a full quota would refuse it."""
        if dry_run or not await self._client.get(resource, Json, body["metadata"]["name"], self._namespace):
            with suppress(Conflict):
                whole = {"apiVersion": resource.api_version, "kind": resource.kind, **body}
                await self._client.create(resource, msgspec.Raw, whole, self._namespace, dry_run=dry_run)

    def _snapshot(self, member: Member, which: str) -> Json:
        source = {"persistentVolumeClaimName": member.claim.name}
        spec = {"volumeSnapshotClassName": member.snapshot_class, "source": source}
        return {"metadata": {"name": self._name(member, which)}, "spec": spec}

    async def _take_snapshots(self, attempt: Attempt, which: str, activity: str) -> list[VolumeSnapshot]:
        failing_since: dict[str, float] = {}

        async def ready(member: Member) -> VolumeSnapshot | None:
            name = self._name(member, which)
            snapshot = await self._client.get(SNAPSHOTS, VolumeSnapshot, name, self._namespace)
            if snapshot is None or snapshot.metadata.deletion_timestamp:
                raise Refusal(f"Someone has deleted VolumeSnapshot {name}.", "Run this again.")
            status = snapshot.status
            if status and status.ready_to_use:
                return snapshot
            if status and status.error:
                cause = f"The snapshot of claim {member.claim.name} fails: {status.error.message.rstrip('.')}."
                attempt.note_obstacle(cause)
                if time.monotonic() - failing_since.setdefault(name, time.monotonic()) > _SECONDS_OF_ERRORS:
                    raise Refusal(cause, _SEE_DRIVER)
            else:
                failing_since.pop(name, None)
            return None

        for member in self._record.members:
            await self._persist(self._create, SNAPSHOTS, self._snapshot(member, which))
        return [await attempt.until(activity, partial(ready, member)) for member in self._record.members]

    async def _temporary_claim(self, member: Member, restore_size: int) -> Json:
        """A disk can be larger than its claim asked for. The selected node steers the zone, under any binding mode."""
        old = slim(member.original)
        claim = await self._replacer.live_claim(member.claim)
        spec = {
            "storageClassName": member.class_name,
            "accessModes": old.spec.access_modes,
            "volumeMode": old.spec.volume_mode,
            "resources": {"requests": {"storage": format_bytes(max(old.size, restore_size))}},
            "dataSource": {
                "apiGroup": "snapshot.storage.k8s.io",
                "kind": SNAPSHOTS.kind,
                "name": self._name(member, _LAST),
            },
        }
        if claim and claim.spec.volume_attributes_class_name:
            spec["volumeAttributesClassName"] = claim.spec.volume_attributes_class_name
        return {
            "metadata": {"name": self._name(member), "annotations": {SELECTED_NODE: self._target.node}},
            "spec": spec,
        }

    async def _restored(self, attempt: Attempt, member: Member) -> Manifest | None:
        claim = await self._client.get(CLAIMS, Claim, self._name(member), self._namespace)
        if claim is None or claim.metadata.deletion_timestamp:
            raise Refusal(f"Someone has deleted the temporary claim {self._name(member)}.", "Run this again.")
        if claim.status.phase == "Bound":
            return await self._replacer.read(claim.spec.volume_name)
        query = {"fieldSelector": f"involvedObject.uid={claim.metadata.uid},type=Warning"}
        events = await self._client.list_all(EVENTS, Event, self._namespace, query)
        warnings = [event for event in events if not event.is_harmless_conflict]
        warning = max(warnings, key=lambda event: event.last_seen).message if warnings else ""
        if warning:
            attempt.note_obstacle(warning)
        if not claim.selected_node:  # This is how a sidecar says that the disk cannot be made there.
            cause = f"The driver cannot make a disk for node {self._target.node}. {warning}".strip()
            raise Refusal(cause, _SEE_DRIVER)
        return None

    def _check_restored(self, member: Member, volume: Volume) -> None:
        name, labels = volume.metadata.name, self._target.node_labels
        if not _is_copy(member, volume):
            raise Refusal(f"The temporary claim got PV {name}, which is not a new disk.", "Run this again.")
        required = volume.spec.node_affinity.required if volume.spec.node_affinity else None
        if not volume_admits(required, labels) or not labels_admit(volume.metadata.labels, labels):
            raise Refusal(
                f"The driver has restored the snapshot where node {self._target.node} cannot reach it.",
                "Check whether it can restore a snapshot in another zone, and whether the class names a zone.",
            )

    async def _set_policy(self, volume: Volume, policy: str) -> None:
        if volume.spec.reclaim_policy != policy:
            change = {"metadata": {"uid": volume.metadata.uid}, "spec": {POLICY: policy}}
            await self._client.patch(VOLUMES, volume.metadata.name, change)

    async def _delete_copy(self, member: Member) -> list[str]:
        """Each policy is set before the claim goes, so a run that is killed in between leaves nothing to guess."""
        name = self._name(member)
        claim = await self._client.get(CLAIMS, Claim, name, self._namespace)
        if claim is None:
            return []
        volumes = await self._client.list_all(VOLUMES, Volume)
        taken = [each for each in volumes if each.spec.claim_ref and each.spec.claim_ref.uid == claim.metadata.uid]
        notes = []
        for volume in taken:
            is_copy = _is_copy(member, volume)
            await self._set_policy(volume, "Delete" if is_copy else "Retain")
            if not is_copy:
                notes.append(f"PV {volume.metadata.name} is left Released, with the policy Retain.")
        await self._client.delete(CLAIMS, name, self._namespace)
        if not taken:
            notes.append(
                f"The restore had not ended. If it still does and the class retains, a Released PV of claim {name} "
                "is left, which `csi-provisioner volumes -A --unused` shows."
            )
        return notes

    async def _delete_snapshots(self) -> list[str]:
        notes = []
        for member in self._record.members:
            for which in (_FIRST, _LAST):
                notes += await delete_with_content(self._replacer, self._name(member, which), self._namespace)
        return notes


def _is_copy(member: Member, volume: Volume) -> bool:
    """A PV that existed before was bound by the PV controller. And some drivers answer with a disk that exists."""
    annotations = volume.metadata.annotations
    old, new = disk_behind(slim(member.original)), disk_behind(volume)
    is_other_disk = old is not None and new is not None and not old.may_be(new)
    return is_other_disk and PROVISIONED_BY in annotations and _BOUND_BY_CONTROLLER not in annotations


def successor_of(original: Manifest, restored: Manifest, storage_class: StorageClass | None) -> Manifest:
    """The restored PV under the original's name, with what people had put on the original."""
    new = manifests.renamed(restored, original["metadata"]["name"])
    old_spec, spec = original["spec"], new["spec"]
    for field in ("labels", "annotations"):
        theirs = {key: text for key, text in original["metadata"].get(field, {}).items() if not _describes_disk(key)}
        new["metadata"][field] = theirs | new["metadata"].get(field, {})
    spec["claimRef"] = old_spec["claimRef"]
    spec[POLICY] = storage_class.reclaim_policy if storage_class and old_spec[POLICY] != "Retain" else "Retain"
    # The copy has the old disk's file system, whatever the class would put on an empty one.
    if "fsType" in old_spec["csi"]:
        spec["csi"]["fsType"] = old_spec["csi"]["fsType"]
    else:
        spec["csi"].pop("fsType", None)
    if old_spec.get("storageClassName") == spec.get("storageClassName") and "mountOptions" in old_spec:
        spec["mountOptions"] = old_spec["mountOptions"]
    return new


def _describes_disk(key: str) -> bool:
    prefix = key.rpartition("/")[0]
    is_ours_or_kubernetes = prefix == "csi-provisioner" or prefix.endswith(("kubernetes.io", "k8s.io"))
    return (is_ours_or_kubernetes and prefix != "app.kubernetes.io") or key.endswith("/zone")
