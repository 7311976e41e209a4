"""Gives a PV to a claim that is Pending or does not exist. Kubernetes binds the two, so nothing has to be replaced.

Each write leaves the PV reserved for that claim alone, so this needs no record: a run that was killed is just repeated.
"""

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.types import Claim, Reference, Volume
from provisioner.kube.client import Json
from provisioner.repair.replace.manifests import POLICY, slim
from provisioner.repair.replace.replacer import NotBound, Replacer
from provisioner.volumes.repairs import REPAIR_STEP


async def bind(namespace: str, name: str, planned: Volume, replacer: Replacer) -> None:
    client, patience = replacer.client, replacer.patience
    volume_name = planned.metadata.name

    async def read_claim() -> Claim | None:
        return await client.get(CLAIMS, Claim, name, namespace)

    async def create_claim(dry_run: bool) -> None:
        if await read_claim() is None:
            await client.create(CLAIMS, msgspec.Raw, _claim_for(name, planned), namespace, dry_run=dry_run)

    async def is_no_longer_released() -> bool:
        pv = await replacer.read(volume_name)
        return pv is not None and slim(pv).status.phase in ("Available", "Bound")

    async def bound_claim() -> Claim | None:
        claim = await read_claim()
        return claim if claim and claim.status.phase == "Bound" else None

    await patience.persist(create_claim, True)
    await patience.persist(_reserve, replacer, planned, namespace, name)
    if not await patience.until(is_no_longer_released, patience.binding):
        raise NotBound
    await patience.persist(create_claim, False)
    claim = await patience.persist(read_claim)
    if claim:  # Unless a claim changes, the PV controller looks at it only every 15 s.
        for text in (planned.metadata.uid, None):
            await patience.persist(replacer.annotate_claim, claim.reference, {REPAIR_STEP: text})
    claim = await patience.until(bound_claim, patience.binding)
    if claim is None:
        raise NotBound
    if claim.spec.volume_name != volume_name:
        raise Refusal(f"Claim {name} has got PV {claim.spec.volume_name} meanwhile.", "Run this again to replace that.")


async def _reserve(replacer: Replacer, planned: Volume, namespace: str, name: str) -> None:
    """A claimRef without a UID lets only a claim of that name take the PV."""
    pv = await replacer.read(planned.metadata.name)
    changed = Refusal(f"PV {planned.metadata.name} has changed since the plan.", "Run this again.")
    if pv is None or pv["metadata"]["uid"] != planned.metadata.uid:
        raise changed
    volume = slim(pv)
    owner = volume.spec.claim_ref or Reference()
    is_reserved = (owner.namespace, owner.name) == (namespace, name) and (
        not owner.uid or volume.status.phase == "Bound"
    )
    if not is_reserved:
        if (volume.spec.claim_ref, volume.spec.reclaim_policy) != (planned.spec.claim_ref, planned.spec.reclaim_policy):
            raise changed
        pv["spec"]["claimRef"] = {"apiVersion": "v1", "kind": CLAIMS.kind, "namespace": namespace, "name": name}
    pv["spec"][POLICY] = "Retain"
    await replacer.client.update(VOLUMES, msgspec.Raw, pv)


def _claim_for(name: str, volume: Volume) -> Json:
    spec = {
        "volumeName": volume.metadata.name,
        "storageClassName": volume.class_name,
        "accessModes": volume.spec.access_modes,
        "volumeMode": volume.spec.volume_mode,
        "volumeAttributesClassName": volume.spec.volume_attributes_class_name,
        "resources": {"requests": {"storage": volume.spec.capacity["storage"]}},
    }
    return {"metadata": {"name": name}, "spec": spec}
