"""Keeps the webhook's Secret and its MutatingWebhookConfiguration current. Every replica does; conflicts decide.

The certificate is for the hosts in the configuration's `clientConfig`. On renewal, its new authority joins the caBundle
beside the old one, and only then is it served. A damaged Secret and an overwritten caBundle are repaired at once.
"""

import asyncio
import base64
import json
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec import Raw

from provisioner.kube.api.resources import SECRETS, Resource
from provisioner.kube.api.types import Object
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError, Conflict
from provisioner.kube.informer import Informer
from provisioner.labelling.webhook.certificates import Issue, issue
from provisioner.labelling.webhook.tls import ServerTls
from provisioner.topology.intree import plugin_for

log = logging.getLogger(__name__)
CONFIGURATIONS = Resource(
    "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"
)
SERVED_DRIVERS = "csi-provisioner/served-drivers"
_SOURCE_FIELDS = {
    "kubernetes.io/aws-ebs": "awsElasticBlockStore",
    "kubernetes.io/azure-disk": "azureDisk",
    "kubernetes.io/azure-file": "azureFile",
    "kubernetes.io/cinder": "cinder",
    "kubernetes.io/gce-pd": "gcePersistentDisk",
    "kubernetes.io/portworx-volume": "portworxVolume",
    "kubernetes.io/vsphere-volume": "vsphereVolume",
}
_RETRY_SECONDS = 2
_RESYNC_SECONDS = 300
_PAUSE_SECONDS = 0.2  # So that a fight with another writer stays slow.
_SETTLE_SECONDS = 60


class _Applied(Resource):
    """Server-side apply is the one way to create an object that RBAC can limit to a name."""

    def path(self, name: str = "", namespace: str = "") -> str:
        return f"{super().path(name, namespace)}?fieldManager=csi-provisioner"


class OwnCertificate(NamedTuple):
    tls: ServerTls
    namespace: str
    lifetime: timedelta


def served_condition(drivers: Collection[str]) -> str:
    """CEL that holds for the PVs of these drivers, and of the in-tree plugins that they replace."""
    plugins = filter(None, map(plugin_for, sorted(drivers)))
    in_tree = " || ".join(f"has(object.spec.{_SOURCE_FIELDS[plugin.name]})" for plugin in plugins)
    return f"has(object.spec.csi) ? object.spec.csi.driver in {json.dumps(sorted(drivers))} : {in_tree or 'false'}"


def _hosts(configuration: Json) -> set[str]:
    hosts = set()
    for webhook in configuration.get("webhooks", ()):
        target = webhook["clientConfig"]
        service = target.get("service")
        hosts.add(f"{service['name']}.{service['namespace']}.svc" if service else urlsplit(target["url"]).hostname)
    return {host for host in hosts if host}


class WebhookRegistration:
    """The Secret and the configuration are both called `name`. Without `own`, certificates are not our business."""

    def __init__(
        self, client: Client, name: str, drivers: Callable[[], Collection[str] | None], own: OwnCertificate | None
    ) -> None:
        self._client = client
        self._name = name
        self._drivers = drivers
        self._own = own
        self._wake = asyncio.Event()
        self._served: Issue | None = None
        self._published: tuple[Issue, float] | None = None
        self._complaint = ""

    def refresh(self, *_: object) -> None:
        self._wake.set()

    async def run(self) -> None:
        watched = [(CONFIGURATIONS, ""), *([(SECRETS, self._own.namespace)] if self._own else [])]
        named = {"fieldSelector": f"metadata.name={self._name}"}
        async with asyncio.TaskGroup() as tasks:
            for resource, namespace in watched:
                informer = Informer(
                    self._client, resource, Object, lambda o: o.metadata.resource_version, namespace, named
                )
                informer.listeners.append(self.refresh)
                tasks.create_task(informer.run())
            while True:
                self._wake.clear()
                try:
                    delay = await self._reconcile()
                except Conflict:  # Another replica was first.
                    delay = 0
                except ApiError as error:
                    self._complain(str(error))
                    delay = _RETRY_SECONDS
                await asyncio.sleep(_PAUSE_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), min(max(delay - _PAUSE_SECONDS, 0), _RESYNC_SECONDS))

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            log.warning("%s", text)
        self._complaint = text

    async def _reconcile(self) -> float:
        """Returns the seconds until it has to run again."""
        configuration = await self._client.get(CONFIGURATIONS, Json, self._name)
        if configuration is None:
            self._complain(f"No PV reaches the webhook: there is no MutatingWebhookConfiguration {self._name} yet.")
        stored = await self._stored(self._own, _hosts(configuration or {})) if self._own else None
        if configuration and self._amend(configuration, stored):
            await self._client.update(CONFIGURATIONS, Raw, configuration)
            log.info("Updated the MutatingWebhookConfiguration %s", self._name)
        return self._switch(self._own, stored, _hosts(configuration or {})) if self._own and stored else _RESYNC_SECONDS

    async def _stored(self, own: OwnCertificate, hosts: set[str]) -> Issue:
        """The certificate in the Secret, after renewing it if need be."""
        while (secret := await self._client.get(SECRETS, Json, self._name, own.namespace)) is None:
            empty = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self._name}}
            await self._client.patch(
                _Applied(*SECRETS), self._name, empty, own.namespace, "application/apply-patch+yaml"
            )
        data = secret.get("data") or {}
        now = datetime.now(UTC)
        stored = Issue.read({field: base64.b64decode(value) for field, value in data.items()})
        if stored and stored.covers(hosts) and now < stored.renewal:
            return stored
        hosts = hosts | {f"{self._name}.{own.namespace}.svc", "localhost", "127.0.0.1"}
        made = issue(hosts, now, own.lifetime, filter(None, (self._served, stored)))
        secret["data"] = data | {field: base64.b64encode(value).decode() for field, value in made.data.items()}
        await self._client.update(SECRETS, Raw, secret)
        log.info("Made a certificate that is valid until %s", made.certificate.not_valid_after_utc)
        return made

    def _amend(self, configuration: Json, stored: Issue | None) -> bool:
        before = json.dumps(configuration)
        drivers = self._drivers()
        for webhook in configuration.get("webhooks", ()):
            if stored:
                webhook["clientConfig"]["caBundle"] = base64.b64encode(stored.bundle).decode()
            for condition in webhook.get("matchConditions", ()):
                if drivers and condition["name"] == SERVED_DRIVERS:
                    condition["expression"] = served_condition(drivers)
        return json.dumps(configuration) != before

    def _switch(self, own: OwnCertificate, stored: Issue, hosts: set[str]) -> float:
        """API servers need a moment to see a new caBundle, so a certificate that still works stays for a while."""
        now = datetime.now(UTC)
        served = self._served
        if self._published is None or self._published[0] != stored:
            self._published = stored, time.monotonic()
        if served != stored:
            if served and served.authorities[0] in stored.authorities and served.covers(hosts):
                left = (served.certificate.not_valid_after_utc - now).total_seconds()
                settle = min(_SETTLE_SECONDS, own.lifetime.total_seconds() / 6)
                if (wait := min(self._published[1] + settle - time.monotonic(), left - _RETRY_SECONDS)) > 0:
                    return wait
            own.tls.use(stored.chain, stored.key)
            self._served = stored
        return (stored.renewal - now).total_seconds()
