"""A cluster's state with the indexes that the analysis needs, each built when first used.

Only `plan` changes a cluster, and only through `place`, `evict` and `bind`, which keep the indexes right.
"""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property

from msgspec.structs import replace

from provisioner.diagnose.scheduler.forecast.sidecar_model import SidecarModel
from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.pods.index import PodIndex
from provisioner.diagnose.scheduler.volumes.binding import FreeVolumes
from provisioner.diagnose.scheduler.volumes.capacity import Capacities
from provisioner.diagnose.scheduler.volumes.limits import VolumeLimits
from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.diagnose.state.evidence import Evidence
from provisioner.diagnose.state.sidecars import InstalledSidecar
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.selectors import without_fields
from provisioner.kube.api.types import Claim, Expression, NodeSelector, SelectorTerm, StorageClass, Volume
from provisioner.sidecar.settings import Settings
from provisioner.topology.allowed import choices_of
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, ZONE
from provisioner.topology.zone_labels import PLACE_LABELS, labels_admit
from provisioner.volumes.builder import source_of
from provisioner.volumes.disks import handle_if_readable
from provisioner.volumes.drivers import driver_behind, plugin_of
from provisioner.volumes.index import Blocker, VolumeIndex
from provisioner.volumes.sources import VolumeSnapshot
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT

_MIGRATED = "storage.alpha.kubernetes.io/migrated-plugins"
_ALIKE = 0.94  # efs.csi.aws.com, a driver of its own, scores 0.93 against ebs.csi.aws.com.


def required_of(volume: Volume) -> NodeSelector | None:
    return volume.spec.node_affinity.required if volume.spec.node_affinity else None


def translated_affinity(volume: Volume) -> NodeSelector | None:
    """An in-tree PV's node affinity in its CSI driver's zone key. None for any other PV."""
    if volume.spec.csi:
        return None
    required, plugin = without_fields(required_of(volume)), plugin_of(volume.spec)
    if required is None or plugin is None or not plugin.zone_key:
        return None
    keys = {ZONE: plugin.zone_key, BETA_ZONE: plugin.zone_key, BETA_REGION: REGION}
    terms = (
        SelectorTerm(tuple(replace(one, key=keys.get(one.key, one.key)) for one in term.match_expressions))
        for term in required.node_selector_terms
    )
    return NodeSelector(tuple(terms))


