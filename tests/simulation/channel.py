"""The driver's container in a sidecar's pod, and the gRPC channel to it. The sidecar's `Driver` above that is real."""

import asyncio
from enum import Enum

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed, NotReady
from tests.simulation.faults import trace

CALLS = ("CREATE_DELETE_VOLUME", "PUBLISH_UNPUBLISH_VOLUME", "CLONE_VOLUME", "CREATE_DELETE_SNAPSHOT", "GET_CAPACITY")
SERVICES = ("CONTROLLER_SERVICE", "VOLUME_ACCESSIBILITY_CONSTRAINTS")


class Health(Enum):
    WELL = "answers"
    DEAD = "is gone from its socket"
    FROZEN = "keeps its connection, and answers nothing"


class Pod:
    """It outlives the sidecar's processes. Replicas have a driver's container each, before one back end."""

    def __init__(self, name, backend, arguments):
        self.name = name
        self.backend = backend
        self.arguments = arguments
        self.driver_health = Health.WELL
        self._changed = asyncio.Event()

    def set_driver(self, health):
        trace.info("The driver in pod %s %s", self.name, health.value)
        self.driver_health = health
        self._changed.set()
        self._changed = asyncio.Event()

    async def until_driver(self, condition):
        while not condition():
            await self._changed.wait()


class Channel:
    """In the place of provisioner.csi.channel.Channel."""

    def __init__(self, process, world):
        self._process = process
        self._pod = process.pod
        self._world = world

    async def open(self):
        if self._pod.driver_health is Health.DEAD:
            await asyncio.sleep(1)
            raise NotReady("nothing listens there")

    async def wait_until_broken(self):
        await self._pod.until_driver(lambda: self._pod.driver_health is Health.DEAD)

    async def close(self):
        pass

    async def send(self, method, request, timeout):
        self._process.check_alive()
        try:
            async with asyncio.timeout(timeout):
                reply = await self._exchange(method, request)
        except TimeoutError:
            raise CallFailed(method, "DEADLINE_EXCEEDED", "Deadline Exceeded", answered=False) from None
        return reply.SerializeToString()

    async def _exchange(self, method, data):
        changes_a_disk = method in ("CreateVolume", "DeleteVolume")
        if changes_a_disk:
            self._process.about_to_act()
        await self._reach_the_driver(method)
        if not changes_a_disk and method != "GetCapacity":
            return self._about_the_driver(method)
        request = getattr(pb, f"{method}Request").FromString(data)
        self._process.maybe_crash()
        outcome = await asyncio.shield(self._pod.backend.receive(method, request))
        self._process.maybe_crash()
        await self._reach_the_driver(method)
        if isinstance(outcome, CallFailed):
            raise outcome
        if method == "CreateVolume":
            self._world.judge.volume_returned(self._process, request.name)
        return outcome

    async def _reach_the_driver(self, method):
        await self._pod.until_driver(lambda: self._pod.driver_health is not Health.FROZEN)
        if self._pod.driver_health is Health.DEAD:
            raise CallFailed(method, "UNAVAILABLE", "Socket closed", answered=False)

    def _about_the_driver(self, method):
        match method:
            case "Probe":
                return pb.ProbeResponse()
            case "GetPluginInfo":
                return pb.GetPluginInfoResponse(name=self._world.driver.name)
            case "GetPluginCapabilities":
                return pb.GetPluginCapabilitiesResponse(capabilities=[{"service": {"type": name}} for name in SERVICES])
            case "ControllerGetCapabilities":
                return pb.ControllerGetCapabilitiesResponse(capabilities=[{"rpc": {"type": name}} for name in CALLS])
            case "NodeGetInfo":
                zone = self._pod.backend.zone
                place = pb.Topology(segments={self._world.driver.zone_key: zone})
                return pb.NodeGetInfoResponse(node_id=f"{zone}-1", accessible_topology=place)
        raise NotImplementedError(method)
