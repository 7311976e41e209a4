"""Deletes released volumes, and keeps our finalizer on exactly the PVs whose disk we would delete.

The caches only say which PVs to look at. A disk is deleted when all of these hold just before the call:

- The PV, read from the API server, is Released, has the policy Delete, and is ours.
- Its entry has left the stored journal. Otherwise recovery could bring the volume back.
- No VolumeAttachment names the PV, and no other PV needs its disk. evidence.py shows that this is so now.
"""

import asyncio
import logging
from contextlib import suppress
from enum import StrEnum, auto

from msgspec import Struct

from provisioner import metrics
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Meta, Reference, StorageClass, Volume
from provisioner.kube.client import JSON_PATCH, STRATEGIC_PATCH
from provisioner.kube.errors import ApiError, Invalid, NotFound
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.logs import EACH_VOLUME
from provisioner.sidecar.context import Context
from provisioner.sidecar.secrets import read_secret
from provisioner.sidecar.waiting import Waiting, WaitingGauges
from provisioner.volumes.builder import as_csi
from provisioner.volumes.disks import handle_if_readable, handle_of
from provisioner.volumes.index import Attached, Blocker
from provisioner.volumes.parameters import PROVISIONER, resolve_secret, secret_template
from provisioner.volumes.pv import DELETION_SECRET, FINALIZER
from provisioner.volumes.records import Action, PendingAction, VolumeRecord, pending_action_of, segments_of
from provisioner.volumes.volume_request import SecretRef

log = logging.getLogger(__name__)
_GAUGES = WaitingGauges("volumes", "PVs that are Released, are ours to delete, and are not yet deleted.")
_JOURNAL_SECONDS = 10
_DETACH_SECONDS = 180  # A detach that takes longer than this is reported as a failure,
_REMINDER_SECONDS = 60  # and again at this interval.


class VolumeReason(StrEnum):
    """Why a volume is not yet deleted."""

    QUEUED = auto()
    ATTACHED = auto()
    JOURNAL = auto()
    DRIVER_ERROR = auto()
    API_ERROR = auto()
    REFUSED = auto()


class _Progress(Struct):
    """What is remembered between the tries to delete one PV."""

    changed_at: float  # When it became due, was detached or was last tried. Older evidence does not count.
    attached_since: float | None = None
    disk_deleted: bool = False


class _StillAttached(Exception):
    def __init__(self, blocker: Blocker) -> None:
        self.blocker = blocker


def _raise_if_blocked(blocker: Blocker | None) -> None:
    if blocker:
        raise _StillAttached(blocker) if blocker.node else Refusal(blocker.cause, blocker.remedy)


def _reason_of(failure: Refusal | CallFailed | ApiError) -> VolumeReason:
    if isinstance(failure, CallFailed):
        return VolumeReason.DRIVER_ERROR
    return VolumeReason.API_ERROR if isinstance(failure, ApiError) else VolumeReason.REFUSED


def _names_secret(volume: Volume) -> bool:
    """Empty annotations say that there is none. Only a PV without them goes by its class."""
    return all(f"{DELETION_SECRET}{part}" in volume.metadata.annotations for part in ("name", "namespace"))


