"""Starts provisioning, deletion and the protection of sources in the one order that is safe, and stops them."""

import asyncio
from contextlib import suppress

from provisioner import metrics
from provisioner.kube.errors import Forbidden
from provisioner.sidecar.claims.advice import with_pointer
from provisioner.sidecar.claims.node_election import NodeElection
from provisioner.sidecar.claims.protection import SourceFinalizerController
from provisioner.sidecar.claims.reconcile import ClaimController
from provisioner.sidecar.context import Context
from provisioner.sidecar.deletion import VolumeController

_TELL_SECONDS = 1


class Service:
    def __init__(
        self, context: Context, protection: SourceFinalizerController, node_election: NodeElection | None
    ) -> None:
        self._context = context
        self._protection = protection
        self._queues = (
            ClaimController(context, protection, node_election).queue,
            VolumeController(context).queue,
            protection.queue,
        )
        metrics.WITH_VENDOR_KEYS.set_function(self._count_volumes_with_vendor_keys)

    async def run(self) -> None:
        """Nothing is made or deleted until the journal is read and the caches have synced."""
        context = self._context
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(context.informers.run())
            # The caches come first: an API server that is starting refuses everyone, and would pass for one that
            # grants no Leases.
            await self._wait_for_caches()
            await context.journal.open()
            tasks.create_task(context.journal.run())
            for queue in self._queues:
                tasks.create_task(queue.run())
            tasks.create_task(self._protection.sweep_forever())

    async def finish(self) -> None:
        """Starts nothing new, and returns when the work in hand is done and its entries are removed."""
        await asyncio.gather(*(queue.drain() for queue in self._queues))
        await self._context.journal.flush()

    def _count_volumes_with_vendor_keys(self) -> int:
        context = self._context
        vendor_keys = context.policy.rules(context.options.driver).keys()
        return sum(
            not record.affinity_keys.isdisjoint(vendor_keys) for record in context.informers.volumes.items.values()
        )

    async def _wait_for_caches(self) -> None:
        informers = self._context.informers
        told: dict[str, str] = {}
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TELL_SECONDS):
                    return await informers.synced()
            missing = [
                f"{cache.trouble.verb} {cache.trouble.resource.qualified}"
                for cache in informers.caches
                if isinstance(cache.trouble, Forbidden) and not cache.synced.is_set()
            ]
            if not missing:
                continue
            message = (
                f"The sidecar of {self._context.options.driver} cannot start: it has no permission to "
                f"{', or to '.join(missing)}. Grant get, list and watch in its ClusterRole."
            )
            for uid, claim in informers.pending.items():
                if told.get(uid) != message:
                    told[uid] = message
                    about = claim.reference
                    self._context.events.warning(about, "ProvisioningFailed", with_pointer(message, about))
