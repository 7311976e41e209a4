"""Replaces a PV under its name, which is the only way to give a Bound claim another disk or another affinity.

    begin     Store the record. Mark the claim and the PV, and give the PV the policy Retain.
    replace   Create the new PV as a dry run, delete the old one, remove its finalizers, create the new one, write to
              the claim so that the PV controller looks at it, and put back what its status lost while it was Lost.
    settle    Give the PV its policy and finalizers, and remove the marks.
    end       Delete the record.

Invariants:

- A sidecar, ours or the Go one, deletes a disk only for a PV that is Released and has the policy Delete. No write here
  makes such a PV: one is deleted only at a resourceVersion that has Retain, and gets its policy only while its
  claim exists.
- While there is no PV, the record has it.
- Every step reads what it changes. So it can be repeated, by this run or a later one, and overwrites nobody's change.
"""

from contextlib import suppress

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, VOLUMES, Resource
from provisioner.kube.api.types import Claim, Reference
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import Conflict
from provisioner.repair.replace import manifests, records
from provisioner.repair.replace.manifests import POLICY, Manifest, Step, annotations_of, is_terminating, source_of
from provisioner.repair.replace.records import NAMESPACE, Member, Record
from provisioner.repair.replace.waiting import Patience
from provisioner.volumes.repairs import REPAIR, REPAIR_STEP


class NotBound(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "The new PV exists with the policy Retain, but Kubernetes has not bound it to its claim.",
            "Check kube-controller-manager, and run this again.",
        )


def subresource(resource: Resource, name: str, part: str) -> Resource:
    """Such as one pod's `eviction`. The name must be one that the API server gave, so that it needs no quoting."""
    return resource._replace(plural=f"{resource.plural}/{name}/{part}")


