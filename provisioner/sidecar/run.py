"""The life of a sidecar, from top to bottom: reach the driver, wait to lead, work, and stop."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress

from provisioner import __version__, metrics
from provisioner.csi.channel import Channel
from provisioner.kube.api.names import lease_name
from provisioner.kube.clock import Clock
from provisioner.sidecar import endpoint, wiring
from provisioner.sidecar.claims.controller import ClaimController
from provisioner.sidecar.claims.source_finalizers import SourceFinalizerController
from provisioner.sidecar.contact import FirstContact
from provisioner.sidecar.deletion import VolumeController
from provisioner.sidecar.health import Health
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.leadership import Leadership
from provisioner.sidecar.process import Process
from provisioner.sidecar.settings import Settings, request_options
from provisioner.sidecar.syncing import wait_for_caches
from provisioner.sidecar.tasks import Stop, stop_after, tasks_until_stop
from provisioner.topology.intree import plugin_for
from provisioner.topology.policy import check_policy

log = logging.getLogger(__name__)
# With the time for stepping down, these are less than the 30 s that a pod gets by default.
_FINISH_SECONDS = 20
_LAST_EVENTS_SECONDS = 2


async def run(settings: Settings, process: Process, clock: Clock, api: wiring.ApiServer, channel: Channel) -> int:
    """Returns the exit status: 0 when it was asked to stop, and 1 when it no longer leads. Raises UsageError.

    The arguments are its only way to the outside, so that the simulation can run this very function.
    """
    log.info("csi-provisioner %s", __version__)
    async with AsyncExitStack() as resources, tasks_until_stop() as tasks:
        # Until the work begins there is nothing to finish, so a signal ends the process at once.
        stop_at_once = tasks.create_task(stop_after(process.stopping.wait))
        clients = wiring.open_clients(settings, api, resources)
        driver = wiring.open_driver(settings, channel, resources)

        # Serve the probes. Nothing waits for the first contact, which only has to fail loudly and to tell /readyz.
        contact = FirstContact(clients.election)
        health = Health(driver, contact)
        tasks.create_task(contact.make())
        if process.listener:
            tasks.create_task(endpoint.serve(process.listener, health.routes(settings.metrics_path)))

        # Reach the driver.
        name = (await driver.connect()).name
        log.info("Connected to the driver %s at %s", name, driver.address)
        check_policy(settings.policy, name)
        driver.observe = metrics.CallMetrics(name, migrates=plugin_for(name) is not None).observe
        tasks.create_task(driver.supervise())
        options = request_options(settings, name, driver.identity.capabilities)
        own_node = await wiring.own_node(driver, process.node_name) if settings.node_deployment else None
        informers = Informers(clients.main, options, own_node)

        if settings.dry_run:
            from provisioner.sidecar.dry_run.watching import watch  # The import registers its metrics.

            await watch(settings, process, clients.main, informers, options, health)
            raise Stop

        # Wait to lead. From then on, every write and every call first checks that we still do.
        election = None
        journal_namespace = process.journal_namespace
        if settings.leader_election:
            candidate = resources.enter_context(process.candidate(lease_name(name)))
            leadership = Leadership(clients.election, settings, process.lease_namespace, candidate, driver, clock)
            health.leadership = leadership
            journal_namespace = await leadership.check_access(journal_namespace)
            election = await leadership.acquire()
            resources.push_async_callback(leadership.step_down)
            tasks.create_task(stop_after(leadership.hold))
            wiring.fence(election, clients, driver)

        # Build the controllers. Each listens to the informers, whose changes put keys into its queue.
        journal_options = wiring.journal_options(settings, process, name, journal_namespace, clock)
        capacity = wiring.capacity_publisher(settings, process, clients, driver, informers, options)
        context = wiring.context(
            settings, process, clients, driver, informers, options, journal_options, election, capacity
        )
        source_finalizers = SourceFinalizerController(
            context, settings.cloning_protection_threads, settings.snapshot_orphan_sweep_interval
        )
        claims = ClaimController(context, source_finalizers, wiring.node_election(settings, context))
        queues = (claims.queue, VolumeController(context).queue, source_finalizers.queue)
        driver.return_listeners += [queue.end_backoffs for queue in queues]

        # Nothing is made or deleted until the caches have synced and the journal is read. The caches come first:
        # an API server that is starting refuses everyone, and would pass for one that grants no Leases.
        tasks.create_task(context.events.run())
        tasks.create_task(informers.run())
        await wait_for_caches(context)
        if capacity:
            tasks.create_task(capacity.run())
        await context.journal.open()

        # Work.
        tasks.create_task(context.journal.run())
        tasks.create_task(source_finalizers.sweep_forever())
        for queue in queues:
            tasks.create_task(queue.run())
        stop_at_once.cancel()
        await process.stopping.wait()

        # Start nothing new, and finish the work in hand. The Lease is renewed meanwhile.
        log.info("Stopping")
        try:
            async with asyncio.timeout(_FINISH_SECONDS):
                await asyncio.gather(*(queue.drain() for queue in queues))
                await context.journal.flush()
        except TimeoutError:
            log.warning("Leaving the calls that are still in flight to the next run")
        with suppress(TimeoutError):
            await asyncio.wait_for(context.events.flush(), _LAST_EVENTS_SECONDS)
        raise Stop
    return 0 if process.stopping.is_set() else 1
