"""Where a volume goes: an availability zone, and perhaps an Outpost in it. No I/O.

It is the first preferred zone that exists, then the first requisite one, and without any a hash of the name decides.
A request may name a zone by the driver's key or by the standard label. Other keys count only if they name an Outpost.
"""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from ..spec import Status, invalid

ZONE_KEY = "topology.ebs.csi.aws.com/zone"
STANDARD_ZONE_KEY = "topology.kubernetes.io/zone"
OS_KEY = "kubernetes.io/os"
# AWS's node driver reports an Outpost as the four parts of its ARN.
OUTPOST_ID_KEY = "topology.ebs.csi.aws.com/outpost-id"
OUTPOST_KEYS = (
    "topology.ebs.csi.aws.com/partition",
    "topology.ebs.csi.aws.com/region",
    "topology.ebs.csi.aws.com/account-id",
    OUTPOST_ID_KEY,
)
ANY_ZONE = ""


class Location(NamedTuple):
    zone: str
    outpost_arn: str = ""

    def segment(self) -> dict[str, str]:
        """Only the instances of an Outpost reach its volumes, so the zone alone would admit too many nodes."""
        if not self.outpost_arn:
            return {ZONE_KEY: self.zone}
        parts = re.fullmatch("arn:([^:]+):outposts:([^:]+):([^:]+):outpost/(.+)", self.outpost_arn)
        if parts is None:
            raise Status(StatusCode.INTERNAL, f"EC2 reports {self.outpost_arn!r}, which is not an Outpost's ARN.")
        return {ZONE_KEY: self.zone, **dict(zip(OUTPOST_KEYS, parts.groups(), strict=True))}


def allows(requirement: csi.TopologyRequirement, location: Location) -> bool:
    return not requirement.requisite or any(
        wanted.zone in (location.zone, ANY_ZONE) and wanted.outpost_arn in (location.outpost_arn, "")
        for wanted in map(_location_of, requirement.requisite)
    )


def choose(name: str, requirement: csi.TopologyRequirement, zones: Mapping[str, bool]) -> Location:
    """The same arguments give the same location, or a retry would not match its client token.

    `zones` says of each zone whether it suits a volume that asks for none.
    """
    requested = [_location_of(topology) for topology in (*requirement.preferred, *requirement.requisite)]
    for location in requested:
        if location.zone in zones:
            return location
    default_zones = sorted(zone for zone in zones if zones[zone])
    if default_zones and allows(requirement, Location(ANY_ZONE)):
        return Location(default_zones[zlib.crc32(name.encode()) % len(default_zones)])
    requested_zones = sorted({location.zone for location in requested})
    raise Status(
        StatusCode.RESOURCE_EXHAUSTED,
        f"This region has the zones {', '.join(sorted(zones))}, but the request needs one of "
        f"{', '.join(requested_zones[:10])}. Check the driver's region and the class's allowedTopologies.",
    )


def _location_of(topology: csi.Topology) -> Location:
    segment = topology.segments
    zone = segment.get(ZONE_KEY) or segment.get(STANDARD_ZONE_KEY) or ANY_ZONE
    other_keys = set(segment) - {OS_KEY}
    if zone == ANY_ZONE and other_keys:
        raise invalid(f"A segment names no zone, only {', '.join(sorted(other_keys))}. Use {ZONE_KEY}.")
    if OUTPOST_ID_KEY not in segment:
        return Location(zone)
    missing = [key for key in OUTPOST_KEYS if not segment.get(key)]
    if missing:
        raise invalid(f"A segment names an Outpost without {', '.join(missing)}. Add that to allowedTopologies.")
    partition, region, account, outpost = (segment[key] for key in OUTPOST_KEYS)
    return Location(zone, f"arn:{partition}:outposts:{region}:{account}:outpost/{outpost}")