class Replacer:
    """Each public method raises Refusal, or the ApiError that outlasted its patience."""

    def __init__(self, client: Client, patience: Patience) -> None:
        self.client = client
        self.patience = patience
        self.persist = patience.persist

    async def read(self, name: str) -> Manifest | None:
        return await self.client.get(VOLUMES, Json, name)

    async def live_claim(self, reference: Reference) -> Claim | None:
        """None if that very claim has been deleted, or is being deleted."""
        claim = await self.client.get(CLAIMS, Claim, reference.name, reference.namespace)
        return (
            claim if claim and claim.metadata.uid == reference.uid and not claim.metadata.deletion_timestamp else None
        )

    async def member_for(self, pv: Manifest) -> Member:
        member = Member(manifests.for_creation(pv), pv["metadata"]["uid"])
        member.claim_status = await self.persist(self._status_to_keep, member)
        return member

    async def rehearse(self, pv: Manifest) -> None:
        """Dry runs show a missing permission, or an admission policy that refuses, while the old PV still exists."""
        with suppress(Conflict):  # That the name is taken is the last thing that the API server checks.
            await self.client.create(VOLUMES, msgspec.Raw, manifests.safe_to_delete(pv), dry_run=True)
        await self.client.delete(VOLUMES, pv["metadata"]["name"], dry_run=True)

    async def begin(self, record: Record) -> None:
        await self.persist(records.create_record, self.client, record)

    async def save(self, record: Record) -> None:
        await self.persist(records.save_record, self.client, record)

    async def end(self, record: Record) -> None:
        await self.persist(records.delete_record, self.client, record)

    async def mark(self, record: Record) -> None:
        for member in record.members:
            await self.persist(self.annotate_claim, member.claim, {REPAIR: record.operation})
            await self.persist(self._mark_volume, record, member)

    async def refresh(self, record: Record) -> None:
        """Takes in what others have changed in the marked PVs and their claims. The caller saves the record."""
        for member in record.members:
            pv = await self.persist(self.read, member.name)
            if pv and pv["metadata"]["uid"] == member.uid:
                member.original = manifests.unmarked(manifests.for_creation(pv), like=member.original)
                member.claim_status = await self.persist(self._status_to_keep, member)

    async def replace(self, record: Record, member: Member, wanted: Manifest, step: Step) -> str:
        """Returns the PV's UID once it is the wanted one, and its claim is Bound or has been deleted."""
        pv = await self.persist(self._exchange, record, member, wanted, step)
        if pv["metadata"]["uid"] != member.uid and member.claim.uid:
            await self._wait_for_binding(member, pv["metadata"]["uid"])
        return str(pv["metadata"]["uid"])

    async def settle(self, member: Member, wanted: Manifest) -> bool:
        """Returns False if the claim has been deleted, so that the PV keeps Retain in place of the wanted policy."""
        has_policy = await self.persist(self._unmark_volume, member, wanted)
        await self.persist(self.annotate_claim, member.claim, {REPAIR: None, REPAIR_STEP: None})
        return has_policy

    async def discard(self, pv: Manifest) -> None:
        """Removes the PV that was made from this manifest, if it is still there. Its disk stays."""

        async def step() -> None:
            found = await self.read(pv["metadata"]["name"])
            if found and source_of(found) == source_of(pv):
                await self._remove(found)

        await self.persist(step)

    async def annotate_claim(self, reference: Reference, annotations: dict[str, str | None]) -> None:
        claim = await self.client.get(CLAIMS, Claim, reference.name, reference.namespace)
        if claim is None or claim.metadata.uid != reference.uid:
            return
        if any(claim.metadata.annotations.get(key) != text for key, text in annotations.items()):
            change = {"metadata": {"uid": reference.uid, "annotations": annotations}}
            await self.client.patch(CLAIMS, reference.name, change, reference.namespace)

    async def _status_to_keep(self, member: Member) -> Json:
        """A claim shows less than its PV while its file system is yet to grow, and only then does a kubelet grow it."""
        claim = await self.live_claim(member.claim)
        kept: Json = {}
        if claim and 0 < claim.status.size < manifests.slim(member.original).size:
            kept["capacity"] = {"storage": claim.status.capacity.storage}
        if claim and claim.status.current_volume_attributes_class_name:
            kept["currentVolumeAttributesClassName"] = claim.status.current_volume_attributes_class_name
        return kept

    async def _mark_volume(self, record: Record, member: Member) -> None:
        """The record gets the very version that the mark overwrites, so a policy that was changed just now is kept."""
        pv = await self.read(member.name)
        if pv is None or pv["metadata"]["uid"] != member.uid or REPAIR in annotations_of(pv):
            return
        if (latest := manifests.for_creation(pv)) != member.original:
            await records.save_record(self.client, _with_original(record, member, latest))
            member.original = latest
        await self.client.update(VOLUMES, msgspec.Raw, manifests.marked(pv, record.operation, Step.ORIGINAL))

    async def _exchange(self, record: Record, member: Member, wanted: Manifest, step: Step) -> Manifest:
        pv = await self.read(member.name)
        if pv and manifests.stands_for(pv, wanted, step):
            return pv
        new = manifests.marked(manifests.safe_to_delete(wanted), record.operation, step)
        if pv and source_of(pv) not in (source_of(member.original), source_of(wanted)):
            raise Refusal(
                f"Someone else has created a PV {member.name} for another disk.",
                "Set its reclaim policy to Retain, delete it, and run this again. "
                f"Secret {NAMESPACE}/{record.name} has the original.",
            )
        if pv and not is_terminating(pv):
            await self.rehearse(new)
        if pv:
            await self._remove(pv)
        return await self.client.create(VOLUMES, Json, new)

    async def _remove(self, pv: Manifest) -> None:
        name, uid = pv["metadata"]["name"], pv["metadata"]["uid"]
        if not is_terminating(pv):
            if not manifests.is_safe_to_delete(pv):
                pv = await self.client.update(VOLUMES, Json, manifests.safe_to_delete(pv))
            await self.client.delete(VOLUMES, name, uid=uid, resourceVersion=pv["metadata"]["resourceVersion"])
        left = await self.read(name)
        if left and left["metadata"]["uid"] == uid:
            left["metadata"]["finalizers"] = []
            left["spec"][POLICY] = "Retain"
            await self.client.update(VOLUMES, msgspec.Raw, left)

    async def _wait_for_binding(self, member: Member, volume_uid: str) -> None:
        async def volume_is_seen() -> bool:
            pv = await self.read(member.name)
            return pv is not None and pv.get("status", {}).get("phase", "Pending") != "Pending"

        async def claim_is_bound() -> bool:
            claim = await self.live_claim(member.claim)
            return claim is None or claim.status.phase == "Bound"

        if not await self.patience.until(volume_is_seen, self.patience.binding):
            raise NotBound
        # Unless the claim changes, the PV controller looks at it only every 15 s. The write also defeats an update to
        # Lost that is still on its way, so a claim that is Bound after it stays so.
        await self.persist(self.annotate_claim, member.claim, {REPAIR_STEP: volume_uid})
        if not await self.patience.until(claim_is_bound, self.patience.binding):
            raise NotBound
        if member.claim_status:
            await self.persist(self._put_status_back, member)

    async def _put_status_back(self, member: Member) -> None:
        if claim := await self.live_claim(member.claim):
            meta = claim.metadata
            change = {"metadata": {"resourceVersion": meta.resource_version}, "status": member.claim_status}
            await self.client.patch(subresource(CLAIMS, meta.name, "status"), "", change, meta.namespace)

    async def _unmark_volume(self, member: Member, wanted: Manifest) -> bool:
        pv = await self.read(member.name)
        if pv is None or REPAIR not in annotations_of(pv):
            return True
        abandoned = (
            is_terminating(pv)
            or manifests.slim(pv).status.phase in ("Released", "Failed")
            or (bool(member.claim.uid) and not await self.live_claim(member.claim))
        )
        await self.client.update(VOLUMES, msgspec.Raw, manifests.unmarked(pv, like=None if abandoned else wanted))
        return not abandoned or bool(wanted["spec"][POLICY] == "Retain")


def _with_original(record: Record, member: Member, original: Manifest) -> Record:
    members = [msgspec.structs.replace(each, original=original) if each is member else each for each in record.members]
    return msgspec.structs.replace(record, members=members)
