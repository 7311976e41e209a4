"""What all in-tree plugins do alike. A row of the table says where one differs."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.kube.api.types import Expression, StorageClass, TopologyTerm, Volume
from provisioner.topology.intree.sources import InTreeSource
from provisioner.topology.intree.zones import NotConvertible, Zoning
from provisioner.topology.segments import BETA_ZONE, ZONE


class Plugin(Struct, frozen=True, eq=False):
    name: str
    driver: str
    source: InTreeSource
    zone_key: str = ""  # The driver's topology key for zones; empty if it has none.
    zoning: Zoning | None = None  # None: the stored PV keeps the driver's keys.
    zone_parameters: bool = False  # Whether `zone` and `zones` stand for allowedTopologies.
    zone_value: Callable[[str], str] = str  # From a class's zone to the driver's.
    # In-tree plugins ignored the case of parameters, so these two tables have lower-case keys.
    renames: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    implies: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    always: Mapping[str, str] = field(default_factory=dict)
    drops_unknown: bool = False
    copies: bool = False  # Whether its classes can restore and clone.

    def translate_class(self, storage_class: StorageClass) -> StorageClass:
        """The class with parameters and allowedTopologies as the CSI driver wants them."""
        given = dict(sorted(storage_class.parameters.items()))
        allowed = storage_class.allowed_topologies
        for key in [key for key in given if self.zone_parameters and key.lower() in ("zone", "zones")]:
            if storage_class.allowed_topologies:
                raise Refusal(
                    f"Class {storage_class.metadata.name} has both the parameter {key} and allowedTopologies.",
                    "Create it again with only one of the two.",
                )
            value = given.pop(key)
            zones = value.split(",") if key.lower() == "zones" else [value]
            allowed = (TopologyTerm((Expression(self.zone_key, tuple(zones)),)),)
        terms = tuple(TopologyTerm(tuple(map(self._expression, term.match_label_expressions))) for term in allowed)
        return replace(storage_class, parameters=self._parameters(given), allowed_topologies=terms)

    def to_in_tree(self, pv: dict[str, Any]) -> dict[str, Any]:
        """The PV to store for this CSI PV, which is left unchanged."""
        stored = deepcopy(pv)
        csi = stored["spec"].pop("csi")
        try:
            self.source.store(csi, stored)
            if self.zoning:
                self.zoning.apply(stored, self.zone_key)
        except NotConvertible as cause:
            raise Refusal(
                f"Volume {csi['volumeHandle']} cannot be stored as a {self.name} volume: {cause}.",
                f"Use a class whose provisioner is {self.driver}.",
            ) from None
        return stored

    def handle(self, volume: Volume) -> str | None:
        """The driver's id for a PV with this plugin's source, and None for any other PV."""
        source = self.source.of(volume.spec)
        if source is None:
            return None
        try:
            return self.source.handle(source, volume)
        except NotConvertible as cause:
            raise Refusal(
                f"PV {volume.metadata.name} names no disk that {self.driver} can find: {cause}.",
                "Correct the PV. If its data can go, delete the disk and the PV by hand instead.",
            ) from None

    def _parameters(self, given: Mapping[str, str]) -> dict[str, str]:
        kept: dict[str, str] = {}
        derived = dict(self.always)
        for key, value in given.items():
            if key.lower() in self.renames:
                derived |= dict.fromkeys(self.renames[key.lower()], value)
            elif not self.drops_unknown:
                kept[key] = value
            derived |= self.implies.get(key.lower(), {})
        return derived | kept  # What the class spells out wins.

    def _expression(self, expression: Expression) -> Expression:
        if self.zone_key and expression.key in (ZONE, BETA_ZONE, self.zone_key):
            return Expression(self.zone_key, tuple(map(self.zone_value, expression.values)))
        return expression
