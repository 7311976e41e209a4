"""One sidecar's process: the real `run`, behind a network and a channel to the driver that fail."""

import asyncio
import time
from contextlib import nullcontext
from functools import cache

from provisioner.cli.sidecar import flags
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.devcluster.objects import CSI, DRIVER, DRIVER_ZONE
from provisioner.kube.clock import Clock
from provisioner.kube.transport import Reply
from provisioner.sidecar import process as sidecar
from provisioner.sidecar.candidate import Candidate
from provisioner.sidecar.run import run
from provisioner.sidecar.wiring import ApiServer
from tests.simulation.faults import trace
from tests.simulation.rest import CONFIG, StoreTransport, address_of, answer

CAPABILITIES = frozenset({"CREATE_DELETE_VOLUME", "PUBLISH_UNPUBLISH_VOLUME"})  # Those of the controller service.
# Four times the defaults. Renewals would otherwise be most of the work of a history.
LEASE_TIMES = (
    "--leader-election-lease-duration=60s",
    "--leader-election-renew-deadline=40s",
    "--leader-election-retry-period=20s",
)
_REQUEST_TIMEOUT = 15
_INTRODUCTIONS = {
    "Probe": pb.ProbeResponse(),
    "GetPluginInfo": pb.GetPluginInfoResponse(name=DRIVER),
    "GetPluginCapabilities": pb.GetPluginCapabilitiesResponse(
        capabilities=[{"service": {"type": "VOLUME_ACCESSIBILITY_CONSTRAINTS"}}]
    ),
}


@cache
def _settings(arguments):
    return flags.parse([*LEASE_TIMES, *arguments])


class _Network(StoreTransport):
    def __init__(self, process, world):
        super().__init__(world.store)
        self._process = process
        self._world = world

    async def exchange(self, request, authorization):
        world = self._world
        self._process.check_alive()
        if request.target == "/version":
            return Reply(200, b"{}")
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


class _Channel:
    """In the place of the gRPC channel. The `Driver` around it is real."""

    def __init__(self, process, backend):
        self._process = process
        self._backend = backend

    async def open(self):
        pass

    async def wait_until_broken(self):
        await asyncio.Future()

    async def close(self):
        pass

    async def send(self, method, request, timeout):
        if method in _INTRODUCTIONS:
            return _INTRODUCTIONS[method].SerializeToString()
        if method == "ControllerGetCapabilities":
            capabilities = [{"rpc": {"type": name}} for name in sorted(CAPABILITIES)]
            return pb.ControllerGetCapabilitiesResponse(capabilities=capabilities).SerializeToString()
        if method == "NodeGetInfo":
            place = pb.Topology(segments={DRIVER_ZONE: self._backend.zone})
            return pb.NodeGetInfoResponse(accessible_topology=place).SerializeToString()
        self._process.maybe_crash()
        outcome = self._backend.receive(method, getattr(pb, f"{method}Request").FromString(request))
        await asyncio.wait([outcome], timeout=timeout)
        self._process.maybe_crash()
        if not outcome.done():
            raise CallFailed(method, "DEADLINE_EXCEEDED", "Deadline Exceeded", answered=False)
        if isinstance(outcome.result(), CallFailed):
            raise outcome.result()
        return outcome.result().SerializeToString()


class Process:
    """Runs from its construction until it is killed, stopped, or loses its Lease."""

    def __init__(self, world, name, backend, arguments):
        self.name = name
        self.cut_off = False
        self._world = world
        self._backend = backend
        self._settings = _settings(arguments)
        self._stopping = asyncio.Event()
        self._dead = False
        self.task = asyncio.create_task(self._live())

    def kill(self):
        if not self._dead:
            trace.info("%s is killed", self.name)
            self._dead = True
            self.task.cancel()

    async def stop(self):
        """As on SIGTERM."""
        self._stopping.set()
        await asyncio.wait([self.task])

    def check_alive(self):
        """Cancellation runs `finally` blocks, which a killed process never would. They must have no effect."""
        if self._dead:
            raise asyncio.CancelledError

    def maybe_crash(self):
        if self._world.happens(self._world.odds.crash):
            self.kill()
        self.check_alive()

    async def _live(self):
        process = sidecar.Process(
            hostname=self.name,
            node_name=f"{self._backend.zone}-1" if self._backend.zone else "",
            lease_namespace=CSI,
            journal_namespace=CSI,
            capacity_namespace=CSI,
            candidate=lambda _: nullcontext(Candidate(self.name, self.name)),
            stopping=self._stopping,
        )
        clock = Clock(time.monotonic, time.time)
        api = ApiServer(CONFIG, lambda *_: _Network(self, self._world))
        try:
            return await run(self._settings, process, clock, api, _Channel(self, self._backend))
        finally:
            self._dead = True
