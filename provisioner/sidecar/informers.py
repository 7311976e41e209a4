"""The caches that provisioning and deletion read, and the indexes over them."""

import asyncio
from collections.abc import Callable, Mapping
from sys import intern
from typing import Any, NamedTuple

from msgspec.structs import replace

from provisioner.kube.api import resources, types
from provisioner.kube.api.names import is_dns_subdomain
from provisioner.kube.api.types import BETA_CLASS, MIGRATED_TO, SELECTED_NODE, Claim, StorageClass
from provisioner.kube.client import Client
from provisioner.kube.informer import Informer
from provisioner.sharing import shared
from provisioner.sidecar.evidence import Evidence
from provisioner.topology.index import NodeFacts, NodeIndex, Registration, node_facts, registration
from provisioner.volumes.builder import serves, source_of
from provisioner.volumes.claims import is_pending
from provisioner.volumes.index import AttachmentIndex, VolumeIndex, attached
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.records import VolumeRecord, reachable, record_of
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM

# The annotations that say who serves a claim, and where.
_ROUTING = (
    BETA_CLASS,
    MIGRATED_TO,
    SELECTED_NODE,
    "volume.kubernetes.io/storage-provisioner",
    "volume.beta.kubernetes.io/storage-provisioner",
)
_LONGEST_NAME = 253


class OwnNode(NamedTuple):
    """In per-node mode: the node that we serve, and its topology from NodeGetInfo."""

    name: str
    topology: Mapping[str, str]


def _compact(claim: Claim, passed_prefixes: tuple[str, ...]) -> Claim:
    """What provisioning reads of a claim, in little memory.

    An annotation that is not passed to the driver can only name something, such as a Secret. One character more than a
    name can have is kept of it, so that a value which is cut short names nothing.
    """
    meta = claim.metadata
    annotations = {}
    for key, whole in meta.annotations.items():
        value = whole if key.startswith(passed_prefixes) else whole[: _LONGEST_NAME + 1]
        # A node's name is interned with that node's labels already.
        annotations[shared(key)] = intern(value) if key == SELECTED_NODE else shared(value)
    kept = types.Meta(
        name=meta.name,
        namespace=shared(meta.namespace),
        uid=meta.uid,
        labels=shared(meta.labels),
        finalizers=shared(meta.finalizers),
        deletion_timestamp=meta.deletion_timestamp,
        annotations=shared(annotations),
    )
    return Claim(kept, shared(claim.spec), shared(claim.status))


def _outline(claim: Claim) -> Claim:
    """A claim that we do not serve, without the parts whose size its author chooses."""
    meta = claim.metadata
    routing = {key: meta.annotations[key] for key in _ROUTING if key in meta.annotations}
    bare = Claim(replace(meta, annotations=routing, labels={}), replace(claim.spec, selector=None), claim.status)
    return _compact(bare, passed_prefixes=())


