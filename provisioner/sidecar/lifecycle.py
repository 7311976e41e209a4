"""The sidecar's life: wait for the driver, wait to lead, work, and stop."""

import asyncio
import logging
import os
import random
import signal
import socket
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any

from prometheus_client import generate_latest

from provisioner import __version__, metrics
from provisioner.csi.connection import Driver
from provisioner.kube.api.names import lease_name
from provisioner.kube.client import Client
from provisioner.kube.config import Config, own_namespace
from provisioner.kube.election import Election, ElectionConfig, LeadershipLost
from provisioner.kube.errors import ApiError
from provisioner.sidecar import endpoint
from provisioner.sidecar.settings import Settings
from provisioner.sidecar.wiring import Work, assemble
from provisioner.topology.intree import plugin_for
from provisioner.topology.policy import check_policy

log = logging.getLogger(__name__)
# Together less than the 30 s that a pod gets by default.
FINISH_SECONDS = 20
FAREWELL_SECONDS = 2


async def run(settings: Settings, cluster: Config, listener: socket.socket | None) -> int:
    sidecar = _Sidecar(settings, cluster)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, sidecar.stopping.set)
    log.info("csi-provisioner %s", __version__)
    async with sidecar.resources:
        serving = [endpoint.serve(listener, sidecar.routes())] if listener else []
        status: int = await _first(sidecar.live(), sidecar.stop(), *serving)
        if status == 0:
            await sidecar.let_go()
    return status


async def _first(*parts: Coroutine[Any, Any, Any]) -> Any:
    """The result of the part that ends first, once all the others are cancelled."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    ended = done.pop()
    return 1 if ended.cancelled() else ended.result()


class _Sidecar:
    def __init__(self, settings: Settings, cluster: Config) -> None:
        self._settings, self._cluster = settings, cluster
        self.stopping = asyncio.Event()
        self.resources = AsyncExitStack()
        self._election: Election | None = None
        self._work: Work | None = None
        self._call_metrics: metrics.CallMetrics | None = None

    def _fence(self) -> None:
        """With leader election, no call reaches the driver before the election is won, or after it is lost."""
        if self._election:
            self._election.guard()
        elif self._settings.leader_election:
            raise LeadershipLost

    def _observe(self, method: str, code: str, seconds: float, migrated: bool) -> None:
        """The metric's labels depend on the driver's name, so the calls that ask for the name are not counted."""
        if self._call_metrics:
            self._call_metrics.observe(method, code, seconds, migrated)

    def routes(self) -> dict[str, endpoint.Route]:
        def renewing() -> tuple[int, bytes]:
            healthy = self._election is None or self._election.healthy
            return (200, b"ok") if healthy else (500, b"The leader has stopped renewing its Lease")

        return {
            "/healthz": lambda: (200, b"ok"),
            "/healthz/leader-election": renewing,
            self._settings.metrics_path: lambda: (200, generate_latest()),
        }

    async def live(self) -> int:
        settings = self._settings
        driver = Driver(settings.csi_address, settings.timeout, fence=self._fence, observe=self._observe)
        await self.resources.enter_async_context(driver)
        name = (await driver.connect()).name
        self._call_metrics = metrics.CallMetrics(name, migrates=plugin_for(name) is not None)
        log.info("Connected to the driver %s at %s", name, settings.csi_address)
        check_policy(settings.policy, name)
        status: int = await _first(self._lead(driver), driver.supervise())
        return status

    async def stop(self) -> int:
        await self.stopping.wait()
        log.info("Stopping")
        if self._work:
            try:
                await asyncio.wait_for(self._work.service.finish(), FINISH_SECONDS)
            except TimeoutError:
                log.warning("Leaving the calls that are still in flight to the next run")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._work.events.flush(), FAREWELL_SECONDS)
        return 0

    async def let_go(self) -> None:
        """Only after all work has stopped."""
        if self._election and self._election.leading and self._settings.gates["ReleaseLeaderElectionOnExit"]:
            try:
                await asyncio.wait_for(self._election.release(), FAREWELL_SECONDS)
            except (ApiError, TimeoutError) as error:
                log.warning("The Lease is left to expire: %s", error or "no answer in time")

    async def _lead(self, driver: Driver) -> int:
        settings, name = self._settings, driver.identity.name
        node = os.environ["NODE_NAME"] if settings.node_deployment else ""
        identity = "-".join(filter(None, (str(int(time.time() * 1000)), str(random.randrange(10_000)), name, node)))
        namespace = settings.leader_election_namespace or own_namespace(self._cluster.namespace or "default")
        if settings.leader_election:
            self._election = await self._elect(namespace, name, identity)
        work = await assemble(settings, self._cluster, driver, identity, namespace, self._election, self.resources)
        if self.stopping.is_set():
            await asyncio.Future()
        self._work = work
        await _first(work.run(), *([self._election.hold()] if self._election else []))
        log.error("Lost the Lease %s/%s: all work has stopped", namespace, lease_name(name))
        return 1

    async def _elect(self, namespace: str, driver_name: str, identity: str) -> Election:
        settings, name = self._settings, lease_name(driver_name)
        terms = ElectionConfig(
            namespace,
            name,
            identity,
            settings.leader_election_lease_duration,
            settings.leader_election_renew_deadline,
            settings.leader_election_retry_period,
            settings.leader_election_labels,
        )
        client = await self.resources.enter_async_context(Client(self._cluster, connections=2, fence=None))
        election = Election(client, terms)
        metrics.LEADER.labels(name).set_function(lambda: election.leading)
        await election.acquire()
        return election
