"""The zones of nodes and of PVs, as an operator names them. No I/O."""

from collections.abc import Mapping

from msgspec.structs import replace

from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, Volume, VolumeAffinity
from provisioner.topology.segments import BETA_ZONE, ZONE
from provisioner.topology.zone_labels import enforced_labels


def _names_zone(key: str) -> bool:
    return key.endswith("/zone")


class Zones:
    """They go by the standard label or, if no node has that, by a driver's own. With neither, "" is the only zone."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        nodes = cluster.nodes
        others = sorted({key for labels in nodes.labels.values() for key in labels if _names_zone(key)})
        self._key = next((key for key in (ZONE, BETA_ZONE, *others) if nodes.having(key)), "")
        self.nodes: Mapping[str, NodeSet] = nodes.domains(self._key) if self._key else {"": nodes.all}

    def of(self, volume: Volume) -> list[str]:
        """Empty for a PV that is not tied to zones. One whose zone has no nodes left says where it is itself."""
        affinity, labels = volume.spec.node_affinity, enforced_labels(volume.metadata.labels)
        if not (affinity and affinity.required) and not labels:
            return []
        if reaching := self._cluster.reaching(volume):
            return sorted(zone for zone, nodes in self.nodes.items() if zone and not nodes.isdisjoint(reaching))
        terms = affinity.required.node_selector_terms if affinity and affinity.required else ()
        listed = [(each.key, each.values) for term in terms for each in term.match_expressions if each.operator == "In"]
        return sorted({zone for key, values in (*listed, *labels.items()) if _names_zone(key) for zone in values})

    def reaches(self, volume: Volume, zone: str) -> bool:
        return not self.nodes[zone].isdisjoint(self._cluster.reaching(volume))

    def as_if_in(self, volume: Volume, zone: str) -> Volume:
        term = SelectorTerm((Expression(self._key, (zone,)),))
        affinity = VolumeAffinity(NodeSelector((term,))) if zone else None
        metadata = replace(volume.metadata, labels={}, annotations={})
        return replace(volume, metadata=metadata, spec=replace(volume.spec, node_affinity=affinity))