class Informers:
    """`caches` are those that provisioning needs. Only deletion needs the VolumeAttachments, so they are listed later.

    Listeners that are added to a cache later find these indexes already up to date.
    """

    def __init__(self, client: Client, options: RequestOptions, own_node: OwnNode | None) -> None:
        self._client = client
        self._driver = options.driver
        self._driver_attaches = "PUBLISH_UNPUBLISH_VOLUME" in options.capabilities
        self._passed_prefixes = options.annotation_prefixes
        self._class_names: set[str] = set()
        self.own_node = own_node
        self.pending: dict[str, Claim] = {}  # By UID: the claims that are ours to serve.
        self.index = NodeIndex(options.driver)
        self.node_listeners: list[Callable[[str, bool], None]] = []  # Given the name, and whether groups changed.
        self.claims = Informer(client, resources.CLAIMS, Claim, self._trim_claim)
        self.classes = Informer(client, resources.CLASSES, StorageClass, self._trim_class)
        self.volumes = Informer(client, resources.VOLUMES, types.Volume, self._trim_volume)
        self.attachments = Informer(client, resources.ATTACHMENTS, types.Attachment, attached)
        self.volume_index = VolumeIndex(options.driver, self.volumes.items, AttachmentIndex(self.attachments.items))
        self.evidence = Evidence(
            client,
            options.driver,
            self.volumes,
            self._trim_volume,
            self.volume_index,
            driver_attaches=self._driver_attaches,
        )
        self.volumes_by_claim = self.volume_index.by_claim
        self.claims.listeners.append(self._claim_changed)
        self.classes.listeners.append(lambda name, *_: self._class_names.add(name))
        self.volumes.listeners.append(self.volume_index.changed)
        self.attachments.listeners.append(self.volume_index.attachments.changed)
        self.caches: list[Informer[Any, Any]] = [self.claims, self.classes, self.volumes]
        if own_node:
            self.index.set_node(own_node.name, NodeFacts(own_node.topology))
            self.index.set_registration(own_node.name, Registration(tuple(sorted(own_node.topology))))
        elif options.topology:
            self._watch_nodes(client)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in self.caches:
                tasks.create_task(cache.run())
            if self._driver_attaches:
                await self.synced()
                tasks.create_task(self.attachments.run())

    async def synced(self) -> None:
        for cache in self.caches:
            await cache.synced.wait()

    @property
    def attachments_known(self) -> bool:
        return not self._driver_attaches or self.attachments.synced.is_set()

    def class_label(self, name: str) -> str:
        """The name if a class of ours has had it since the start, and otherwise "". Objects may name any class."""
        return name if name in self._class_names else ""

    async def class_named(self, name: str) -> StorageClass | None:
        """Of any provisioner. The cache has only our own classes, and may be a moment behind."""
        if not is_dns_subdomain(name):  # The server would answer a name with a slash as if a permission were missing.
            return None
        return self.classes.items.get(name) or await self._client.get(resources.CLASSES, StorageClass, name)

    def reaches(self, volume: types.Volume) -> bool:
        return reachable(volume, self.own_node.topology if self.own_node else None)

    def _watch_nodes(self, client: Client) -> None:
        """No decision needs nodes that are current: one may join the moment after it, so each allows for that."""
        nodes = Informer(client, resources.NODES, types.Node, node_facts, may_start_stale=True)
        registrations = Informer(
            client,
            resources.CSI_NODES,
            types.CSINode,
            lambda node: registration(node, self._driver),
            may_start_stale=True,
        )
        nodes.listeners.append(lambda name, _, new: self._node_changed(name, self.index.set_node(name, new)))
        registrations.listeners.append(
            lambda name, _, new: self._node_changed(name, self.index.set_registration(name, new))
        )
        self.caches += [nodes, registrations]

    def _node_changed(self, name: str, reshaped: bool) -> None:
        for listener in self.node_listeners:
            listener(name, reshaped)

    def _is_pending(self, claim: Claim) -> bool:
        return is_pending(claim, self._driver, self.own_node.name if self.own_node else "")

    def _trim_claim(self, claim: Claim) -> Claim | None:
        """Any driver's claim is kept while it needs a source, or is one: all sidecars share that finalizer."""
        if self._is_pending(claim):
            return _compact(claim, self._passed_prefixes)
        needs_source = not claim.spec.volume_name and source_of(claim)
        if needs_source or FINALIZERS[CLAIM] in claim.metadata.finalizers:
            return _outline(claim)
        return None

    def _trim_class(self, storage_class: StorageClass) -> StorageClass | None:
        if not serves(self._driver, storage_class.provisioner):
            return None
        meta = storage_class.metadata
        return replace(storage_class, metadata=types.Meta(meta.name, uid=meta.uid))

    def _trim_volume(self, volume: types.Volume) -> VolumeRecord | None:
        return record_of(volume, self._driver) if self.reaches(volume) else None

    def _claim_changed(self, _: str, old: Claim | None, new: Claim | None) -> None:
        if old:
            self.pending.pop(old.metadata.uid, None)
        if new and self._is_pending(new):
            self.pending[new.metadata.uid] = new
