"""Puts the webhook's parts together, and runs them."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from provisioner.csi.connection import ReadOnlyDriver
from provisioner.errors import UsageError
from provisioner.kube import config
from provisioner.kube.api.resources import NAMESPACES, SECRETS
from provisioner.kube.api.types import Object
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError, Forbidden
from provisioner.labelling import providers
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.webhook import server
from provisioner.labelling.webhook.admission import Admission
from provisioner.labelling.webhook.csi_disks import CsiDisks
from provisioner.labelling.webhook.registration import OwnCertificate, WebhookRegistration
from provisioner.labelling.webhook.tls import CertificateFiles, ServerTls
from provisioner.topology.policy import Policy, check_policy

SHIPPED = "csi-provisioner-webhook"  # The name of everything in deploy/webhook, its namespace included.


@dataclass(frozen=True)
class WebhookSettings:
    host: str
    port: int
    timeout: float
    name: str
    namespace: str
    csi_addresses: Sequence[str]
    provider_names: Sequence[str]
    certificate_lifetime: timedelta
    certificate_files: tuple[Path, Path] | None  # The operator's own certificate and key.
    policy: Policy


async def serve(settings: WebhookSettings, cluster: config.Config) -> None:
    """Runs until it is cancelled."""
    tls = ServerTls()
    files = CertificateFiles(tls, *settings.certificate_files) if settings.certificate_files else None
    plug_ins = providers.load(settings.provider_names)
    if not plug_ins and not settings.csi_addresses:
        raise UsageError("Nothing can say where a disk is. Give --csi-address, or set AWS_REGION for EC2.")

    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(cluster, fence=None))
        indexes = Indexes()
        informers = indexes.informers(client)
        sockets = []
        for address in settings.csi_addresses:
            connection = await stack.enter_async_context(ReadOnlyDriver(address, settings.timeout))
            sockets.append(CsiDisks(connection, address, indexes.zones))
        admission = Admission(sockets, plug_ins, indexes, informers, settings.policy)
        own_certificate = None
        if files is None:
            namespace = settings.namespace or await _secrets_namespace(client, settings.name, cluster)
            own_certificate = OwnCertificate(tls, namespace, settings.certificate_lifetime)
        registration = WebhookRegistration(client, settings.name, admission.drivers, own_certificate)

        def drivers_changed(*_: object) -> None:
            drivers = admission.drivers() or set()
            if len(drivers) == 1:  # With several, a value map may be meant for another.
                check_policy(settings.policy, *drivers)
            registration.refresh()

        drivers_changed()
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for informer in informers:
            tasks.create_task(informer.run())
        tasks.create_task(registration.run())
        if files:
            tasks.create_task(files.run())
        for socket in sockets:
            tasks.create_task(socket.run(drivers_changed))
        await tls.loaded.wait()
        application = server.application(admission, settings.timeout, admission.ready)
        async with server.serving(application, settings.host, settings.port, tls.context):
            await asyncio.Event().wait()


async def _secrets_namespace(client: Client, name: str, cluster: config.Config) -> str:
    """Outside a pod it joins the shipped installation, if there is one: two Secrets would fight over one caBundle."""
    if own := config.own_namespace(SHIPPED if cluster.namespace == SHIPPED else ""):
        return own
    return SHIPPED if await _is_installed(client, name) else cluster.namespace or "default"


async def _is_installed(client: Client, name: str) -> bool:
    """An outage must not decide it, so only a refusal leads to the second question."""
    try:
        return await client.get(NAMESPACES, Object, SHIPPED) is not None
    except Forbidden:
        pass
    try:  # The shipped account can read no namespace, but it may ask for its Secret.
        await client.get(SECRETS, Object, name, SHIPPED)
    except ApiError:
        return False
    return True
