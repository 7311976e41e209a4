"""One sidecar's process: the real controller, behind a network and a driver connection that fail."""

import asyncio
from contextlib import suppress
from functools import cache

from provisioner.cli.sidecar import flags
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver, Identity
from provisioner.csi.errors import CallFailed
from provisioner.devcluster.objects import CSI, DRIVER, DRIVER_ZONE
from provisioner.kube.api.names import lease_name
from provisioner.kube.election import Election, ElectionConfig
from provisioner.kube.transport import Reply
from provisioner.sidecar import wiring
from provisioner.sidecar.informers import OwnNode
from tests.simulation.backend import TIMEOUT
from tests.simulation.faults import trace
from tests.simulation.rest import StoreTransport, address_of, answer, client_of

CAPABILITIES = frozenset({"CREATE_DELETE_VOLUME", "PUBLISH_UNPUBLISH_VOLUME", "VOLUME_ACCESSIBILITY_CONSTRAINTS"})
# Four times the defaults. Renewals would otherwise be most of the work of a history.
LEASE_TIMES = {"duration": 60, "renew_deadline": 40, "retry_period": 20}
_REQUEST_TIMEOUT = 15


@cache
def _settings(arguments):
    return flags.parse(list(arguments))


class _Network(StoreTransport):
    def __init__(self, process, world):
        super().__init__(world.store)
        self._process = process
        self._world = world

    async def exchange(self, request, authorization):
        world = self._world
        self._process.check_alive()
        is_write = request.method != "GET"
        plural = address_of(request.target).plural
        if plural == "events":  # Nothing that the sidecar does depends on them, so they are spared the faults.
            world.events.append(request.body.decode())
            return Reply(201, b"{}")
        if plural in world.forbidden:
            return Reply(403, b'{"message": "the user cannot use this resource"}')
        if is_write:
            self._process.maybe_crash()
        if self._process.cut_off or world.happens(world.odds.request_refused):
            await asyncio.sleep(0.01)
            return Reply(503, b'{"message": "the server is away"}')
        reply = await self._deliver(request)
        if is_write:
            self._process.maybe_crash()
        if world.happens(world.odds.reply_lost):
            raise ConnectionError("the server closed the connection")
        return reply

    async def _deliver(self, request):
        """A request that is on its way arrives even if its sender has died or given up."""
        world = self._world
        loop = asyncio.get_running_loop()
        reply = loop.create_future()

        def arrive():
            answered = answer(self.store, request)
            if request.method != "GET":
                trace.info("%s: %s %s: %s", self._process.name, request.method, request.target, answered.status)
            if not reply.done():
                reply.set_result(answered)

        slow = world.happens(world.odds.request_slow)
        delay = world.rng.uniform(1, _REQUEST_TIMEOUT + 3) if slow else world.rng.uniform(0.001, 0.02)
        loop.call_later(delay, arrive)
        if delay > _REQUEST_TIMEOUT:
            await asyncio.sleep(_REQUEST_TIMEOUT)
            raise ConnectionError("no answer in time")
        return await reply

    async def lag(self):
        world = self._world
        if world.happens(world.odds.watch_lags):
            await asyncio.sleep(world.rng.uniform(0, 20))
        while self._process.cut_off:
            await asyncio.sleep(10)
        if world.happens(world.odds.watch_breaks / 4):
            world.store.compact()
            raise ConnectionError("the server closed the connection")


class _Driver(Driver):
    """Replaces only the gRPC channel."""

    def __init__(self, process, backend, fence):
        self.identity = Identity(DRIVER, CAPABILITIES)
        self._process = process
        self._backend = backend
        self._fence = fence
        self._present = asyncio.Event()
        self._present.set()

    async def _send(self, method, request, reply, secrets=(), migrated=False):
        self._process.maybe_crash()
        if isinstance(request, bytes):
            request = getattr(pb, f"{method}Request").FromString(request)
        outcome = self._backend.receive(method, request)
        await asyncio.wait([outcome], timeout=TIMEOUT)
        self._process.maybe_crash()
        if not outcome.done():
            raise CallFailed(method, "DEADLINE_EXCEEDED", "Deadline Exceeded", answered=False)
        if isinstance(outcome.result(), CallFailed):
            raise outcome.result()
        return outcome.result()


class Process:
    """Runs from its construction until it is killed, stopped, or loses its Lease."""

    def __init__(self, world, name, backend, arguments):
        self.name = name
        self.cut_off = False
        self.work = None
        self._world = world
        self._backend = backend
        self._settings = _settings(arguments)
        self._dead = False
        self.task = asyncio.create_task(self._live())

    def kill(self):
        if not self._dead:
            trace.info("%s is killed", self.name)
            self._dead = True
            self.task.cancel()

    async def stop(self):
        """As on SIGTERM."""
        if self.work:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.work.service.finish(), 20)
        self.kill()

    def check_alive(self):
        """Cancellation runs `finally` blocks, which a killed process never would. They must have no effect."""
        if self._dead:
            raise asyncio.CancelledError

    def maybe_crash(self):
        if self._world.happens(self._world.odds.crash):
            self.kill()
        self.check_alive()

    def _client(self, qps=0, burst=1, fence=None):
        return client_of(_Network(self, self._world), qps, burst, fence)

    async def _live(self):
        settings = self._settings
        election = None
        if settings.leader_election:
            config = ElectionConfig(CSI, lease_name(DRIVER), self.name, **LEASE_TIMES)
            election = Election(self._client(), config)
            await election.acquire()
        self.work = self._build(election)
        parts = [asyncio.create_task(self.work.run())]
        if election:
            parts.append(asyncio.create_task(election.hold()))
        try:
            await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._dead = True
            for part in parts:
                part.cancel()
            for outcome in await asyncio.gather(*parts, return_exceptions=True):
                if isinstance(outcome, Exception):
                    trace.error("%s ended with an exception", self.name, exc_info=outcome)

    def _build(self, election):
        settings = self._settings
        fence = election.guard if election else None
        zone = self._backend.zone
        clients = wiring.Clients(
            main=self._client(settings.kube_api_qps, settings.kube_api_burst, fence),
            events=self._client(fence=fence),
            journal=self._client(fence=fence),
            capacity=self._client(fence=fence) if settings.enable_capacity else None,
        )
        own_node = OwnNode(f"{zone}-1", {DRIVER_ZONE: zone}) if zone else None
        process = wiring.Process(self.name, CSI, own_node=own_node, pod_namespace=CSI)
        return wiring.build(settings, clients, _Driver(self, self._backend, fence), process, election)
