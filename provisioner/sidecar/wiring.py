"""Builds the working parts of a sidecar from its settings."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack

from msgspec import Struct
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.config import Config, own_namespace
from provisioner.kube.election import Election
from provisioner.kube.events import Recorder
from provisioner.sidecar.capacity import publisher
from provisioner.sidecar.claims.node_election import ElectionDelays, NodeElection
from provisioner.sidecar.claims.protection import SourceFinalizerController
from provisioner.sidecar.context import Context, RetryPolicy
from provisioner.sidecar.informers import Informers, OwnNode
from provisioner.sidecar.journal.journal import Journal
from provisioner.sidecar.journal.options import JournalOptions, Timing
from provisioner.sidecar.service import Service
from provisioner.sidecar.settings import Settings, request_options
from provisioner.topology.segments import Segment
from provisioner.volumes.options import RequestOptions

log = logging.getLogger(__name__)
_MAIN_CONNECTIONS = 16
_JOURNAL_TIMEOUT_SECONDS = 15
_NODE_IDLE_REFRESH_SECONDS = 600  # Thousands of nodes each have a journal, and most of them are empty.


class Clients(Struct, frozen=True):
    """Each kind of traffic has its own client, so that none queues behind another."""

    main: Client
    events: Client
    journal: Client
    capacity: Client | None = None  # None if no capacity is published.


class Process(Struct, frozen=True):
    """Which sidecar this is, and where it runs."""

    identity: str
    namespace: str  # The journal's.
    hostname: str = ""
    own_node: OwnNode | None = None  # In per-node mode.
    pod_namespace: str = ""
    pod_name: str = ""


class Work(Struct, frozen=True):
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
    """Opens the clients and reads the environment, and then builds. `namespace` is the journal's."""

    async def client(qps: float = 0, burst: int = 1, connections: int = 8, timeout: float = 65) -> Client:
        fence = election.guard if election else None
        return await resources.enter_async_context(Client(cluster, qps, burst, connections, timeout, fence=fence))

    capacity = None
    if settings.enable_capacity:
        capacity = await client(settings.kube_api_capacity_qps, settings.kube_api_capacity_burst)
    clients = Clients(
        main=await client(settings.kube_api_qps, settings.kube_api_burst, connections=_MAIN_CONNECTIONS),
        events=await client(settings.kube_api_qps, settings.kube_api_burst),
        journal=await client(timeout=_JOURNAL_TIMEOUT_SECONDS),
        capacity=capacity,
    )
    process = Process(
        identity=identity,
        namespace=namespace,
        hostname=socket.gethostname(),
        own_node=await own_node(driver) if settings.node_deployment else None,
        pod_namespace=os.environ.get("NAMESPACE") or own_namespace(),
        pod_name=os.environ.get("POD_NAME", ""),
    )
    return build(settings, clients, driver, process, election)


def build(settings: Settings, clients: Clients, driver: Driver, process: Process, election: Election | None) -> Work:
    """Does no I/O and reads no environment. Call it in the event loop that will run the work."""
    options = request_options(settings, driver.identity.name, driver.identity.capabilities)
    events = Recorder(clients.events, f"{options.driver}_{process.hostname}")
    informers = Informers(clients.main, options, process.own_node)
    capacity = None
    if clients.capacity:
        capacity = _publisher(settings, clients.capacity, driver, informers, options, process)

    def space_changed(class_name: str, segments: Sequence[Segment]) -> None:
        if capacity:
            capacity.refresh(class_name, segments)

    context = Context(
        client=clients.main,
        driver=driver,
        events=events,
        informers=informers,
        journal=Journal(clients.journal, events, _journal_options(settings, options.driver, process), election),
        options=options,
        policy=settings.policy,
        retry_policy=RetryPolicy(settings.worker_threads, settings.retry_interval_start, settings.retry_interval_max),
        identity=process.identity,
        space_changed=space_changed,
    )
    protection = SourceFinalizerController(
        context, settings.cloning_protection_threads, settings.snapshot_orphan_sweep_interval
    )
    node_election = None
    if process.own_node and settings.node_deployment_immediate_binding:
        delays = ElectionDelays(settings.node_deployment_base_delay, settings.node_deployment_max_delay)
        node_election = NodeElection(context, process.own_node, delays)
    return Work(Service(context, protection, node_election), events, informers, capacity)


async def own_node(driver: Driver) -> OwnNode:
    """Asks NodeGetInfo until the driver answers."""

    def may_pass(failure: BaseException) -> bool:
        return isinstance(failure, CallFailed) and failure.code != "UNIMPLEMENTED"

    def complain(state: RetryCallState) -> None:
        log.warning("%s", state.outcome and state.outcome.exception())

    retrying = AsyncRetrying(retry=retry_if_exception(may_pass), wait=wait_exponential(0.2, 5), before_sleep=complain)
    try:
        info: pb.NodeGetInfoResponse = await retrying(
            driver.call, "NodeGetInfo", pb.NodeGetInfoRequest(), pb.NodeGetInfoResponse
        )
    except CallFailed as failure:
        raise UsageError(f"--node-deployment needs the driver's Node service on its socket: {failure}") from None
    return OwnNode(os.environ["NODE_NAME"], dict(info.accessible_topology.segments))


def _journal_options(settings: Settings, driver: str, process: Process) -> JournalOptions:
    return JournalOptions(
        namespace=process.namespace,
        driver=driver,
        identity=process.identity,
        node=process.own_node.name if process.own_node else "",
        labels=settings.leader_election_labels,
        required=settings.journal == "required",
        timing=Timing(idle_refresh=_NODE_IDLE_REFRESH_SECONDS) if process.own_node else Timing(),
    )


def _publisher(
    settings: Settings, client: Client, driver: Driver, informers: Informers, options: RequestOptions, process: Process
) -> publisher.Publisher:
    chosen = publisher.CapacityOptions(
        namespace=process.pod_namespace,
        pod_name=process.pod_name,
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
