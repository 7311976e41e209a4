"""Reads a cluster's state from the API server, with `list` and `get` alone. A refusal narrows it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from typing import Any

from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import KINDS, RBAC, WORKLOADS, Wanted
from provisioner.diagnose.state.sharing import SharedParts
from provisioner.errors import UsageError
from provisioner.kube.api.resources import Resource
from provisioner.kube.client import Client, ReadOnlyClient
from provisioner.kube.config import Config
from provisioner.kube.errors import ApiError, Forbidden, NotFound

_COSTS = {
    "Node": "no node is judged",
    "CSINode": "nodes without the driver are not found, and a request's topology is not known",
    "Namespace": "a namespaceSelector sees only the namespaces' names",
    "Pod": "affinity, anti-affinity and spread do not count the pods that are hidden",
    "PersistentVolumeClaim": "the claims that are hidden are not judged",
    "PersistentVolume": "volumes are not judged",
    "StorageClass": "claims without a volume are not judged",
    "VolumeAttributesClass": "requests lack their mutable parameters",
    "CSIDriver": "storage capacity is not judged",
    "CSIStorageCapacity": "storage capacity is not judged",
    **dict.fromkeys(("VolumeSnapshot", "VolumeSnapshotContent"), "the sources of restores are not checked"),
    "Event": "what the sidecar, the driver and the kubelet have reported is not known",
    "Lease": "the leaders and journal entries in hidden Leases are not checked",
    "VolumeAttachment": "volumes that are still attached to another node are not found",
    "ReferenceGrant": "sources in other namespaces are not checked",
    **dict.fromkeys(("ResourceQuota", "LimitRange"), "new claims are not held against those that are hidden"),
    **dict.fromkeys(WORKLOADS, "the flags and state of a sidecar in a hidden one are not known"),
    **dict.fromkeys(RBAC, "the sidecar's permissions are not checked"),
}


class _CountingClient(ReadOnlyClient):
    """Counts the objects of each page as it arrives, and makes them share their equal parts."""

    def __init__(self, config: Config, advance: Callable[[int], None]) -> None:
        super().__init__(config, timeout=30)
        self._advance = advance
        self._shared = SharedParts()

    async def pages(self, resource: Resource, *args: Any, **options: Any) -> AsyncGenerator[tuple[list[Any], str]]:
        async for objects, version in super().pages(resource, *args, **options):
            for obj in objects:
                self._shared.share(resource.kind, obj)
            self._advance(len(objects))
            yield objects, version


async def read_cluster(
    config: Config, state: ClusterState, wanted: Iterable[Wanted], advance: Callable[[int], None] = lambda count: None
) -> None:
    """`advance` is told the number of objects in each page that arrives."""
    state.live = True
    async with _CountingClient(config, advance) as client:
        outcomes = await asyncio.gather(*(_read(client, state, one) for one in wanted), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, ApiError):
            raise UsageError(f"{outcome}. Check the kubeconfig for {config.server}, or give files with -f.")
        if isinstance(outcome, BaseException):
            raise outcome
        if outcome:
            state.note(outcome)


async def _read(client: Client, state: ClusterState, wanted: Wanted) -> str:
    """Returns a note on what was missed, if anything."""
    resource, shape, namespaced = KINDS[wanted.kind]
    own = state.namespace if namespaced else ""
    if await _listed(client, state, wanted, own if wanted.local else ""):
        return ""
    state.unread.add(wanted.kind)
    cost = _COSTS.get(wanted.kind, "what depends on them is not judged")
    if own and not wanted.local and await _listed(client, state, wanted, own):
        state.listed_in_own_namespace.add(wanted.kind)
        return f"No permission to list {resource.qualified} outside namespace {own}, so {cost}."
    if wanted.name:
        with suppress(Forbidden):
            found: object = await client.get(resource, shape, wanted.name, own)
            state.add(wanted.kind, [found] if found else [])
    return f"No permission to list {resource.qualified}, so {cost}."


async def _listed(client: Client, state: ClusterState, wanted: Wanted, namespace: str) -> bool:
    """False if we may not list the kind there."""
    resource, shape, _ = KINDS[wanted.kind]
    try:
        state.add(wanted.kind, await client.list_all(resource, shape, namespace, wanted.query))
    except NotFound:  # The server does not serve the kind, so there is no such object.
        return True
    except Forbidden:
        return False
    return True
