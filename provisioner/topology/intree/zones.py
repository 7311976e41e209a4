"""An in-tree PV says where it is under Kubernetes' own zone and region labels."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, ZONE, short_list
from provisioner.topology.zone_labels import ZONE_JOINT

_MAX_LABEL = 63
Expressions = list[dict[str, Any]]


class NotConvertible(ValueError):
    """A volume has no in-tree form, or no CSI form. The text is a clause, which the plugin puts into a Refusal."""


class ZoneNames(Struct, frozen=True):
    """A cloud whose zones are named after their region."""

    example: str
    patterns: tuple[str, ...]  # The group of each is the region.

    def region(self, zones: Iterable[str]) -> str:
        regions = sorted({self._region(zone) for zone in zones})
        if not regions:
            raise NotConvertible("its topology names no zone")
        if len(regions) > 1:
            raise NotConvertible(f"its zones are in several regions ({short_list(regions)})")
        return regions[0]

    def region_if_known(self, zones: Iterable[str]) -> str:
        try:
            return self.region(zones)
        except NotConvertible:
            return ""

    def _region(self, zone: str) -> str:
        for pattern in self.patterns:
            if found := re.fullmatch(pattern, zone):
                return found[1]
        raise NotConvertible(f"its zone {zone!r} is not named like {self.example}, so its region is unknown")


AWS_ZONES = ZoneNames(
    "us-east-1a",
    (
        r"((?:[^-]*-){2,3}[^-])[^-]",  # us-east-1a, us-gov-west-1a
        r"([^-]*-[^-]*-[^-]*)(?:(?:-[^-]*){2}){1,2}",  # Local: us-west-2-lax-1a. Wavelength: us-east-1-wl1-bos-wlz-1.
    ),
)
GCE_ZONES = ZoneNames("us-central1-a", (r"([^-]*-[^-]*)-[^-]*",))


class Zoning(Struct, frozen=True):
    """How a plugin's PVs get their region: from the zone's name, from a key of the driver, or not at all."""

    names: ZoneNames | None = None
    region_key: str = ""
    joins_zones: bool = True  # Otherwise the label names only the first zone.

    def apply(self, pv: dict[str, Any], zone_key: str) -> None:
        """Rewrites the PV's affinity and adds its labels, in place."""
        required = (pv["spec"].get("nodeAffinity") or {}).get("required") or {}
        terms: list[Expressions] = [t.setdefault("matchExpressions", []) for t in required.get("nodeSelectorTerms", ())]
        zone, region = self._rename_keys(terms, zone_key)
        for term in terms:
            if self.names and not _values([term], region):
                term.append({"key": region, "operator": "In", "values": [self.names.region(_values([term], zone))]})
        zones = _values(terms, zone)
        if zones:
            _label(pv, zone, ZONE_JOINT.join(zones) if self.joins_zones else zones[0])
        regions = _values(terms, region)
        if (self.names and len(regions) == 1) or (self.region_key and regions):
            _label(pv, region, regions[0])

    def _rename_keys(self, terms: list[Expressions], zone_key: str) -> tuple[str, str]:
        """Returns the zone and region labels that replaced the driver's keys: the beta ones if the PV uses those."""
        expressions = [expression for term in terms for expression in term]
        keys = {expression["key"] for expression in expressions}
        zone, region = (BETA_ZONE, BETA_REGION) if BETA_ZONE in keys and ZONE not in keys else (ZONE, REGION)
        labels = {zone_key: zone, self.region_key: region}
        for expression in expressions:
            expression["key"] = labels.get(expression["key"], expression["key"])
        return zone, region


def _values(terms: list[Expressions], key: str) -> list[str]:
    return sorted({value for term in terms for e in term if e["key"] == key for value in e.get("values", ())})


def _label(pv: dict[str, Any], key: str, value: str) -> None:
    """The API server would refuse the whole PV for a label that is too long."""
    if len(value) <= _MAX_LABEL:
        pv["metadata"].setdefault("labels", {}).setdefault(key, value)
