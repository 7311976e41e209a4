"""Reads a snapshot from the API server, with `list` and `get` alone. A refusal narrows it."""

import asyncio
from collections.abc import Iterable

from provisioner.diagnose.snapshot.kinds import KINDS, RBAC, WORKLOADS, Wanted
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.config import Config
from provisioner.kube.errors import ApiError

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
    "Event": "the driver's own errors are not shown",
    "Lease": "the leaders and journal entries in hidden Leases are not checked",
    "VolumeAttachment": "volumes that are still attached to another node are not found",
    "ReferenceGrant": "sources in other namespaces are not checked",
    **dict.fromkeys(WORKLOADS, "a sidecar in a hidden one is not checked"),
    **dict.fromkeys(RBAC, "the sidecar's permissions are not checked"),
}


async def read_cluster(config: Config, snapshot: Snapshot, wanted: Iterable[Wanted]) -> None:
    snapshot.live = True
    async with Client(config, timeout=30, fence=None) as client:
        outcomes = await asyncio.gather(*(_read(client, snapshot, one) for one in wanted), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, ApiError):
            raise UsageError(f"{outcome}. Check the kubeconfig for {config.server}, or give files with -f.")
        if isinstance(outcome, BaseException):
            raise outcome
        if outcome:
            snapshot.note(outcome)


async def _read(client: Client, snapshot: Snapshot, wanted: Wanted) -> str:
    """Returns what was missed, if anything."""
    resource, shape, namespaced = KINDS[wanted.kind]
    own = snapshot.namespace if namespaced else ""
    scopes = [own] if wanted.local else list(dict.fromkeys(["", own]))
    where = ""
    for scope in scopes:
        try:
            snapshot.add(wanted.kind, await client.list_all(resource, shape, scope, wanted.query))
        except ApiError as error:
            if error.status == 404:  # The server is older than the kind.
                return ""
            if error.status != 403:
                raise
        else:
            if scope == scopes[0]:
                return ""
            where = f" outside namespace {own}"
            break
    snapshot.unread.add(wanted.kind)
    if wanted.name and not where:
        try:
            found: object = await client.get(resource, shape, wanted.name, own)
            snapshot.add(wanted.kind, [found] if found else [])
        except ApiError as error:
            if error.status != 403:
                raise
    return f"No permission to list {resource.qualified}{where}, so {_COSTS[wanted.kind]}."
