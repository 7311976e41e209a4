"""The PVs that `rebind` gives to Bound claims: reserved first, and in the end gone, since their disks have new PVs."""

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.repair.replace import manifests
from provisioner.repair.replace.manifests import POLICY, Manifest, Step, annotations_of
from provisioner.repair.replace.records import Member, Record
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.swap.attempt import Attempt
from provisioner.volumes.repairs import FORMER_NAME, REPAIR, Operation


class GivenVolumes:
    def __init__(self, replacer: Replacer, record: Record) -> None:
        self._replacer = replacer
        self._members = [(member, member.incoming) for member in record.members if member.incoming]

    async def rehearse(self) -> None:
        for member, given in self._members:
            await self._replacer.persist(self._replacer.rehearse, _successor(member, given))

    async def prepare(self, attempt: Attempt, *, pods_run: bool) -> None:
        for member, given in self._members:
            await self._replacer.persist(self._reserve, member, given)

    async def provide(self, attempt: Attempt) -> None:
        for member, given in self._members:
            await self._replacer.persist(self._reserve, member, given)
            member.successor = _successor(member, given)

    async def clean_up(self) -> list[str]:
        for _, given in self._members:
            await self._replacer.discard(given)
        return []

    async def take_back(self) -> list[str]:
        for _, given in self._members:
            await self._replacer.persist(self._give_back, given)
        return []

    async def _reserve(self, member: Member, given: Manifest) -> None:
        """It stays Released, so that no other claim takes it, and keeps its disk."""
        name = given["metadata"]["name"]
        pv = await self._replacer.read(name)
        if pv is None or manifests.is_terminating(pv) or manifests.source_of(pv) != manifests.source_of(given):
            raise Refusal(f"Someone has deleted PV {name}.", "Name another PV.")
        volume = manifests.slim(pv)
        if REPAIR in annotations_of(pv) and volume.status.phase != "Bound" and volume.spec.reclaim_policy == "Retain":
            return
        is_as_planned = pv["spec"].get("claimRef") == given["spec"].get("claimRef") and volume.status.phase != "Bound"
        if not is_as_planned or (volume.status.phase != "Available" and volume.spec.reclaim_policy != "Retain"):
            raise Refusal(f"PV {name} has changed since the plan.", "Run this again.")
        reserved = manifests.marked(pv, Operation.REBIND, Step.NEW)
        reserved["spec"]["claimRef"] = manifests.nobodys_claim(member.claim.namespace, member.claim.name)
        await self._replacer.client.update(VOLUMES, msgspec.Raw, reserved)

    async def _give_back(self, given: Manifest) -> None:
        """It keeps Retain: its phase is still Released, so with Delete a sidecar would delete its disk."""
        pv = await self._replacer.read(given["metadata"]["name"])
        if pv and annotations_of(pv).get(REPAIR) == Operation.REBIND:
            as_before = manifests.unmarked(pv)
            if manifests.slim(pv).status.phase != "Bound":
                as_before["spec"]["claimRef"] = given["spec"].get("claimRef")
            await self._replacer.client.update(VOLUMES, msgspec.Raw, as_before)


def _successor(member: Member, given: Manifest) -> Manifest:
    """Someone has kept this disk once, so it keeps Retain."""
    new = manifests.renamed(given, member.name)
    new["metadata"]["annotations"][FORMER_NAME] = given["metadata"]["name"]
    new["spec"] |= {"claimRef": member.original["spec"]["claimRef"], POLICY: "Retain"}
    return new
