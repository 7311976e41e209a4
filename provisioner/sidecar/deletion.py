"""Deletes released volumes, and keeps our finalizer on exactly the PVs whose disk we would delete."""

import asyncio
import logging
import time

from provisioner import metrics
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import BETA_CLASS, Meta, Reference, StorageClass, Volume
from provisioner.kube.client import JSON_PATCH, STRATEGIC_PATCH
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.logs import EACH_VOLUME
from provisioner.sidecar.context import Context
from provisioner.sidecar.informers import Attached
from provisioner.sidecar.secrets import read_secret
from provisioner.volumes.builder import as_csi
from provisioner.volumes.parameters import PROVISIONER, resolve_secret, secret_template
from provisioner.volumes.pv import DELETION_SECRET, FINALIZER
from provisioner.volumes.records import Action, PendingAction, VolumeRecord, handle_of, pending_action_of, segments_of
from provisioner.volumes.volume_request import SecretRef

log = logging.getLogger(__name__)
_JOURNAL_SECONDS = 10


def _names_secret(volume: Volume) -> bool:
    """Empty annotations say that there is none. Only a PV without them goes by its class."""
    return all(f"{DELETION_SECRET}{part}" in volume.metadata.annotations for part in ("name", "namespace"))


class Deletion:
    def __init__(self, context: Context) -> None:
        self._context, self._informers, retry_policy = context, context.informers, context.retry_policy
        self.queue = WorkQueue(
            "volumes", self._reconcile, retry_policy.calls, retry_policy.first_delay, retry_policy.longest_delay
        )
        self._told_to_wait: set[str] = set()
        self._disk_deleted: set[str] = set()  # By the PV's UID.
        self._informers.volumes.listeners.append(self._volume_changed)
        self._informers.attachments.listeners.append(self._attachment_changed)

    async def _reconcile(self, name: str) -> Requeue | None:
        record = self._informers.volumes.items.get(name)
        if record is None or (action := record.action) is None:
            return None
        if action.task is Action.PROTECT:
            await self._patch(name, {"metadata": {"uid": action.uid, "finalizers": [FINALIZER]}})
            return None
        about = Reference("v1", VOLUMES.kind, "", name, action.uid)
        try:
            # Struck before the disk or the finalizer goes, or recovery could bring the volume back.
            async with asyncio.timeout(_JOURNAL_SECONDS):
                await self._context.journal.cleared(name, hurry=action.task is Action.DELETE or action.terminating)
        except TimeoutError:
            message = (
                "Waiting until the volume's entry is struck from the journal. The sidecar's log says why it is not."
            )
            self._context.events.warning(about, "VolumeFailedDelete", message)
            return Requeue()
        if action.task is Action.UNPROTECT:
            return await self._unprotect(name, action)
        if self._attached(about):
            return None
        try:
            # If the cache is behind, it may never show a change: the PV can be back as it was by the next list.
            return None if await self._delete(about) or self._attached(about) else Requeue()
        except (Refusal, CallFailed, ApiError) as failure:
            self._context.events.warning(about, "VolumeFailedDelete", str(failure))
            return Requeue()

    async def _delete(self, about: Reference) -> bool:
        context, began = self._context, time.monotonic()
        volume = await self._still_to_delete(about)
        if volume is None:
            return False
        class_name = volume.spec.storage_class_name
        try:
            if about.uid not in self._disk_deleted and not await self._delete_disk(about, volume):
                return False
            await context.client.delete(VOLUMES, about.name, uid=about.uid)
            if FINALIZER in volume.metadata.finalizers:
                removal = {"metadata": {"uid": about.uid, "$deleteFromPrimitiveList/finalizers": [FINALIZER]}}
                await self._patch(about.name, removal)
        except (Refusal, CallFailed, ApiError):
            metrics.DELETE_FAILED.labels(class_name).inc()
            raise
        log.log(EACH_VOLUME, "Deleted %s", about.name)
        metrics.DELETED.labels(class_name).inc()
        metrics.DELETE_SECONDS.labels(class_name).observe(time.monotonic() - began)
        return True

    async def _delete_disk(self, about: Reference, volume: Volume) -> bool:
        context = self._context
        handle = handle_of(volume, context.options.driver)
        if not handle:
            raise Refusal(
                f"The PV has no source of the driver {context.options.driver}. Delete its disk and it by hand."
            )
        secret = await self._secret_of(volume)
        secrets = await self._read_if_there(secret)
        # The decision must be the last thing before the call, so it is made again after any wait.
        waited = await context.driver.wait_if_away("DeleteVolume") or secret is not None or not _names_secret(volume)
        if (waited and await self._still_to_delete(about) is None) or self._attached(about):
            return False
        self._check_unshared(about.name, handle)
        request = pb.DeleteVolumeRequest(volume_id=handle, secrets=secrets)
        await context.driver.call(
            "DeleteVolume", request, pb.DeleteVolumeResponse, secrets.values(), not volume.spec.csi
        )
        record = self._informers.volumes.items.get(about.name)
        if record and record.action and record.action.uid == about.uid:
            self._disk_deleted.add(about.uid)
        context.space_changed(volume.spec.storage_class_name, segments_of(volume))
        return True

    async def _still_to_delete(self, about: Reference) -> Volume | None:
        """A stale cache must never delete a volume that was just set to Retain, or bound again."""
        volume = await self._context.client.get(VOLUMES, Volume, about.name)
        action = pending_action_of(volume, self._context.options.driver) if volume else None
        return volume if action and action.task is Action.DELETE and action.uid == about.uid else None

    def _check_unshared(self, name: str, handle: str) -> None:
        for other in self._informers.volumes_by_handle.get(handle, ()):
            action = self._informers.volumes.items[other].action
            unused = action and action.task is Action.DELETE and other not in self._informers.attachments_by_volume
            if other != name and not unused:
                raise Refusal(
                    f"The disk {handle} is kept, because the PV {other} refers to it too. "
                    "Set this PV's policy to Retain and delete it, or delete the other PV if the disk should go."
                )

    def _attached(self, about: Reference) -> bool:
        attachments = self._informers.attachments_by_volume.get(about.name)
        if attachments and about.uid not in self._told_to_wait:
            self._told_to_wait.add(about.uid)
            node = self._informers.attachments.items[attachments[0]].node
            message = f"The volume is deleted as soon as it is detached from node {node}."
            self._context.events.normal(about, "WaitingForDetach", message)
        return bool(attachments)

    async def _secret_of(self, volume: Volume) -> SecretRef | None:
        notes, claim = volume.metadata.annotations, volume.spec.claim_ref
        if _names_secret(volume):
            name, namespace = notes[f"{DELETION_SECRET}name"], notes[f"{DELETION_SECRET}namespace"]
            return SecretRef(namespace, name) if name and namespace else None
        storage_class = await self._class_named(notes.get(BETA_CLASS, volume.spec.storage_class_name))
        if storage_class is None or claim is None:
            return None
        template = secret_template(as_csi(storage_class, self._context.options.driver), PROVISIONER)
        owner = Meta(claim.name, claim.namespace)
        return resolve_secret(template, PROVISIONER, volume.metadata.name, owner) if template else None

    async def _class_named(self, name: str) -> StorageClass | None:
        """A hand-made PV may name any class, and one that we may not read does not stop the deletion."""
        try:
            return await self._informers.class_named(name)
        except ApiError as error:
            if error.transient:
                raise
            return None

    async def _read_if_there(self, secret: SecretRef | None) -> dict[str, str]:
        try:
            return await read_secret(self._context.client, secret)
        except Refusal as refusal:
            log.warning("Calling DeleteVolume without secrets. %s", refusal)
            return {}

    async def _unprotect(self, name: str, action: PendingAction) -> Requeue | None:
        """The tests make the patch fail, should the cache be behind."""
        path = f"/metadata/finalizers/{action.finalizer_at}"
        expected = {"/metadata/uid": action.uid, "/spec/persistentVolumeReclaimPolicy": action.policy, path: FINALIZER}
        tests = [{"op": "test", "path": where, "value": value} for where, value in expected.items()]
        try:
            await self._patch(name, [*tests, {"op": "remove", "path": path}], JSON_PATCH)
        except ApiError as error:
            if error.status != 422:
                raise
            return Requeue()
        return None

    async def _patch(self, name: str, body: object, kind: str = STRATEGIC_PATCH) -> None:
        try:
            await self._context.client.patch(VOLUMES, name, body, kind=kind)
        except ApiError as error:
            if error.status != 404:
                raise

    def _volume_changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        before, after = old.action if old else None, new.action if new else None
        if before and not (after and after.task is before.task):
            self._told_to_wait.discard(before.uid)
            self._disk_deleted.discard(before.uid)
        # Our own DELETE changes a action too, but not its task.
        if after and not (before and before.task is after.task is Action.DELETE):
            self.queue.add(name)

    def _attachment_changed(self, _: str, old: Attached | None, new: Attached | None) -> None:
        if old and not new and (record := self._informers.volumes.items.get(old.volume)) and record.action:
            self.queue.add(old.volume)