class VolumeController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._informers = context.informers
        self._clock = asyncio.get_running_loop().time
        self._waiting = Waiting(_GAUGES, VolumeReason)
        self._progress: dict[str, _Progress] = {}  # By the PV's UID, while the cache says that it is to be deleted.
        policy = context.retry_policy
        self.queue = WorkQueue(
            "volumes", self._reconcile, policy.calls, policy.first_delay, policy.longest_delay, self._class_of
        )
        self._informers.volumes.listeners.append(self._volume_changed)
        self._informers.attachments.listeners.append(self._attachment_changed)

    def _action_of(self, name: str) -> PendingAction | None:
        record = self._informers.volumes.items.get(name)
        return record.action if record else None

    def _class_of(self, name: str) -> str:
        action = self._action_of(name)
        return self._informers.class_label(action.class_name) if action else ""

    async def _reconcile(self, name: str) -> Requeue | None:
        action = self._action_of(name)
        if action is None:
            return None
        if action.task is Action.PROTECT:
            await self._patch(name, {"metadata": {"uid": action.uid, "finalizers": [FINALIZER]}})
            return None
        about = Reference("v1", VOLUMES.kind, "", name, action.uid)
        progress = self._progress.get(action.uid) or _Progress(self._clock())
        if not await self._left_journal(about, action):
            return Requeue()
        if action.task is Action.UNPROTECT:
            return await self._unprotect(name, action)
        try:
            # If the PV must stay, the cache is behind, and may never show a change: the PV can be back as it was.
            return None if await self._delete(about, progress) else Requeue()
        except _StillAttached as attached:
            return self._wait_for_detach(about, progress, attached.blocker)
        except (Refusal, CallFailed, ApiError) as failure:
            self._failed(about, _reason_of(failure), str(failure))
            return Requeue()
        finally:
            progress.changed_at = self._clock()

    async def _left_journal(self, about: Reference, action: PendingAction) -> bool:
        try:
            async with asyncio.timeout(_JOURNAL_SECONDS):
                await self._context.journal.wait_until_removed(about.name, deleting=action.task is Action.DELETE)
        except TimeoutError:
            message = "Waiting until the volume's entry is removed from the journal. The sidecar's log says why."
            self._failed(about, VolumeReason.JOURNAL, message)
            return False
        return True

    def _failed(self, about: Reference, reason: VolumeReason, message: str) -> None:
        self._context.events.warning(about, "VolumeFailedDelete", message)
        metrics.DELETE_FAILED.labels(self._class_of(about.name)).inc()
        self._waits_for(about, reason)

    def _waits_for(self, about: Reference, reason: VolumeReason) -> None:
        if about.uid in self._progress:
            self._waiting.set(about.uid, reason)

    def _wait_for_detach(self, about: Reference, progress: _Progress, blocker: Blocker) -> Requeue:
        """The detach itself brings the PV back at once. The timer is only for the reminders."""
        if progress.attached_since is None:
            progress.attached_since = self._clock()
            message = f"The volume is deleted as soon as it is detached from node {blocker.node}."
            self._context.events.normal(about, "WaitingForDetach", message)
        patience = progress.attached_since + _DETACH_SECONDS - self._clock()
        if patience > 0:
            self._waits_for(about, VolumeReason.ATTACHED)
        else:
            self._failed(about, VolumeReason.ATTACHED, f"{blocker.cause} {blocker.remedy}")
        if not self._informers.volume_index.attachments.blocker_of(about.name):
            return Requeue()  # The watch has not shown this attachment, and may never show its end.
        return Requeue(max(patience, 1) if patience > 0 else _REMINDER_SECONDS)

    async def _delete(self, about: Reference, progress: _Progress) -> bool:
        """Returns False if it turns out that the volume must stay."""
        began = self._clock()
        volume = await self._decide(about, progress)
        if volume is None:
            return False
        if not progress.disk_deleted and not await self._delete_disk(about, volume, progress):
            return False
        progress.disk_deleted = True
        await self._context.client.delete(VOLUMES, about.name, uid=about.uid)
        if FINALIZER in volume.metadata.finalizers:
            removal = {"metadata": {"uid": about.uid, "$deleteFromPrimitiveList/finalizers": [FINALIZER]}}
            await self._patch(about.name, removal)
        log.log(EACH_VOLUME, "Deleted %s", about.name)
        label = self._informers.class_label(volume.spec.storage_class_name)
        metrics.DELETED.labels(label).inc()
        metrics.DELETE_SECONDS.labels(label).observe(self._clock() - began)
        return True

    async def _delete_disk(self, about: Reference, volume: Volume, progress: _Progress) -> bool:
        context = self._context
        secret = await self._secret_of(volume)
        secrets = await self._read_if_there(secret)
        driver_was_away = await context.driver.wait_if_away("DeleteVolume")
        if driver_was_away:
            progress.changed_at = self._clock()
        # The decision must be the last thing before the call, so it is made again after any wait.
        may_have_waited = driver_was_away or secret is not None or not _names_secret(volume)
        if may_have_waited and await self._decide(about, progress) is None:
            return False
        handle = handle_if_readable(volume, context.options.driver)
        request = pb.DeleteVolumeRequest(volume_id=handle, secrets=secrets)
        await context.driver.call(
            "DeleteVolume", request, pb.DeleteVolumeResponse, secrets.values(), migrated=not volume.spec.csi
        )
        context.space_changed(volume.spec.storage_class_name, segments_of(volume))
        return True

    async def _decide(self, about: Reference, progress: _Progress) -> Volume | None:
        """The PV as it is now, if it is still to be deleted. Raises _StillAttached or Refusal if something blocks that.

        The PV itself is read last, so that a disk which was just set to Retain, or bound again, is never deleted.
        """
        record = self._informers.volumes.items.get(about.name)
        if record is None:
            return None
        if progress.disk_deleted:
            return await self._still_to_delete(about)
        if record.handle:
            evidence = self._informers.evidence
            _raise_if_blocked(await evidence.deletion_blocker(about.name, record.handle, progress.changed_at))
        volume = await self._still_to_delete(about)
        # The evidence is about the cache's handle. `handle_of` raises a Refusal that says why a source is unreadable.
        if volume is None or (handle_of(volume, self._context.options.driver) or "") != record.handle:
            return None
        # The watches may have brought news meanwhile.
        _raise_if_blocked(self._informers.volume_index.deletion_blocker(about.name, record.handle))
        return volume

    async def _still_to_delete(self, about: Reference) -> Volume | None:
        volume = await self._context.client.get(VOLUMES, Volume, about.name)
        action = pending_action_of(volume, self._context.options.driver) if volume else None
        return volume if action and action.task is Action.DELETE and action.uid == about.uid else None

    async def _secret_of(self, volume: Volume) -> SecretRef | None:
        annotations = volume.metadata.annotations
        claim = volume.spec.claim_ref
        if _names_secret(volume):
            name = annotations[f"{DELETION_SECRET}name"]
            namespace = annotations[f"{DELETION_SECRET}namespace"]
            return SecretRef(namespace, name) if name and namespace else None
        storage_class = await self._class_named(volume.class_name)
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
        except Invalid:
            return Requeue()
        return None

    async def _patch(self, name: str, body: object, kind: str = STRATEGIC_PATCH) -> None:
        with suppress(NotFound):
            await self._context.client.patch(VOLUMES, name, body, kind=kind)

    def _volume_changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        before = old.action if old else None
        after = new.action if new else None
        if before and after and before.task is after.task is Action.DELETE:
            return  # Our own DELETE changes the record too, and must not cut a back-off short.
        if before:
            self._progress.pop(before.uid, None)
            self._waiting.discard(before.uid)
        if after:
            if after.task is Action.DELETE:
                self._progress[after.uid] = _Progress(self._clock())
                self._waiting.set(after.uid, VolumeReason.QUEUED, after.phase_since)
            self.queue.add(name)

    def _attachment_changed(self, _: str, old: Attached | None, new: Attached | None) -> None:
        if old and not new and (action := self._action_of(old.volume)):
            if progress := self._progress.get(action.uid):
                progress.changed_at = self._clock()
            self.queue.add(old.volume)
