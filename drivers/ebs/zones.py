"""Which availability zone a volume goes to. No I/O."""

import zlib
from collections.abc import Mapping

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from ..spec import Status, invalid

ZONE_KEY = "topology.ebs.csi.aws.com/zone"
STANDARD_ZONE_KEY = "topology.kubernetes.io/zone"
OS_KEY = "kubernetes.io/os"
ANYWHERE = ""


def _zone_of(place: csi.Topology) -> str:
    segments = place.segments
    zone = segments.get(ZONE_KEY) or segments.get(STANDARD_ZONE_KEY)
    if not zone and (keys := set(segments) - {OS_KEY}):
        raise invalid(f"A segment names no zone, only {', '.join(sorted(keys))}. Use {ZONE_KEY}.")
    return zone or ANYWHERE


def allows(requirement: csi.TopologyRequirement, zone: str) -> bool:
    return not requirement.requisite or any(_zone_of(place) in (zone, ANYWHERE) for place in requirement.requisite)


def choose(name: str, requirement: csi.TopologyRequirement, zones: Mapping[str, bool]) -> str:
    """The same arguments give the same zone, or a retry would not match its client token."""
    named = [_zone_of(place) for place in (*requirement.preferred, *requirement.requisite)]
    for zone in named:
        if zone in zones:
            return zone
    usual = sorted(zone for zone in zones if zones[zone])
    if usual and allows(requirement, ANYWHERE):
        return usual[zlib.crc32(name.encode()) % len(usual)]
    raise Status(
        StatusCode.RESOURCE_EXHAUSTED,
        f"This region has the zones {', '.join(sorted(zones))}, but the request needs one of "
        f"{', '.join(sorted(set(named))[:10])}. Check the driver's region and the class's allowedTopologies.",
    )
