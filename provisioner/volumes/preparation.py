"""The one path from a claim and its class to a CreateVolume call, for the sidecar and the read-only commands alike.

`resolve_claim` settles all that is the same on every node, and `requirement_for` adds the topology for one node or for
none. `prepare_call` does both. pv.py takes over once the driver has replied. Nothing here changes anything, and every
function raises Refusal for what the operator must correct.
"""

from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import keys_of, volume_admits
from provisioner.kube.api.types import Claim, NodeSelector, StorageClass
from provisioner.topology.allowed import choices_of
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from provisioner.topology.policy import Policy
from provisioner.topology.requirement import NodeTrouble, Placement, Requirement, check_selector, requirement
from provisioner.volumes import sources
from provisioner.volumes.builder import as_csi, build_request, placement
from provisioner.volumes.lookups import Lookups, NotKnown
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.sources import SourceData
from provisioner.volumes.volume_request import SNAPSHOT, Source, VolumeRequest


class ResolvedClaim(NamedTuple):
    request: VolumeRequest
    placement: Placement


class PreparedCall(NamedTuple):
    request: VolumeRequest
    requirement: Requirement | None


async def prepare_call(
    claim: Claim,
    storage_class: StorageClass,
    options: RequestOptions,
    policy: Policy,
    index: NodeIndex,
    lookups: Lookups,
) -> PreparedCall:
    resolved = await resolve_claim(claim, storage_class, options, lookups)
    node = claim.selected_node
    if policy.per_node and node:
        index = await _with_own_labels(index, node, _labels_needed(resolved.placement, policy), lookups)
    return PreparedCall(resolved.request, requirement_for(resolved, policy, index, node))


async def resolve_claim(
    claim: Claim, storage_class: StorageClass, options: RequestOptions, lookups: Lookups
) -> ResolvedClaim:
    """The complete request. The class may be that of an in-tree plugin."""
    storage_class = as_csi(storage_class, options.driver)
    request = build_request(claim, storage_class, options)
    where = placement(claim, storage_class)
    if request.source:
        data = await _source_data(request, request.source, options, lookups)
        request = replace(request, source_handle=data.handle)
        where = where._replace(source=data.place)
    if request.attributes_class:
        with suppress(NotKnown):
            parameters = await _mutable_parameters(request.attributes_class, options, lookups)
            request = replace(request, mutable_parameters=parameters)
    return ResolvedClaim(request, where)


def requirement_for(resolved: ResolvedClaim, policy: Policy, index: NodeIndex, node: str) -> Requirement | None:
    """The topology to ask for if the scheduler selects `node`, which is empty for a claim that binds immediately."""
    if resolved.request.topology:
        return requirement(index, policy, resolved.placement._replace(node=node))
    if node in index.nodes:
        check_selector(index, policy, node)
    return None


async def may_take_claim(
    node: str,
    claim: Claim,
    storage_class: StorageClass,
    options: RequestOptions,
    policy: Policy,
    index: NodeIndex,
    lookups: Lookups,
) -> bool:
    """In per-node mode: whether the class, the node selector and the claim's source all allow this node.

    Raises Refusal while the source cannot be copied, since its place is not known until then.
    """
    try:
        storage_class = as_csi(storage_class, options.driver)
        request = build_request(claim, storage_class, options)
    except Refusal:
        return True  # No node can serve it. One takes it, so that only one reports what is wrong.
    where = placement(claim, storage_class)
    data = SourceData("")
    if request.source and policy.translate:
        data = await _source_data(request, request.source, options, lookups)
    if data.node not in ("", node):
        return False
    index = await _with_own_labels(index, node, _labels_needed(where, policy, data.place), lookups)
    if not volume_admits(data.place, index.nodes[node].labels):
        return False
    try:
        check_selector(index, policy, node)
        if where.allowed:
            requirement_for(ResolvedClaim(request, where), policy, index, node)
    except Refusal as refusal:
        return not isinstance(refusal, NodeTrouble)
    return True


def _labels_needed(where: Placement, policy: Policy, source: NodeSelector | None = None) -> set[str]:
    needed = {each.key for each in policy.node_selector} | keys_of(source)
    if policy.translate:
        needed.update(*choices_of(where.allowed))
    return needed


async def _with_own_labels(index: NodeIndex, node: str, needed: set[str], lookups: Lookups) -> NodeIndex:
    """A per-node sidecar's index knows only the driver's topology. This one has the labels of the Node object too."""
    known = index.nodes.get(node)
    if known is None or needed <= known.labels.keys():
        return index
    labels = await lookups.node_labels(node) or {}
    widened = NodeIndex(index.driver)
    widened.set_node(node, NodeFacts({**labels, **known.labels}, known.created))
    widened.set_registration(node, Registration(index.keys_of(node)))
    return widened


async def _source_data(request: VolumeRequest, source: Source, options: RequestOptions, lookups: Lookups) -> SourceData:
    # The grant comes first, so that a refusal tells nothing about the objects in somebody else's namespace.
    if source.namespace != request.claim.namespace:
        with suppress(NotKnown):
            sources.check_grant(source, request.claim.namespace, await lookups.reference_grants(source.namespace))
    try:
        if source.kind == SNAPSHOT:
            snapshot = await lookups.snapshot(source.namespace, source.name)
            content_name = snapshot.content_name if snapshot else ""
            content = await lookups.snapshot_content(content_name) if content_name else None
            handle = sources.check_snapshot(request, snapshot, content, options)
            return sources.data_of_snapshot(handle, content)
        original = await lookups.claim(source.namespace, source.name)
        volume_name = original.spec.volume_name if original else ""
        volume = await lookups.volume(volume_name) if volume_name else None
        handle = sources.check_clone(request, original, volume, options)
        return sources.data_of_volume(handle, volume)
    except NotKnown:
        return SourceData("")


async def _mutable_parameters(name: str, options: RequestOptions, lookups: Lookups) -> dict[str, str]:
    found = await lookups.attributes_class(name)
    if found is None:
        raise Refusal(f"The VolumeAttributesClass {name} does not exist.", "Create it, or name another in the claim.")
    if found.driver_name != options.driver:
        raise Refusal(
            f"The VolumeAttributesClass {name} is for the driver {found.driver_name}, not for {options.driver}.",
            "Name another in the claim.",
        )
    return found.parameters or {}
