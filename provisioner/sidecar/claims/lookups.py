"""Looks up what a claim's order needs, and hands it to the pure functions that decide."""

from typing import NamedTuple

from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.kube.api import resources
from provisioner.kube.api.types import Claim, Object, StorageClass, Volume
from provisioner.kube.errors import ApiError
from provisioner.sidecar.context import Context
from provisioner.topology.requirement import Requirement, requirement
from provisioner.volumes import sources
from provisioner.volumes.builder import as_csi, build_request, placement
from provisioner.volumes.volume_request import SNAPSHOT, Source, VolumeRequest


class PreparedCall(NamedTuple):
    order: VolumeRequest
    requirement: Requirement | None


class _AttributesClass(Object, frozen=True):
    driver_name: str = ""
    parameters: dict[str, str] | None = None


async def plan(context: Context, claim: Claim, storage_class: StorageClass) -> PreparedCall:
    """Changes nothing. Raises Refusal or ApiError."""
    options = context.options
    storage_class = as_csi(storage_class, options.driver)
    order = build_request(claim, storage_class, options)
    wanted = None
    if options.topology:
        wanted = requirement(context.informers.index, context.policy, placement(claim, storage_class))
    if order.source:
        order = replace(order, source_handle=await _source_handle(context, order, order.source))
    if order.attributes_class:
        order = replace(order, mutable_parameters=await _mutable_parameters(context, order.attributes_class))
    return PreparedCall(order, wanted)


def check_name_is_free(context: Context, order: VolumeRequest) -> None:
    """The driver answers a name that it knows with the disk that it has: another claim's, if UIDs are cut short."""
    volume = context.informers.volumes.items.get(order.name)
    others = (entry.order.claim.uid != order.claim.uid for entry in context.journal.of_volume(order.name))
    if (volume and volume.claim_uid != order.claim.uid) or any(others):
        raise Refusal(
            f"The volume name {order.name} is taken by a PV or claim other than this one. Create the claim again, "
            "and if this recurs, raise the sidecar's --volume-name-uuid-length."
        )


async def _source_handle(context: Context, order: VolumeRequest, source: Source) -> str:
    client = context.client
    if source.namespace != order.claim.namespace:
        try:
            grants = await client.list_all(resources.GRANTS, sources.Grant, source.namespace)
        except ApiError as error:
            if error.status != 404:
                raise
            raise Refusal(f"Using {source} needs a ReferenceGrant, but that CRD is missing. Install it.") from None
        sources.check_grant(source, order.claim.namespace, grants)
    if source.kind == SNAPSHOT:
        snapshot = await client.get(resources.SNAPSHOTS, sources.Snapshot, source.name, source.namespace)
        content = await client.get(
            resources.SNAPSHOT_CONTENTS, sources.Content, snapshot.content_name if snapshot else ""
        )
        return sources.check_snapshot(order, snapshot, content, context.options)
    original = await client.get(resources.CLAIMS, Claim, source.name, source.namespace)
    volume = await client.get(resources.VOLUMES, Volume, original.spec.volume_name if original else "")
    return sources.check_clone(order, original, volume, context.options)


async def _mutable_parameters(context: Context, name: str) -> dict[str, str]:
    found = await context.client.get(resources.ATTRIBUTE_CLASSES, _AttributesClass, name)
    if found is None:
        raise Refusal(
            f"The VolumeAttributesClass {name} does not exist. Create it, or name another in the claim. "
            "Before Kubernetes 1.34, give the sidecar --feature-gates=VolumeAttributesClass=false."
        )
    if found.driver_name != context.options.driver:
        raise Refusal(
            f"The VolumeAttributesClass {name} is for the driver {found.driver_name}, not for "
            f"{context.options.driver}. Name another in the claim."
        )
    return found.parameters or {}