class Cluster:
    """`settings` are the flags of any sidecar that is not among the `installed` ones."""

    def __init__(self, state: ClusterState, settings: Settings, installed: Sequence[InstalledSidecar] = ()) -> None:
        self.state = state
        self.nodes = Nodes(state.nodes)
        self.sidecar = SidecarModel(state, self.nodes, settings, installed)
        self.evidence = Evidence(state, installed)
        self.capacities = Capacities(state, self.nodes)
        self.free_volumes = FreeVolumes(state, self.nodes)
        self._with_driver: dict[str, NodeSet] = {}
        self._volume_indexes: dict[str, VolumeIndex] = {}
        self._migrated: dict[str, NodeSet] = {}
        self._selected: dict[NodeSelector | None, NodeSet] = {}
        self._admitted: dict[tuple[str | None, ...], NodeSet] = {}

    @cached_property
    def pod_index(self) -> PodIndex:
        return PodIndex(self.state, self.nodes)

    @cached_property
    def limits(self) -> VolumeLimits:
        return VolumeLimits(self.state, self.nodes)

    def users(self, claim: Claim) -> list[Pod]:
        """The pods that name the claim, whatever their state."""
        return self.users_of(key_of(claim))

    def users_of(self, claim: Key) -> list[Pod]:
        return self._users.get(claim, [])

    def pending_clones_of(self, claim: Claim) -> list[Claim]:
        return self._pending_clones.get(key_of(claim), [])

    def snapshots_of(self, claim: Claim) -> list[VolumeSnapshot]:
        return self.snapshots_taken_of(key_of(claim))

    def snapshots_taken_of(self, claim: Key) -> list[VolumeSnapshot]:
        return self._snapshots.get(claim, [])

    def place(self, pod: Pod) -> None:
        self.pod_index.add(pod)
        self.limits.add(pod)

    def evict(self, key: Key) -> Pod | None:
        """Takes a pod off its node, and returns it if it was on one."""
        pod = self.pod_index.pods.get(key)
        self.pod_index.remove(key)
        self.limits.remove(key)
        return pod

    def bind(self, claim: Claim, volume: Volume) -> None:
        name = volume.metadata.name
        self.free_volumes.take(name)
        self.state.volumes[name] = replace(volume, spec=replace(volume.spec, claim_ref=claim.reference))
        self.state.claims[key_of(claim)] = replace(claim, spec=replace(claim.spec, volume_name=name))

    def by_stored_affinity(self, volume: Volume) -> NodeSet:
        required = required_of(volume)
        if (selected := self._selected.get(required)) is None:
            selected = self._selected[required] = self.nodes.selected(without_fields(required))
        return selected

    def by_affinity(self, volume: Volume) -> NodeSet:
        """On nodes that have moved an in-tree plugin to CSI, its bound PVs are judged by the driver's zone key."""
        as_stored = self.by_stored_affinity(volume)
        if (translated := translated_affinity(volume)) is None:
            return as_stored
        migrated = self.migrated_nodes(volume)
        return (as_stored - migrated) | (self.nodes.selected(translated) & migrated)

    def by_labels(self, volume: Volume) -> NodeSet:
        """The nodes that a PV's zone and region labels admit."""
        labels = volume.metadata.labels
        question = tuple(map(labels.get, PLACE_LABELS))
        if question not in self._admitted:
            admitted = (names for example, names in self._by_place if labels_admit(labels, example))
            self._admitted[question] = self.nodes.union(admitted)
        return self._admitted[question]

    def reaching(self, volume: Volume) -> NodeSet:
        return self.by_affinity(volume) & self.by_labels(volume)

    def allowed_by(self, storage_class: StorageClass) -> NodeSet:
        """As the scheduler reads allowedTopologies: label for label."""
        if not storage_class.allowed_topologies:
            return self.nodes.all
        terms = (
            SelectorTerm(tuple(Expression(key, tuple(values)) for key, values in choices.items()))
            for choices in choices_of(storage_class.allowed_topologies)
        )
        return self.nodes.selected(NodeSelector(tuple(terms)))

    def with_driver(self, driver: str) -> NodeSet:
        if driver not in self._with_driver:
            index = self.sidecar.index(driver)
            self._with_driver[driver] = self.nodes.named(n for n in index.nodes if index.keys_of(n) is not None)
        return self._with_driver[driver]

    def driver_like(self, name: str) -> str:
        """The registered driver that this name misspells, or ""."""
        return next(iter(get_close_matches(name[:100], self.registered_drivers, 1, _ALIKE)), "")

    def deletion_blocker(self, volume: Volume) -> Blocker | None:
        """Why the sidecar would not delete the disk of this CSI or in-tree PV."""
        driver = driver_behind(volume)
        if driver not in self._volume_indexes:
            self._volume_indexes[driver] = VolumeIndex.of(
                driver, self.state.volumes.values(), self.state.attachments.values()
            )
        return self._volume_indexes[driver].deletion_blocker(volume.metadata.name, handle_if_readable(volume, driver))

    def migrated_nodes(self, volume: Volume) -> NodeSet:
        """The nodes that leave the in-tree plugin of this PV to its CSI driver."""
        plugin = plugin_of(volume.spec)
        if plugin is None:
            return self.nodes.none
        if plugin.name not in self._migrated:
            self._migrated[plugin.name] = self.nodes.named(
                name
                for name, csi_node in self.state.csi_nodes.items()
                if plugin.name in csi_node.metadata.annotations.get(_MIGRATED, "").split(",")
            )
        return self._migrated[plugin.name]

    @cached_property
    def registered_drivers(self) -> set[str]:
        return {entry.name for csi_node in self.state.csi_nodes.values() for entry in csi_node.spec.drivers or ()}

    @cached_property
    def _users(self) -> dict[Key, list[Pod]]:
        users = defaultdict(list)
        for pod in self.state.pods_with_claims():
            for name in dict.fromkeys(pod.claim_names):
                users[pod.metadata.namespace, name].append(pod)
        return users

    @cached_property
    def _pending_clones(self) -> dict[Key, list[Claim]]:
        clones = defaultdict(list)
        for claim in self.state.claims.values():
            source = source_of(claim)
            if source and source.kind == CLAIM and claim.status.phase != "Bound":
                clones[source.namespace, source.name].append(claim)
        return clones

    @cached_property
    def _snapshots(self) -> dict[Key, list[VolumeSnapshot]]:
        snapshots = defaultdict(list)
        for snapshot in self.state.tables[SNAPSHOT].values():
            snapshots[snapshot.metadata.namespace, snapshot.spec.source.persistent_volume_claim_name].append(snapshot)
        return snapshots

    @cached_property
    def _by_place(self) -> list[tuple[dict[str, str], NodeSet]]:
        """The nodes that agree in their zone and region labels, with the labels of one of them."""
        alike = defaultdict(list)
        for name, labels in self.nodes.labels.items():
            alike[tuple(map(labels.get, PLACE_LABELS))].append(name)
        return [(self.nodes.labels[names[0]], self.nodes.named(names)) for names in alike.values()]
