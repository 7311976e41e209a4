"""A CSI driver as a provider. It is asked by ControllerGetVolume if it has that, and otherwise by ListVolumes.

A gcePersistentDisk names no zone, so it is looked for in all of them: in a listing, or else with one
ControllerGetVolume for each zone that has nodes.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.csi.listing import list_volumes
from provisioner.errors import UsageError
from provisioner.labelling.providers import Disk
from provisioner.shared_listing import SharedListing
from provisioner.topology.intree.zones import GCE_ZONES
from provisioner.topology.segments import REGION

log = logging.getLogger(__name__)
_VolumesById = dict[str, pb.Volume]
_OPEN = "UNSPECIFIED"
_GCE_ZONE_KEY = "topology.gke.io/zone"


class _GceId(NamedTuple):
    """Unlike other ids, these can leave the project and the zone open."""

    project: str
    scope: str
    place: str
    name: str

    @classmethod
    def parse(cls, handle: str) -> "_GceId | None":
        found = re.fullmatch(r"projects/([^/]+)/(zones|regions)/([^/]+)/disks/([^/]+)", handle)
        return cls(*found.groups()) if found else None

    def __str__(self) -> str:
        return f"projects/{self.project}/{self.scope}/{self.place}/disks/{self.name}"

    def covers(self, handle: str) -> bool:
        other = self.parse(handle)
        if other is None:
            return handle == self.name
        return other.name == self.name and self.project in (_OPEN, other.project) and self.place in (_OPEN, other.place)


class ListedVolumes:
    """Searches a driver's ListVolumes, which concurrent reviews share. Both methods raise CallFailed."""

    def __init__(self, connection: Driver) -> None:
        self._connection = connection
        self._listing = SharedListing(self._list)

    async def with_id(self, volume_id: str) -> list[pb.Volume]:
        """Returns as soon as a page has it."""

        def search(volumes: _VolumesById) -> list[pb.Volume]:
            return [volumes[volume_id]] if volume_id in volumes else []

        return await self._listing.find(search, needs_all_pages=False)

    async def matching(self, wanted: Callable[[str], bool]) -> list[pb.Volume]:
        def search(volumes: _VolumesById) -> list[pb.Volume]:
            return [volume for volume_id, volume in volumes.items() if wanted(volume_id)]

        return await self._listing.find(search, needs_all_pages=True)

    async def _list(self, tell_progress: Callable[[_VolumesById], None]) -> _VolumesById:
        volumes: _VolumesById = {}

        def add(page: list[pb.Volume]) -> None:
            volumes.update((volume.volume_id, volume) for volume in page)
            tell_progress(volumes)

        await list_volumes(self._connection, on_page=add)
        return volumes


class CsiDisks:
    """`driver` is empty until the driver has first answered. `zones` gives those in which it has nodes."""

    def __init__(self, connection: Driver, address: str, zones: Callable[[str, str], Iterable[str]]) -> None:
        self.driver = ""
        self.address = address
        self._connection = connection
        self._zones = zones
        self._listing = ListedVolumes(connection)

    async def run(self, identified: Callable[[str], None]) -> None:
        identity = await self._connection.connect()
        if not identity.capabilities & {"GET_VOLUME", "LIST_VOLUMES"}:
            raise UsageError(
                f"The driver {identity.name} has neither ControllerGetVolume nor ListVolumes, so it cannot say where "
                "a disk is. Leave out --csi-address, and use a --provider for its cloud."
            )
        self.driver = identity.name
        log.info("The driver at %s serves %s", self.address, self.driver)
        identified(self.driver)
        await self._connection.supervise()

    async def find(self, handle: str) -> list[Disk]:
        gce = _GceId.parse(handle)
        can_list = "LIST_VOLUMES" in self._connection.identity.capabilities
        if gce is None or _OPEN not in gce:
            volumes = await self._get(handle)
            if volumes is None:
                volumes = await self._listing.with_id(handle)
        elif gce.place == _OPEN:
            # Asked for the bare name, a driver may pick one of several disks.
            volumes = await self._listing.matching(gce.covers) if can_list else await self._get_in_each_zone(gce)
        else:
            volumes = await self._get(handle) or (await self._listing.matching(gce.covers) if can_list else [])
        return [_disk(volume) for volume in volumes]

    async def _get(self, handle: str) -> list[pb.Volume] | None:
        """None if only a list can tell."""
        capabilities = self._connection.identity.capabilities
        if "GET_VOLUME" not in capabilities:
            return None
        request = pb.ControllerGetVolumeRequest(volume_id=handle)
        try:
            return [
                (await self._connection.call("ControllerGetVolume", request, pb.ControllerGetVolumeResponse)).volume
            ]
        except CallFailed as failure:
            if failure.code in ("NOT_FOUND", "INVALID_ARGUMENT"):
                return []
            if failure.code == "UNIMPLEMENTED" and "LIST_VOLUMES" in capabilities:
                return None
            raise

    async def _get_in_each_zone(self, gce: _GceId) -> list[pb.Volume]:
        places = set()
        for zone in self._zones(self.driver, _GCE_ZONE_KEY):
            places.add(gce._replace(scope="zones", place=zone))
            if region := GCE_ZONES.region_if_known([zone]):
                places.add(gce._replace(scope="regions", place=region))
        answers = await asyncio.gather(*(self._get(str(place)) for place in sorted(places)))
        found = {volume.volume_id: volume for answer in answers for volume in answer or ()}
        return list(found.values()) or await self._get(str(gce)) or []


def _disk(volume: pb.Volume) -> Disk:
    segments = [dict(place.segments) for place in volume.accessible_topology]
    gce = _GceId.parse(volume.volume_id)
    if not segments and gce and gce.place != _OPEN:  # Topology is optional in a list, and the id tells it.
        segments = [{_GCE_ZONE_KEY if gce.scope == "zones" else REGION: gce.place}]
    return Disk(segments)
