"""A driver and its storage system. It misbehaves as real ones do, but a name always means one disk."""

import asyncio
from typing import NamedTuple

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.devcluster.objects import DRIVER_ZONE
from tests.simulation.faults import trace

TIMEOUT = 10
_REFUSALS = ("ABORTED", "UNAVAILABLE", "INTERNAL", "UNKNOWN", "RESOURCE_EXHAUSTED")


class Disk(NamedTuple):
    id: str
    name: str
    zone: str
    parameters: dict


def _pool_of(request):
    return getattr(request, "parameters", {}).get("pool")


class Backend:
    """In per-node mode each node has its own, which names a disk after its request, as LVM drivers do.

    A class's parameter `pool` chooses a pool. `broken_pools` maps a pool to the status that it answers with, or to
    "hang". Those in `slow_pools` make each disk just after the sidecar's timeout. Those in `mute_pools` make the
    disk, and then answer UNAVAILABLE.
    """

    def __init__(self, world, zone=None):
        self.zone = zone
        self.disks = {}  # By name.
        self.broken_pools = {}
        self.slow_pools = set()
        self.mute_pools = set()
        self._world = world
        self._busy = set()
        self._made = 0

    def receive(self, method, request):
        """Returns a future of the reply or the CallFailed. The work goes on whether or not anyone waits for it."""
        reply = asyncio.get_running_loop().create_future()
        broken = self.broken_pools.get(_pool_of(request))
        if broken == "hang":
            return reply
        if broken:
            reply.set_result(CallFailed(method, broken, "the pool is down"))
        elif method == "GetCapacity":
            reply.set_result(pb.GetCapacityResponse(available_capacity=1 << 40))
        else:
            self._begin(method, request, reply)
        return reply

    def disk_with_id(self, volume_id):
        return next((disk for disk in self.disks.values() if disk.id == volume_id), None)

    def _begin(self, method, request, reply):
        world = self._world
        if method == "CreateVolume":
            name = request.name
        else:
            disk = self.disk_with_id(request.volume_id)
            name = disk.name if disk else request.volume_id
            if disk:
                world.judge.about_to_delete(self, disk)
        if name in self._busy:
            reply.set_result(CallFailed(method, "ABORTED", "an operation for this volume is in progress"))
        elif world.happens(world.odds.call_refused):
            reply.set_result(CallFailed(method, world.rng.choice(_REFUSALS), "throttled"))
        else:
            self._busy.add(name)
            asyncio.get_running_loop().call_later(self._duration(name, request), self._finish, name, request, reply)

    def _duration(self, name, request):
        world = self._world
        if name not in self.disks and _pool_of(request) in self.slow_pools:
            return TIMEOUT + 0.5
        return world.rng.uniform(TIMEOUT, 3 * TIMEOUT) if world.happens(world.odds.call_slow) else world.rng.random()

    def _finish(self, name, request, reply):
        world = self._world
        self._busy.remove(name)
        if isinstance(request, pb.CreateVolumeRequest):
            method, outcome = "CreateVolume", self._create(request)
        else:
            method, outcome = "DeleteVolume", self._delete(name)
        if _pool_of(request) in self.mute_pools:
            outcome = CallFailed(method, "UNAVAILABLE", "no news from the pool")
        elif world.happens(world.odds.call_fails_late):
            code = world.rng.choice(("INTERNAL", "UNKNOWN", "UNAVAILABLE"))
            outcome = CallFailed(method, code, "failed at the end", answered=code != "UNAVAILABLE")
            if outcome.answered and method == "CreateVolume":
                world.judge.internal_error_after_making(name)
        reply.set_result(outcome)

    def _create(self, request):
        if request.name not in self.disks:
            self._made += 1
            zone = self.zone or request.accessibility_requirements.preferred[0].segments[DRIVER_ZONE]
            volume_id = request.name if self.zone else f"disk-{self._made}"
            self.disks[request.name] = Disk(volume_id, request.name, zone, dict(request.parameters))
            trace.info("The driver makes %s", self.disks[request.name])
            self._world.judge.made(self, self.disks[request.name])
        disk = self.disks[request.name]
        if disk.parameters != dict(request.parameters):
            return CallFailed("CreateVolume", "ALREADY_EXISTS", "the volume exists with other parameters")
        volume = pb.Volume(
            volume_id=disk.id,
            capacity_bytes=request.capacity_range.required_bytes,
            accessible_topology=[pb.Topology(segments={DRIVER_ZONE: disk.zone})],
        )
        return pb.CreateVolumeResponse(volume=volume)

    def _delete(self, name):
        if disk := self.disks.pop(name, None):
            trace.info("The driver deletes %s", disk)
        return pb.DeleteVolumeResponse()
