"""Gives one PV another node affinity, and finishes what an interrupted run has left.

Most API servers let nobody change affinity, so the PV is deleted and created again. These are the writes:

    1. hold      A region label that no node has keeps new pods off. Only then is it checked that nothing uses the PV.
                 If the API server accepts the new affinity in place, that write ends the conversion.
    2. retain    The policy becomes Retain, and the finalizers go. Both PVs are saved to the backup folder.
    3. delete    From here there is no way back. The claim may become Lost.
    4. remove    The last finalizer goes, and the PV with it.
    5. create    The new PV has the old claimRef and, for the moment, Retain. The PV controller binds the claim again.
    6. restore   The policy and the finalizers come back.

Invariants:

- A sidecar, ours or the Go one, deletes a disk only for a PV that is Released and has the policy Delete. No write here
  makes such a PV. The old PV is deleted only at a resourceVersion that has Retain, and a PV gets its policy back only
  while its claim exists.
- The cluster itself says what is left to do, through the PV's mark (see `manifests`). Only between writes 4 and 5 is
  there no PV, and then the backup folder says it.
- Every step reads the PV and writes it at that resourceVersion. So a step can be repeated after an answer was lost, and
  overwrites nobody's change.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_exponential

from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.types import Claim, Volume
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError, Conflict, Invalid, NotFound
from provisioner.repair.upgrade import manifests
from provisioner.repair.upgrade.backups import Backup, Backups
from provisioner.repair.upgrade.manifests import (
    ConversionStage,
    Manifest,
    Mark,
    VolumeChange,
    is_terminating,
    mark_of,
)
from provisioner.repair.upgrade.usage import LiveUsage, User, describe_users
from provisioner.repair.upgrade.vendor_keys import Replacement, check_convertible

T = TypeVar("T")
RUN_AGAIN = "Run this again with the same --backup-dir."
_UNCLAIMED = "Unclaimed"  # No claim has been bound to the PV.
_GONE = "Gone"  # The claim has been deleted, or is being deleted.


class Patience(NamedTuple):
    """In seconds."""

    api_server: float = 60  # For one step, while the API server fails in a way that can pass.
    binding: float = 120  # For the PV controller, which looks at a Lost claim every 15 s.
    hold: float = 300  # For a terminating pod to end and its volume to be detached.


class InUse(Refusal):
    def __init__(self, users: frozenset[User]) -> None:
        super().__init__("A pod or a VolumeAttachment uses the PV.", "Stop the pod, or add --wait and restart it.")
        self.detail = describe_users(users)


class NotBound(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "The new PV exists with the policy Retain, but Kubernetes has not bound it to its claim.",
            f"Check kube-controller-manager. {RUN_AGAIN}",
        )


class Retained(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "The claim was deleted during the conversion, so the PV keeps the policy Retain, and its disk stays.",
            "If the disk should go, set the PV's persistentVolumeReclaimPolicy to Delete.",
        )


def _changed_meanwhile() -> Refusal:
    return Refusal("Someone else changed or deleted the PV during its conversion.", "Run this again.")


def _can_pass(error: BaseException) -> bool:
    """After NotFound, the repeated step reads that the PV is gone."""
    return isinstance(error, NotBound | NotFound) or (isinstance(error, ApiError) and error.transient)


def _slim(pv: Manifest) -> Volume:
    return msgspec.convert(pv, Volume)


def _backup_of(pv: Manifest, mark: Mark, change: VolumeChange) -> Backup:
    old = manifests.for_creation(manifests.unmarked(pv, mark))
    return Backup(pv["metadata"]["uid"], old, manifests.changed(old, change))


class Converter:
    """The steps, which `batch` calls in order. Each raises Refusal or ApiError if it cannot be done.

    `judge` gives a PV's replacement as the nodes are at that moment.
    """

    def __init__(
        self, client: Client, backups: Backups, judge: Callable[[Volume], Replacement], patience: Patience
    ) -> None:
        self._client = client
        self._backups = backups
        self._judge = judge
        self._patience = patience
        self._usage = LiveUsage(client)

    async def hold(self, name: str) -> None:
        await self._persist(self._hold, name)

    async def check_unused(self, name: str) -> VolumeChange:
        """For a held PV. Returns what it is to get."""
        return await self._persist(self._check_unused, name)

    async def change_in_place(self, name: str, change: VolumeChange) -> bool:
        """Returns False if the API server does not allow it."""
        return await self._persist(partial(self._update_affinity, change=change), name)

    async def retain(self, name: str, change: VolumeChange) -> None:
        await self._persist(partial(self._retain, change=change), name)

    async def recreate(self, name: str) -> None:
        """Returns once the PV controller has seen the new PV, so that a run never gets far ahead of it."""
        await self._persist(self._delete_and_create, name)
        await asyncio.to_thread(self._backups.end, name)
        await self._persist(self._check_volume_bound, name, self._patience.binding)

    async def restore(self, name: str) -> None:
        """Waits until the new PV's claim is Bound, and gives the PV its policy and finalizers back."""
        await self._persist(self._restore, name, self._patience.binding)

    async def undo(self, name: str) -> bool:
        """Returns False if it is too late, because the old PV has been deleted."""
        return await self._persist(self._undo, name)

    async def _persist(self, step: Callable[[str], Awaitable[T]], name: str, seconds: float | None = None) -> T:
        retrying = AsyncRetrying(
            retry=retry_if_exception(_can_pass),
            wait=wait_exponential(multiplier=0.02, max=2),
            stop=stop_after_delay(seconds or self._patience.api_server),
            reraise=True,
        )
        return await retrying(step, name)

    async def _read(self, name: str) -> Manifest | None:
        return await self._client.get(VOLUMES, Json, name)

    async def _read_at(self, name: str, *stages: ConversionStage) -> tuple[Manifest, Mark]:
        pv = await self._read(name)
        mark = mark_of(pv) if pv else None
        if pv is None or mark is None or mark.stage not in stages:
            raise _changed_meanwhile()
        return pv, mark

    async def _write(self, pv: Manifest) -> None:
        await self._client.update(VOLUMES, msgspec.Raw, pv)

    async def _hold(self, name: str) -> None:
        pv = await self._read(name)
        if pv is None:
            raise _changed_meanwhile()
        if mark_of(pv) is None:
            self._judge(_slim(pv))
            await self._write(manifests.held(pv))

    async def _check_unused(self, name: str) -> VolumeChange:
        pv, mark = await self._read_at(name, ConversionStage.HELD)
        volume = _slim(manifests.unmarked(pv, mark))
        if users := await self._usage.users_of(volume):
            raise InUse(users)
        return self._judge(volume).change

    async def _update_affinity(self, name: str, change: VolumeChange) -> bool:
        pv = await self._read(name)
        mark = mark_of(pv) if pv else None
        if pv and mark is None and pv["spec"].get("nodeAffinity") == change.node_affinity:
            return True  # The answer to our write was lost.
        if pv is None or mark is None or mark.stage is not ConversionStage.HELD:
            raise _changed_meanwhile()
        await asyncio.to_thread(self._backups.save, _backup_of(pv, mark, change))
        try:
            await self._write(manifests.changed(manifests.unmarked(pv, mark), change))
        except Invalid:
            return False
        return True

    async def _retain(self, name: str, change: VolumeChange) -> None:
        pv, mark = await self._read_at(name, ConversionStage.HELD, ConversionStage.RETAINED)
        if mark.stage is ConversionStage.RETAINED:
            return
        await self._rehearse(_backup_of(pv, mark, change))
        volume = _slim(pv)
        check_convertible(volume)
        if await self._claim_phase(volume) not in ("Bound", _UNCLAIMED):
            raise Refusal("The PV's claim is not Bound, or is being deleted.", "Run this again once it has settled.")
        await self._write(manifests.retained(pv, mark, change))

    async def _rehearse(self, backup: Backup) -> None:
        """Dry runs show a missing permission, or an admission policy that refuses, while the old PV still exists."""
        with suppress(Conflict):  # That the name is taken is the last thing that the API server checks.
            await self._client.create(VOLUMES, msgspec.Raw, manifests.recreated(backup.new), dry_run=True)
        await self._client.delete(VOLUMES, backup.name, dry_run=True)

    async def _delete_and_create(self, name: str) -> None:
        pv = await self._read(name)
        mark = mark_of(pv) if pv else None
        if mark and mark.stage is ConversionStage.RECREATED:
            return
        if pv and not is_terminating(pv):
            await self._delete(pv)
            pv = await self._read(name)
        if pv:
            await self._begin(pv)
            await self._write(manifests.without_finalizers(pv))
        await self._create(name)

    async def _begin(self, pv: Manifest) -> None:
        """The backup is renewed before each write that can end the PV, so that it has others' latest changes."""
        mark = mark_of(pv)
        if mark is None or mark.change is None:
            raise _changed_meanwhile()
        await asyncio.to_thread(self._backups.begin, _backup_of(pv, mark, mark.change))

    async def _delete(self, pv: Manifest) -> None:
        volume = _slim(pv)
        if volume.spec.reclaim_policy != "Retain":
            raise _changed_meanwhile()
        check_convertible(volume)
        await self._begin(pv)
        meta = volume.metadata
        await self._client.delete(VOLUMES, meta.name, uid=meta.uid, resourceVersion=meta.resource_version)

    async def _create(self, name: str) -> None:
        backup = self._backups.unfinished.get(name)
        if backup is None:
            raise _changed_meanwhile()
        try:
            await self._client.create(VOLUMES, msgspec.Raw, manifests.recreated(backup.new))
        except ApiError as error:
            if error.transient:
                raise
            # A claim with its old PV is better off than one with none.
            with suppress(ApiError):
                await self._client.create(VOLUMES, msgspec.Raw, manifests.recreated(backup.old))
            raise

    async def _check_volume_bound(self, name: str) -> None:
        pv, _ = await self._read_at(name, ConversionStage.RECREATED)
        volume = _slim(pv)
        if volume.spec.claim_ref and volume.spec.claim_ref.uid and volume.status.phase == "Pending":
            raise NotBound

    async def _restore(self, name: str) -> None:
        pv = await self._read(name)
        if pv is None:
            raise _changed_meanwhile()
        mark = mark_of(pv)
        if mark is None:
            return  # The answer to our write was lost.
        if await self._claim_phase(_slim(pv)) in ("Lost", "Pending"):
            raise NotBound
        if not await self._unmark(pv, mark):
            raise Retained

    async def _undo(self, name: str) -> bool:
        pv = await self._read(name)
        if pv is None:
            return name not in self._backups.unfinished
        mark = mark_of(pv)
        if mark and (
            mark.stage is ConversionStage.RECREATED or (mark.stage is ConversionStage.RETAINED and is_terminating(pv))
        ):
            return False
        has_own_policy = mark is None or await self._unmark(pv, mark)
        backup = self._backups.unfinished.get(name)
        await asyncio.to_thread(self._backups.end, name)
        if not has_own_policy:
            raise Retained
        if backup and backup.old_uid != pv["metadata"]["uid"]:
            raise Refusal(
                "Someone else created a PV of this name while it was being re-created.",
                f"Compare it with {self._backups.folder_of(backup) / 'new.json'}.",
            )
        return True

    async def _unmark(self, pv: Manifest, mark: Mark) -> bool:
        """Returns whether the PV has its own policy again. One that lost its claim, or was deleted, keeps Retain."""
        volume = _slim(pv)
        abandoned = mark.stage is not ConversionStage.HELD and (
            is_terminating(pv)
            or volume.status.phase in ("Released", "Failed")
            or await self._claim_phase(volume) == _GONE
        )
        if not abandoned:
            await self._write(manifests.unmarked(pv, mark))
            return True
        await self._write(manifests.unmarked(pv, replace(mark, reclaim_policy=None, finalizers=())))
        return mark.reclaim_policy == "Retain"

    async def _claim_phase(self, volume: Volume) -> str:
        """The phase of the PV's claim, or _GONE, or _UNCLAIMED."""
        reference = volume.spec.claim_ref
        if reference is None or not reference.uid:
            return _UNCLAIMED
        claim = await self._client.get(CLAIMS, Claim, reference.name, reference.namespace)
        if claim is None or claim.metadata.uid != reference.uid or claim.metadata.deletion_timestamp:
            return _GONE
        return claim.status.phase
