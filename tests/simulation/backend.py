"""A driver and its storage system. It misbehaves as real ones do, but a name always means one disk."""

import asyncio
from typing import NamedTuple

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from tests.simulation.faults import trace
from tests.simulation.pausing import later_elsewhere

TIMEOUT = 10
CLAIM_NAME = "csi.storage.k8s.io/pvc/name"
_REFUSALS = ("ABORTED", "UNAVAILABLE", "INTERNAL", "UNKNOWN", "RESOURCE_EXHAUSTED")


class Disk(NamedTuple):
    id: str
    name: str
    places: list  # The segments from which it can be reached.
    parameters: dict
    size: int
    source: str  # The id of the disk or snapshot that it is a copy of.


def _pool_of(request):
    return getattr(request, "parameters", {}).get("pool")


def _source_of(request):
    source = request.volume_content_source
    return source.volume.volume_id or source.snapshot.snapshot_id


def _parameters_of(request):
    return {key: value for key, value in request.parameters.items() if not key.startswith("csi.storage.k8s.io/")}


class Backend:
    """In per-node mode each node has its own, which names a disk after its request, as LVM drivers do.

    A class's parameter `pool` chooses a pool. `broken_pools` maps a pool to the status that it answers with, or to
    "hang". A pool that is in one of the other sets has that set's habit. Ids are compared without regard to case.
    """

    def __init__(self, world, zone=None):
        self.zone = zone
        self.id_is_name = zone is not None
        self.disks = {}  # By name.
        self.broken_pools = {}
        self.slow_pools = set()  # They make each disk just after the sidecar's timeout.
        self.mute_pools = set()  # They make the disk, and then answer UNAVAILABLE.
        self.copying_pools = set()  # They make the disk, and answer ABORTED while they fill it.
        self.short_pools = set()  # They make disks of half the size.
        self.reusing_pools = set()  # They name a disk after its claim, so a new claim can get an old disk.
        self.echoing_pools = set()  # They say that a disk is in all the requisite segments.
        self._world = world
        self._busy = set()
        self._made = 0

    def receive(self, method, request):
        """Returns a future of the reply or the CallFailed. The work goes on whether or not anyone waits for it."""
        reply = asyncio.get_running_loop().create_future()
        self._world.judge.secrets_sent(dict(getattr(request, "secrets", {})))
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
        return next((disk for disk in self.disks.values() if disk.id.lower() == volume_id.lower()), None)

    def _begin(self, method, request, reply):
        world = self._world
        if method == "CreateVolume":
            name = request.parameters[CLAIM_NAME] if _pool_of(request) in self.reusing_pools else request.name
            pool = _pool_of(request)
        else:
            disk = self.disk_with_id(request.volume_id)
            name = disk.name if disk else request.volume_id
            pool = disk and disk.parameters.get("pool")
            if disk:
                world.judge.about_to_delete(self, disk)
        if pool == "locked" and not request.secrets:
            reply.set_result(CallFailed(method, "UNAUTHENTICATED", "this pool needs a password"))
        elif name in self._busy:
            reply.set_result(CallFailed(method, "ABORTED", "an operation for this volume is in progress"))
        elif world.happens(world.odds.call_refused):
            reply.set_result(CallFailed(method, world.rng.choice(_REFUSALS), "throttled"))
        else:
            self._busy.add(name)
            later_elsewhere(self._duration(name, request), self._finish, name, request, reply)

    def _duration(self, name, request):
        world = self._world
        if name not in self.disks and _pool_of(request) in self.slow_pools:
            return TIMEOUT + 0.5
        return world.rng.uniform(TIMEOUT, 3 * TIMEOUT) if world.happens(world.odds.call_slow) else world.rng.random()

    def _finish(self, name, request, reply):
        world = self._world
        self._busy.remove(name)
        if isinstance(request, pb.CreateVolumeRequest):
            method, outcome = "CreateVolume", self.create(name, request)
        else:
            method, outcome = "DeleteVolume", self._delete(name)
        if _pool_of(request) in self.mute_pools:
            outcome = CallFailed(method, "UNAVAILABLE", "no news from the pool")
        elif _pool_of(request) in self.copying_pools and not isinstance(outcome, CallFailed):
            outcome = CallFailed(method, "ABORTED", "the copy is still running")
        elif world.happens(world.odds.call_fails_late):
            code = world.rng.choice(("INTERNAL", "UNKNOWN", "UNAVAILABLE"))
            outcome = CallFailed(method, code, "failed at the end", answered=code != "UNAVAILABLE")
        reply.set_result(outcome)

    def create(self, name, request):
        """As many drivers do, it looks for the source before it looks for a disk of this name."""
        source = _source_of(request)
        if source and not (self.disk_with_id(source) or self._world.store.find("volumesnapshotcontents", source)):
            return CallFailed("CreateVolume", "NOT_FOUND", "the source does not exist")
        disk = self.disks.get(name) or self._make(name, request)
        if (disk.parameters, disk.source) != (_parameters_of(request), source):
            return CallFailed("CreateVolume", "ALREADY_EXISTS", "the volume exists with other parameters")
        volume = pb.Volume(
            volume_id=disk.id,
            capacity_bytes=disk.size,
            volume_context={key: value for key, value in disk.parameters.items() if key != "padding"},
            content_source=request.volume_content_source if source else None,
            accessible_topology=[pb.Topology(segments=place) for place in disk.places],
        )
        return pb.CreateVolumeResponse(volume=volume)

    def _make(self, name, request):
        self._made += 1
        size = request.capacity_range.required_bytes
        disk = self.disks[name] = Disk(
            id=name if self.id_is_name else f"{self._world.driver.id_prefix}{self.zone or 'disk'}-{self._made}",
            name=name,
            places=self._places_for(request),
            parameters=_parameters_of(request),
            size=size // 2 if _pool_of(request) in self.short_pools else size,
            source=_source_of(request),
        )
        trace.info("The driver makes %s", disk)
        self._world.judge.made(self, disk)
        return disk

    def _places_for(self, request):
        if self.zone:
            return [{self._world.driver.zone_key: self.zone}]
        wanted = request.accessibility_requirements
        chosen = wanted.requisite if _pool_of(request) in self.echoing_pools else wanted.preferred[:1]
        return [dict(sorted(place.segments.items())) for place in chosen]

    def _delete(self, name):
        if disk := self.disks.pop(name, None):
            trace.info("The driver deletes %s", disk)
        return pb.DeleteVolumeResponse()
