"""The life of a dry run."""

import asyncio
import logging
import socket
from contextlib import AsyncExitStack

from provisioner.csi.connection import ReadOnlyDriver
from provisioner.kube.client import ReadOnlyClient
from provisioner.kube.config import Config
from provisioner.sidecar.base import BaseSidecar
from provisioner.sidecar.dry_run.access import check_permissions, needs
from provisioner.sidecar.dry_run.claims import ClaimReporter
from provisioner.sidecar.dry_run.volumes import VolumeReporter
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.leadership import journal_namespace
from provisioner.sidecar.settings import Settings, request_options
from provisioner.sidecar.wiring import own_node

log = logging.getLogger(__name__)


async def run(settings: Settings, cluster: Config, listener: socket.socket | None) -> int:
    async with AsyncExitStack() as resources:
        return await DryRun(settings, cluster, resources).run(listener)


class DryRun(BaseSidecar):
    def __init__(self, settings: Settings, cluster: Config, resources: AsyncExitStack) -> None:
        super().__init__(settings, cluster, resources)
        self._watching = False

    def _new_driver(self) -> ReadOnlyDriver:
        return ReadOnlyDriver(self._settings.csi_address, self._settings.timeout, observe=self._observe)

    def _new_client(self) -> ReadOnlyClient:
        return ReadOnlyClient(self._cluster, self._settings.kube_api_qps, self._settings.kube_api_burst)

    def _reasons_not_ready(self) -> list[str]:
        return [*super()._reasons_not_ready(), "" if self._watching else "The cluster has not been listed yet"]

    async def _work(self) -> None:
        settings = self._settings
        client = self._own_client
        options = request_options(settings, self._driver.identity.name, self._driver.identity.capabilities)
        informers = Informers(client, options, await own_node(self._driver) if settings.node_deployment else None)
        claims = ClaimReporter(client, informers, options, settings)
        volumes = VolumeReporter(informers)
        wanted = list(needs(settings, options, journal_namespace(settings, self._cluster)))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(informers.run())
            tasks.create_task(check_permissions(client, wanted))
            await informers.synced()
            tasks.create_task(claims.queue.run())
            if not informers.attachments_known:
                await informers.attachments.synced.wait()
            volumes.start()
            self._watching = True
            log.info("This is a dry run: it watches the other sidecar, takes no Lease and changes nothing")

    async def _finish_work(self) -> None:
        """A dry run has nothing in flight that matters."""

    async def _after_work(self) -> None:
        """It holds no Lease."""
