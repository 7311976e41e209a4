"""The sidecar's life: wait for the driver, wait to lead, work, and stop."""

import asyncio
import logging
import os
import random
import socket
import time
from contextlib import AsyncExitStack, suppress

from provisioner import metrics
from provisioner.csi.connection import Driver
from provisioner.kube.api.names import lease_name
from provisioner.kube.client import Client
from provisioner.kube.config import Config
from provisioner.kube.election import Election, LeadershipLost
from provisioner.kube.errors import ApiError
from provisioner.sidecar.base import BaseSidecar
from provisioner.sidecar.candidate import candidate
from provisioner.sidecar.leadership import Leadership, journal_namespace, lease_namespaces
from provisioner.sidecar.settings import Settings
from provisioner.sidecar.wiring import Work, assemble

log = logging.getLogger(__name__)
# Together less than the 30 s that a pod gets by default.
FINISH_SECONDS = 20
FAREWELL_SECONDS = 2


async def run(settings: Settings, cluster: Config, listener: socket.socket | None) -> int:
    """Returns the exit status: 0 after a signal, and 1 after losing the Lease."""
    async with AsyncExitStack() as resources:
        return await Sidecar(settings, cluster, resources).run(listener)


class Sidecar(BaseSidecar):
    def __init__(self, settings: Settings, cluster: Config, resources: AsyncExitStack) -> None:
        super().__init__(settings, cluster, resources)
        self._leadership: Leadership | None = None
        self._running: Work | None = None

    def _new_driver(self) -> Driver:
        return Driver(self._settings.csi_address, self._settings.timeout, fence=self._fence, observe=self._observe)

    def _new_client(self) -> Client:
        """The election's, which decides the fence and so cannot be behind it."""
        return Client(self._cluster, fence=None)

    def _fence(self) -> None:
        """With leader election, no call reaches the driver before the election is won, or after it is lost."""
        if self._leadership:
            self._leadership.guard()
        elif self._settings.leader_election:
            raise LeadershipLost

    def _reasons_not_ready(self) -> list[str]:
        return [*super()._reasons_not_ready(), self._leadership.trouble if self._leadership else ""]

    def _renews(self) -> bool:
        return self._leadership is None or self._leadership.healthy

    async def _work(self) -> None:
        if not self._settings.leader_election:
            await self._provision(None)
            return
        lease = lease_name(self._driver.identity.name)
        namespaces = lease_namespaces(self._settings, self._cluster)
        we = self._resources.enter_context(candidate(lease))
        leadership = self._leadership = Leadership(self._own_client, self._settings, lease, namespaces, we)
        metrics.LEADER.labels(lease).set_function(lambda: leadership.leading)
        await leadership.run(self._provision)

    async def _provision(self, election: Election | None) -> None:
        settings = self._settings
        namespace = election.config.namespace if election else journal_namespace(settings, self._cluster)
        identity = self._provisioner_identity()
        work = await assemble(settings, self._cluster, self._driver, identity, namespace, election, self._resources)
        if self._stopping.is_set():
            await asyncio.Future()
        self._running = work
        await work.run()

    def _provisioner_identity(self) -> str:
        """Names this run in the PVs that it writes, in the Go sidecar's form."""
        identity = f"{int(time.time() * 1000)}-{random.randrange(10_000)}-{self._driver.identity.name}"
        return f"{identity}-{os.environ['NODE_NAME']}" if self._settings.node_deployment else identity

    async def _finish_work(self) -> None:
        if self._running is None:
            return
        try:
            await asyncio.wait_for(self._running.service.finish(), FINISH_SECONDS)
        except TimeoutError:
            log.warning("Leaving the calls that are still in flight to the next run")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._running.events.flush(), FAREWELL_SECONDS)

    async def _after_work(self) -> None:
        if self._leadership:
            try:
                await asyncio.wait_for(self._leadership.step_down(), FAREWELL_SECONDS)
            except (ApiError, TimeoutError) as error:
                log.warning("The Lease is left to expire: %s", str(error) or "no answer in time")
