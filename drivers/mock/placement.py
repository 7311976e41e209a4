"""Where a mock volume goes, and which pool pays for it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, product

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from ..spec import Status, invalid
from .config import SCOPES, Config
from .store import Segment

DEFAULT_POOL = "default"


def pool_of(config: Config, segment: Segment) -> str:
    if config.node_key in segment:
        return segment[config.node_key]
    known = [segment[key] for key in (config.zone_key, config.rack_key) if key in segment]
    return "/".join(known or [segment[key] for key in sorted(segment)]) or DEFAULT_POOL


def reaches(segments: list[Segment], places: Iterable[Mapping[str, str]]) -> bool:
    """Whether a volume with these segments can be used from one of the places."""
    return not segments or any(
        all(place.get(key, value) == value for key, value in segment.items())
        for place in places
        for segment in segments
    )


class Placement:
    """The places that one class's parameters allow."""

    def __init__(self, config: Config, parameters: Mapping[str, str], used: Mapping[str, int]) -> None:
        self._config = config
        self._used = used
        self._scope = parameters.get("scope", config.scope)
        if self._scope not in SCOPES:
            raise invalid(f"The parameter scope is {self._scope!r}. Use one of {', '.join(SCOPES)}.")
        if "zone" in parameters and "zones" in parameters:
            raise invalid("The class has both zone and zones. Keep one of them.")
        named = parameters.get("zone", parameters.get("zones"))
        self._zones = [] if named is None else [zone.strip() for zone in named.split(",")]
        for zone in self._zones:
            if not zone or (config.zones and zone not in config.zones):
                raise invalid(f"The class names the zone {zone!r}, which does not exist. Correct zone or zones.")

    def choose(self, requirement: csi.TopologyRequirement, size: int) -> list[Segment]:
        """The first place with room; for a regional volume, the first two. It looks no further than it has to."""
        needed = 2 if self._scope == "regional" and self._config.topology else 1
        seen: set[str] = set()
        chosen: list[Segment] = []
        for place in self._places(requirement):
            pool = pool_of(self._config, place)
            if pool not in seen:
                seen.add(pool)
                if self._free(pool) >= size:
                    chosen.append(place)
                if len(chosen) == needed:
                    return chosen
        if not seen and (requirement.requisite or requirement.preferred):
            raise Status(StatusCode.RESOURCE_EXHAUSTED, "None of the requested segments has storage for this class.")
        if len(seen) < needed:
            raise invalid(
                f"A {self._scope} volume needs {needed} zones, but the request allows {len(seen)}. "
                "Allow more in the class, and do not use --strict-topology."
            )
        raise Status(StatusCode.RESOURCE_EXHAUSTED, f"No room for {size} bytes in {', '.join(sorted(seen)[:10])}.")

    def room(self, segment: Segment) -> list[int]:
        """The free bytes of each pool that serves the segment. An empty segment stands for everywhere."""
        requirement = csi.TopologyRequirement(requisite=[csi.Topology(segments=segment)] if segment else [])
        return [self._free(pool) for pool in {pool_of(self._config, place) for place in self._places(requirement)}]

    def _free(self, pool: str) -> int:
        return max(0, self._config.pools.get(pool, self._config.capacity) - self._used.get(pool, 0))

    def _places(self, requirement: csi.TopologyRequirement) -> Iterator[Segment]:
        if not self._config.topology:
            return iter([{}])
        named = chain(requirement.preferred, requirement.requisite)
        # Without requisite segments, the preferred ones are only a wish.
        segments = chain((dict(place.segments) for place in named), () if requirement.requisite else self._configured())
        return (self._narrow(segment) for segment in segments if self._exists(segment))

    def _configured(self) -> list[Segment]:
        config = self._config
        if config.per_node:
            return [config.node_segment()]
        values = {config.zone_key: self._zones or config.zones, config.rack_key: config.racks}
        axes = [[(key, value) for value in values[key]] for key in values if values[key]]
        return [dict(pairs) for pairs in product(*axes)]

    def _exists(self, segment: Segment) -> bool:
        config = self._config
        limits = (
            (config.zone_key, self._zones or config.zones),
            (config.rack_key, config.racks),
            (config.node_key, [config.node_id] if config.per_node else []),
        )
        return all(segment[key] in allowed for key, allowed in limits if allowed and key in segment)

    def _narrow(self, segment: Segment) -> Segment:
        config = self._config
        if config.per_node:
            return config.node_segment()
        keys = {
            "segment": list(segment),
            "local": [config.node_key],
            "rack": [config.zone_key, config.rack_key],
        }.get(self._scope, [config.zone_key])
        for key in keys:
            if key not in segment:
                raise invalid(f"A {self._scope} volume needs the topology key {key}, which the request does not have.")
        return {key: segment[key] for key in keys}
