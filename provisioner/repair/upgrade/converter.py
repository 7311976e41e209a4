"""Gives one PV another node affinity: in place where the API server allows that, and otherwise by replacing it.

The new PV has the same disk, in the same place. So a pod that starts in the meantime is right on either PV, and a
conversion needs no hold.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Volume
from provisioner.kube.errors import ApiError, Invalid
from provisioner.repair.replace import manifests
from provisioner.repair.replace.manifests import Step, VolumeChange
from provisioner.repair.replace.records import Member, Record, Stage
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.upgrade import backups
from provisioner.repair.upgrade.backups import Backup
from provisioner.repair.upgrade.usage import LiveUsage, User, describe_users
from provisioner.repair.upgrade.vendor_keys import Replacement
from provisioner.volumes.repairs import Operation, repair_of


class InUse(Refusal):
    def __init__(self, users: frozenset[User]) -> None:
        super().__init__("A pod or a VolumeAttachment uses the PV.", "Stop the pod, or add --wait and restart it.")
        self.detail = describe_users(users)


class Retained(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "The claim was deleted during the conversion, so the PV keeps the policy Retain, and its disk stays.",
            "If the disk should go, set the PV's persistentVolumeReclaimPolicy to Delete.",
        )


class Converter:
    """`judge` gives a PV's replacement as the nodes are at that moment."""

    def __init__(self, replacer: Replacer, judge: Callable[[Volume], Replacement], folder: Path | None) -> None:
        self._replacer = replacer
        self._judge = judge
        self._folder = folder
        self._usage = LiveUsage(replacer.client)

    async def check_unused(self, volume: Volume) -> None:
        if users := await self._replacer.persist(self._usage.users_of, volume):
            raise InUse(users)

    async def prepare(self, name: str) -> Record | None:
        """Returns the record to begin, or None if the PV could be changed in place. An error leaves it as it was."""
        sent: list[VolumeChange] = []
        member = await self._replacer.persist(self._try_in_place, name, sent)
        return Record(Operation.CONVERSION, [member]) if member else None

    async def carry_out(self, record: Record) -> ApiError | None:
        """Returns the API server's refusal of the new PV if the old one had to be put back. Then the record is gone."""
        replacer = self._replacer
        [member] = record.members
        refusal = None
        await replacer.mark(record)
        if member.change and record.stage is not Stage.UNDOING:
            try:
                await replacer.replace(record, member, manifests.changed(member.original, member.change), Step.NEW)
            except ApiError as error:
                if error.transient:
                    raise
                refusal, record.stage = error, Stage.UNDOING
                await replacer.save(record)
        if member.change is None or record.stage is Stage.UNDOING:
            await replacer.replace(record, member, member.original, Step.ORIGINAL)
        has_own_policy = await replacer.settle(member, member.original)
        await replacer.end(record)
        if not has_own_policy:
            raise Retained
        return refusal

    async def _try_in_place(self, name: str, sent: list[VolumeChange]) -> Member | None:
        pv = await self._replacer.read(name)
        if pv and any(pv["spec"].get("nodeAffinity") == change.node_affinity for change in sent):
            return None  # The answer to our write was lost.
        if pv is None or repair_of(manifests.slim(pv)):
            raise Refusal("Someone else changed or deleted the PV since the plan.", "Run this again.")
        member = await self._replacer.member_for(pv)
        change = member.change = self._judge(manifests.slim(pv)).change
        new = manifests.changed(member.original, change)
        if self._folder:
            await asyncio.to_thread(backups.save, self._folder, Backup(member.uid, member.original, new))
        try:
            sent.append(change)
            await self._replacer.client.update(VOLUMES, msgspec.Raw, manifests.changed(pv, change))
        except Invalid:
            await self._check_claim(member)
            await self._replacer.rehearse(new)
            return member
        return None

    async def _check_claim(self, member: Member) -> None:
        if member.claim.uid:
            claim = await self._replacer.live_claim(member.claim)
            if claim is None or claim.status.phase != "Bound":
                raise Refusal(
                    "The PV's claim is not Bound, or is being deleted.", "Run this again once it has settled."
                )
