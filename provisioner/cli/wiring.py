"""Builds the working parts of a sidecar from its settings."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from provisioner.capacity import publisher
from provisioner.cli.flags import Settings
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver, Identity
from provisioner.csi.outcome import CallFailed
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.config import Config, own_namespace
from provisioner.kube.events import Recorder
from provisioner.kube.lease import Election
from provisioner.kube.ratelimit import backoff
from provisioner.topology.segments import Segment
from provisioner.volumes.bidding import Bidding, Delays
from provisioner.volumes.context import Context, Pace
from provisioner.volumes.inventory import Inventory, OwnNode
from provisioner.volumes.journal.entries import Journal
from provisioner.volumes.journal.pages import Pages
from provisioner.volumes.protection import Protection
from provisioner.volumes.request import Options
from provisioner.volumes.service import Service

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    service: Service
    events: Recorder
    inventory: Inventory
    capacity: publisher.Publisher | None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.service.run())
            tasks.create_task(self.events.run())
            if self.capacity:
                await self.inventory.synced()
                tasks.create_task(self.capacity.run())


def request_options(settings: Settings, driver: Identity) -> Options:
    return Options(
        driver=driver.name,
        capabilities=driver.capabilities,
        topology=settings.gates["Topology"] and "VOLUME_ACCESSIBILITY_CONSTRAINTS" in driver.capabilities,
        naming=settings.naming,
        default_fs_type=settings.default_fstype,
        extra_metadata=settings.extra_create_metadata,
        annotation_prefixes=settings.annotation_prefixes,
        label_prefixes=settings.label_prefixes,
        publish_read_only=settings.controller_publish_readonly,
        attributes_classes=settings.gates["VolumeAttributesClass"],
        cross_namespace=settings.gates["CrossNamespaceVolumeDataSource"],
        prevent_mode_conversion=settings.prevent_volume_mode_conversion,
    )


async def assemble(
    settings: Settings,
    cluster: Config,
    driver: Driver,
    identity: str,
    namespace: str,
    election: Election | None,
    resources: AsyncExitStack,
) -> Work:
    """`namespace` is the journal's. Each kind of traffic has its own client, so that none queues behind another."""

    async def client(qps: float = 0, burst: int = 1, connections: int = 8, timeout: float = 65) -> Client:
        made = await resources.enter_async_context(Client(cluster, qps, burst, connections, timeout))
        if election:
            made.guard = election.guard
        return made

    if election:
        driver.guard = election.guard
    options, budget = request_options(settings, driver.identity), (settings.kube_api_qps, settings.kube_api_burst)
    node = await _own_node(driver) if settings.node_deployment else None
    main = await client(*budget, connections=16)
    events = Recorder(await client(*budget), f"{options.driver}_{socket.gethostname()}")
    inventory = Inventory(main, options, node)
    pages = Pages(await client(timeout=15), namespace, options.driver, node.name if node else "", identity, election)
    # Thousands of nodes each have a journal, and nobody else writes to it.
    journal = Journal(pages, events, election, refresh_seconds=600 if node else 30)
    capacity = None
    if settings.enable_capacity:
        own = await client(settings.kube_api_capacity_qps, settings.kube_api_capacity_burst)
        capacity = _publisher(settings, own, driver, inventory, options)

    def space_changed(class_name: str, segments: Sequence[Segment]) -> None:
        if capacity:
            capacity.refresh(class_name, segments)

    pace = Pace(settings.worker_threads, settings.retry_interval_start, settings.retry_interval_max)
    context = Context(main, driver, events, inventory, journal, options, settings.policy, pace, identity, space_changed)
    protection = Protection(context, settings.cloning_protection_threads, settings.snapshot_orphan_sweep_interval)
    bidding = None
    if node and settings.node_deployment_immediate_binding:
        bidding = Bidding(
            context, node, Delays(settings.node_deployment_base_delay, settings.node_deployment_max_delay)
        )
    return Work(Service(context, pages, protection, bidding), events, inventory, capacity)


async def _own_node(driver: Driver) -> OwnNode:
    delays = backoff(0.2, 5)
    while True:
        try:
            info = await driver.call("NodeGetInfo", pb.NodeGetInfoRequest(), pb.NodeGetInfoResponse)
        except CallFailed as failure:
            if failure.code == "UNIMPLEMENTED":
                raise UsageError(
                    f"--node-deployment needs the driver's Node service on its socket: {failure}"
                ) from None
            log.warning("%s", failure)
            await asyncio.sleep(next(delays))
        else:
            return OwnNode(os.environ["NODE_NAME"], dict(info.accessible_topology.segments))


def _publisher(
    settings: Settings, client: Client, driver: Driver, inventory: Inventory, options: Options
) -> publisher.Publisher:
    chosen = publisher.Options(
        namespace=os.environ.get("NAMESPACE") or own_namespace(),
        pod_name=os.environ.get("POD_NAME", ""),
        node_name=inventory.own_node.name if inventory.own_node else "",
        owner_level=settings.capacity_ownerref_level,
        threads=settings.capacity_threads,
        poll_interval=settings.capacity_poll_interval,
        for_immediate=settings.capacity_for_immediate_binding,
        first_delay=settings.retry_interval_start,
        longest_delay=settings.retry_interval_max,
    )
    # A node's own capacity must never be published as that of all nodes, whatever the driver's capabilities.
    located = options.topology or (inventory.own_node and inventory.own_node.topology)
    made = publisher.Publisher(client, driver, inventory.classes, inventory.index if located else None, chosen)
    inventory.node_listeners.append(lambda *_: made.nodes_changed())
    return made
