"""Turns the settings into the parts that `run` starts."""

import logging
import random
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from provisioner import metrics
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.channel import Channel
from provisioner.csi.connection import Driver, ReadOnlyDriver
from provisioner.csi.errors import CallFailed
from provisioner.errors import UsageError
from provisioner.kube.client import WATCH_SILENCE_SECONDS, Client, ReadOnlyClient
from provisioner.kube.clock import Clock
from provisioner.kube.config import Config
from provisioner.kube.election import Election
from provisioner.kube.events import Recorder
from provisioner.kube.transport import Transport
from provisioner.sidecar.capacity.publisher import CapacityOptions, Publisher
from provisioner.sidecar.claims.node_election import ElectionDelays, NodeElection
from provisioner.sidecar.context import Context, RetryPolicy
from provisioner.sidecar.informers import Informers, OwnNode
from provisioner.sidecar.journal.journal import Journal
from provisioner.sidecar.journal.options import JournalOptions, Timing
from provisioner.sidecar.process import Process
from provisioner.sidecar.settings import Settings
from provisioner.topology.segments import Segment
from provisioner.volumes.options import RequestOptions

log = logging.getLogger(__name__)
_MAIN_CONNECTIONS = 16
_JOURNAL_TIMEOUT_SECONDS = 15
_NODE_IDLE_REFRESH_SECONDS = 600  # Thousands of nodes each have a journal, and most of them are empty.


class ApiServer(NamedTuple):
    config: Config
    new_transport: Callable[[Config, float, float], Transport] = Transport


class Clients(NamedTuple):
    """Each kind of traffic has its own client, so that none queues behind another."""

    election: Client
    main: Client
    events: Client
    journal: Client
    capacity: Client


def open_clients(settings: Settings, api: ApiServer, resources: AsyncExitStack) -> Clients:
    """Those of a dry run cannot write."""
    kind = ReadOnlyClient if settings.dry_run else Client

    def client(qps: float = 0, burst: int = 1, connections: int = 8, timeout: float = 65) -> Client:
        transport = api.new_transport(api.config, timeout, WATCH_SILENCE_SECONDS)
        resources.push_async_callback(transport.close)
        return kind(api.config, qps, burst, connections, transport=transport)

    return Clients(
        election=client(),
        main=client(settings.kube_api_qps, settings.kube_api_burst, connections=_MAIN_CONNECTIONS),
        events=client(settings.kube_api_qps, settings.kube_api_burst),
        journal=client(timeout=_JOURNAL_TIMEOUT_SECONDS),
        capacity=client(settings.kube_api_capacity_qps, settings.kube_api_capacity_burst),
    )


def open_driver(settings: Settings, channel: Channel, resources: AsyncExitStack) -> Driver:
    """That of a dry run sends no call that changes anything."""
    kind = ReadOnlyDriver if settings.dry_run else Driver
    resources.push_async_callback(channel.close)
    return kind(settings.csi_address, settings.timeout, channel=channel)


def fence(election: Election, clients: Clients, driver: Driver) -> None:
    """The election's own client decides the fence, and so cannot be behind it."""
    driver.fence = election.guard
    for client in clients:
        if client is not clients.election:
            client.fence = election.guard


async def own_node(driver: Driver, name: str) -> OwnNode:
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
    return OwnNode(name, dict(info.accessible_topology.segments))


def journal_options(settings: Settings, process: Process, driver: str, namespace: str, clock: Clock) -> JournalOptions:
    node = process.node_name if settings.node_deployment else ""
    # This names the run in its pages and in its PVs, in the Go sidecar's form.
    identity = f"{int(clock.unix() * 1000)}-{random.randrange(10_000)}-{driver}"
    return JournalOptions(
        namespace=namespace,
        driver=driver,
        identity=f"{identity}-{node}" if node else identity,
        node=node,
        labels=settings.leader_election_labels,
        required=settings.journal == "required",
        timing=Timing(idle_refresh=_NODE_IDLE_REFRESH_SECONDS) if node else Timing(),
    )


def capacity_publisher(
    settings: Settings,
    process: Process,
    clients: Clients,
    driver: Driver,
    informers: Informers,
    options: RequestOptions,
) -> Publisher | None:
    if not settings.enable_capacity:
        return None
    chosen = CapacityOptions(
        namespace=process.capacity_namespace,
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
    publisher = Publisher(clients.capacity, driver, informers.classes, informers.index if located else None, chosen)
    informers.node_listeners.append(lambda *_: publisher.nodes_changed())
    return publisher


def context(
    settings: Settings,
    process: Process,
    clients: Clients,
    driver: Driver,
    informers: Informers,
    options: RequestOptions,
    journal: JournalOptions,
    election: Election | None,
    capacity: Publisher | None,
) -> Context:
    def space_changed(class_name: str, segments: Sequence[Segment]) -> None:
        if capacity:
            capacity.refresh(class_name, segments)

    def count_volumes_with_vendor_keys() -> int:
        vendor_keys = settings.policy.rules(options.driver).keys()
        return sum(not record.affinity_keys.isdisjoint(vendor_keys) for record in informers.volumes.items.values())

    metrics.WITH_VENDOR_KEYS.set_function(count_volumes_with_vendor_keys)
    events = Recorder(clients.events, f"{options.driver}_{process.hostname}")
    return Context(
        client=clients.main,
        driver=driver,
        events=events,
        informers=informers,
        journal=Journal(clients.journal, events, journal, election),
        options=options,
        policy=settings.policy,
        retry_policy=RetryPolicy(settings.worker_threads, settings.retry_interval_start, settings.retry_interval_max),
        identity=journal.identity,
        space_changed=space_changed,
    )


def node_election(settings: Settings, context: Context) -> NodeElection | None:
    own_node = context.informers.own_node
    if own_node is None or not settings.node_deployment_immediate_binding:
        return None
    delays = ElectionDelays(settings.node_deployment_base_delay, settings.node_deployment_max_delay)
    return NodeElection(context, own_node, delays)
