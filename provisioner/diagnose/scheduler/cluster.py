"""A snapshot with the indexes that the analysis needs, each built when first used."""

from collections import defaultdict
from functools import cached_property

import msgspec
from msgspec.structs import replace

from provisioner.diagnose.scheduler.forecast import Sidecar, plugin_of
from provisioner.diagnose.scheduler.nodes import Names, Nodes
from provisioner.diagnose.scheduler.pod_index import PodIndex
from provisioner.diagnose.snapshot.snapshot import Key, Snapshot, key_of
from provisioner.kube.api.selectors import Selector, matches
from provisioner.kube.api.types import Claim, Expression, NodeSelector, SelectorTerm, StorageClass, Volume
from provisioner.topology.affinity import ZONE_JOINT
from provisioner.topology.allowed import choices_of
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, STANDARD, ZONE

_PLACE_LABELS = (ZONE, REGION, BETA_ZONE, BETA_REGION)
_MIGRATED = "storage.alpha.kubernetes.io/migrated-plugins"


def required_of(volume: Volume) -> NodeSelector | None:
    return volume.spec.node_affinity.required if volume.spec.node_affinity else None


def place_labels(volume: Volume) -> dict[str, list[str]]:
    """The scheduler ignores a label with an empty part."""
    found = ((key, volume.metadata.labels.get(key, "").split(ZONE_JOINT)) for key in _PLACE_LABELS)
    return {key: values for key, values in found if all(values)}


def is_reserved_for(volume: Volume, claim: Claim) -> bool:
    owner, uid = volume.spec.claim_ref, claim.metadata.uid
    if owner is None or (owner.namespace or claim.metadata.namespace, owner.name) != key_of(claim):
        return False
    return owner.uid in ("", uid) or (not uid and volume.status.phase not in ("Released", "Failed"))


class Cluster:
    def __init__(self, snapshot: Snapshot, sidecar: Sidecar) -> None:
        self.snapshot, self.sidecar = snapshot, sidecar
        self.nodes = Nodes(snapshot.nodes)
        self._with_driver: dict[str, Names] = {}
        self._migrated: dict[str, Names] = {}
        self._labelled: dict[str, Names] = {}
        self._served: dict[Key, Names] = {}

    @cached_property
    def pod_index(self) -> PodIndex:
        return PodIndex(self.snapshot)

    @cached_property
    def _offers(self) -> dict[tuple[str, str], list[str]]:
        """PVs by their class and the name of the claim that they are reserved for, the smallest first."""
        found = defaultdict(list)
        for name, volume in sorted(self.snapshot.volumes.items(), key=lambda item: (item[1].size, item[0])):
            found[volume.class_name, volume.spec.claim_ref.name if volume.spec.claim_ref else ""].append(name)
        return dict(found)

    def candidates(self, claim: Claim) -> list[Volume]:
        """The PVs that the claim could bind to, the best first. One that is reserved for it is the only one."""
        volumes, class_name = self.snapshot.volumes, self.snapshot.class_name_of(claim)

        def fitting(owner: str) -> list[Volume]:
            return [
                volume
                for volume in (volumes[name] for name in self._offers.get((class_name, owner), ()))
                if volume.size >= claim.size
                and volume.spec.volume_mode == claim.spec.volume_mode
                and (volume.spec.volume_attributes_class_name or "") == (claim.spec.volume_attributes_class_name or "")
                and not volume.metadata.deletion_timestamp
            ]

        if reserved := [volume for volume in fitting(claim.metadata.name) if is_reserved_for(volume, claim)]:
            return reserved[:1]
        try:
            selector = msgspec.convert(claim.spec.selector or {}, Selector)
        except msgspec.ValidationError:
            return []
        return [
            volume
            for volume in fitting("")
            if volume.spec.claim_ref is None
            and volume.status.phase in ("", "Available")
            and set(claim.spec.access_modes) <= set(volume.spec.access_modes)
            and matches(selector, volume.metadata.labels)
        ]

    def by_affinity(self, volume: Volume, as_stored: bool = False) -> Names:
        """On nodes that have moved an in-tree plugin to CSI, its bound PVs are judged by the driver's zone key."""
        if (required := required_of(volume)) is None:
            return self.nodes.all
        terms = required.node_selector_terms
        # The scheduler matches a PV against a node's labels alone, and passes over matchFields.
        if any(term.match_fields and not term.match_expressions for term in terms):
            return self.nodes.all
        found = self.nodes.selected(NodeSelector(tuple(SelectorTerm(term.match_expressions) for term in terms)))
        if as_stored or volume.spec.csi or not (plugin := plugin_of(volume)) or not plugin.zone_key:
            return found
        keys = {ZONE: plugin.zone_key, BETA_ZONE: plugin.zone_key, BETA_REGION: REGION}
        moved = (tuple(replace(e, key=keys.get(e.key, e.key)) for e in term.match_expressions) for term in terms)
        migrated = self._migrated_nodes(plugin.name)
        return (found - migrated) | (self.nodes.selected(NodeSelector(tuple(map(SelectorTerm, moved)))) & migrated)

    def by_labels(self, volume: Volume) -> Names:
        """A node without any zone or region label passes. A PV's beta label is met by a node's standard one."""
        if not (labels := place_labels(volume)):
            return self.nodes.all
        if (question := repr(labels)) not in self._labelled:
            nodes, found = self.nodes, set(self.nodes.all)
            for key, values in labels.items():
                found &= nodes.within(key, values) | (nodes.within(STANDARD.get(key, key), values) - nodes.having(key))
            self._labelled[question] = found | nodes.all.difference(*map(nodes.having, _PLACE_LABELS))
        return self._labelled[question]

    def reaching(self, volume: Volume) -> Names:
        by_affinity, by_labels = self.by_affinity(volume), self.by_labels(volume)
        return by_affinity if by_labels is self.nodes.all else by_affinity & by_labels

    def allowed_by(self, storage_class: StorageClass) -> Names:
        """As the scheduler reads allowedTopologies: label for label."""
        if not storage_class.allowed_topologies:
            return self.nodes.all
        terms = (
            SelectorTerm(tuple(Expression(key, tuple(sorted(values))) for key, values in choices.items()))
            for choices in choices_of(storage_class.allowed_topologies)
        )
        return self.nodes.selected(NodeSelector(tuple(terms)))

    def with_driver(self, driver: str) -> Names:
        if driver not in self._with_driver:
            index = self.sidecar.index(driver)
            self._with_driver[driver] = {name for name in self.nodes.all if index.keys_of(name) is not None}
        return self._with_driver[driver]

    def pools(self, storage_class: StorageClass, size: int) -> dict[Key, Names] | None:
        """The CSIStorageCapacity objects with room, and their nodes. None if capacity does not count for the class."""
        snapshot, driver = self.snapshot, self.snapshot.drivers.get(storage_class.provisioner)
        if not (driver and driver.spec.storage_capacity and size) or "CSIStorageCapacity" in snapshot.unread:
            return None
        found = {}
        for key, pool in snapshot.capacities.items():
            if pool.storage_class_name == storage_class.metadata.name and pool.largest >= size:
                if key not in self._served:
                    self._served[key] = self.nodes.matching(pool.node_topology)
                found[key] = self._served[key]
        return found

    def _migrated_nodes(self, plugin: str) -> Names:
        if plugin not in self._migrated:
            lists = (
                (name, one.metadata.annotations.get(_MIGRATED, "")) for name, one in self.snapshot.csi_nodes.items()
            )
            self._migrated[plugin] = {name for name, plugins in lists if plugin in plugins.split(",")}
        return self._migrated[plugin]
