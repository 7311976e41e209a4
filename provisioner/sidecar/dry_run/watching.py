"""The work of a dry run."""

import asyncio
import logging

from provisioner.kube.client import Client
from provisioner.sidecar.dry_run.access import check_permissions, needs
from provisioner.sidecar.dry_run.claims import ClaimReporter
from provisioner.sidecar.dry_run.volumes import VolumeReporter
from provisioner.sidecar.health import Health
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.process import Process
from provisioner.sidecar.settings import Settings
from provisioner.volumes.options import RequestOptions

log = logging.getLogger(__name__)


async def watch(
    settings: Settings, process: Process, client: Client, informers: Informers, options: RequestOptions, health: Health
) -> None:
    """Reports until it is cancelled."""
    health.trouble = "The cluster has not been listed yet"
    claims = ClaimReporter(client, informers, options, settings)
    volumes = VolumeReporter(informers)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(informers.run())
        tasks.create_task(check_permissions(client, list(needs(settings, options, process))))
        await informers.synced()
        tasks.create_task(claims.queue.run())
        if not informers.attachments_known:
            await informers.attachments.synced.wait()
        volumes.start()
        health.trouble = ""
        log.info("This is a dry run: it watches the other sidecar, takes no Lease and changes nothing")
