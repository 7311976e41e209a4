"""Builds the working parts of a sidecar from its settings."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.config import Config, own_namespace
from provisioner.kube.election import Election
from provisioner.kube.events import Recorder
from provisioner.kube.ratelimit import backoff
from provisioner.sidecar.capacity import publisher
from provisioner.sidecar.claims.node_election import ElectionDelays, NodeElection
from provisioner.sidecar.claims.protection import Protection
from provisioner.sidecar.context import Context, RetryPolicy
from provisioner.sidecar.informers import Informers, OwnNode
from provisioner.sidecar.journal.entries import Journal
from provisioner.sidecar.journal.pages import Pages
from provisioner.sidecar.service import Service
from provisioner.sidecar.settings import Settings, request_options
from provisioner.topology.segments import Segment
from provisioner.volumes.options import RequestOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    service: Service
    events: Recorder
    informers: Informers
    capacity: publisher.Publisher | None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.service.run())
            tasks.create_task(self.events.run())
            if self.capacity:
                await self.informers.synced()
                tasks.create_task(self.capacity.run())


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
        fence = election.guard if election else None
        return await resources.enter_async_context(Client(cluster, qps, burst, connections, timeout, fence=fence))

    options, budget = (
        request_options(settings, driver.identity.name, driver.identity.capabilities),
        (settings.kube_api_qps, settings.kube_api_burst),
    )
    node = await _own_node(driver) if settings.node_deployment else None
    main = await client(*budget, connections=16)
    events = Recorder(await client(*budget), f"{options.driver}_{socket.gethostname()}")
    informers = Informers(main, options, node)
    pages = Pages(await client(timeout=15), namespace, options.driver, node.name if node else "", identity, election)
    # Thousands of nodes each have a journal, and nobody else writes to it.
    journal = Journal(pages, events, election, refresh_seconds=600 if node else 30)
    capacity = None
    if settings.enable_capacity:
        own = await client(settings.kube_api_capacity_qps, settings.kube_api_capacity_burst)
        capacity = _publisher(settings, own, driver, informers, options)

    def space_changed(class_name: str, segments: Sequence[Segment]) -> None:
        if capacity:
            capacity.refresh(class_name, segments)

    retry_policy = RetryPolicy(settings.worker_threads, settings.retry_interval_start, settings.retry_interval_max)
    context = Context(
        main, driver, events, informers, journal, options, settings.policy, retry_policy, identity, space_changed
    )
    protection = Protection(context, settings.cloning_protection_threads, settings.snapshot_orphan_sweep_interval)
    node_election = None
    if node and settings.node_deployment_immediate_binding:
        node_election = NodeElection(
            context, node, ElectionDelays(settings.node_deployment_base_delay, settings.node_deployment_max_delay)
        )
    return Work(Service(context, pages, protection, node_election), events, informers, capacity)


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
    settings: Settings, client: Client, driver: Driver, informers: Informers, options: RequestOptions
) -> publisher.Publisher:
    chosen = publisher.CapacityOptions(
        namespace=os.environ.get("NAMESPACE") or own_namespace(),
        pod_name=os.environ.get("POD_NAME", ""),
        node_name=informers.own_node.name if informers.own_node else "",
        owner_level=settings.capacity_ownerref_level,
        threads=settings.capacity_threads,
        poll_interval=settings.capacity_poll_interval,
        for_immediate=settings.capacity_for_immediate_binding,
        first_delay=settings.retry_interval_start,
        longest_delay=settings.retry_interval_max,
    )
    # A node's own capacity must never be published as that of all nodes, whatever the driver's capabilities.
    located = options.topology or (informers.own_node and informers.own_node.topology)
    made = publisher.Publisher(client, driver, informers.classes, informers.index if located else None, chosen)
    informers.node_listeners.append(lambda *_: made.nodes_changed())
    return made
