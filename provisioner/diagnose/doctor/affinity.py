"""PVs that work today, but whose node affinity lets a pod go to the wrong node, or will fail on the nodes to come."""

from collections.abc import Iterator
from functools import cached_property

from provisioner.diagnose.doctor.keys import vendor_key_harm
from provisioner.diagnose.doctor.nodes import ordinary_nodes_without
from provisioner.diagnose.doctor.reports import DriverReport, Finding, Severity, about_volume
from provisioner.diagnose.scheduler.cluster import Cluster, required_of
from provisioner.diagnose.scheduler.volumes.reach import is_node_local
from provisioner.diagnose.wording import listed
from provisioner.kube.api.types import PROVISIONED_BY, NodeSelector, Volume
from provisioner.topology.autoscalers import WELL_KNOWN, scaling_from_zero
from provisioner.topology.guard import guarded_affinity, place_keys
from provisioner.topology.original import ORIGINAL_TOPOLOGY, original_segments
from provisioner.topology.presets import PRESETS
from provisioner.topology.zone_labels import enforced_labels

# Drivers register these to tell machines apart, not the places of disks.
_NOT_PLACES = ("kubernetes.io/os", "kubernetes.io/arch")
_ADD_GUARD = "`csi-provisioner upgrade-volumes --guard` plans how to give the PV the guard that new ones have."
_CONVERT = "`csi-provisioner upgrade-volumes --vendor-keys` plans how to convert the PV."


class AffinityAudit:
    """Audits the PVs of one driver, or with an empty name those that no CSI driver serves."""

    def __init__(self, cluster: Cluster, driver: str, report: DriverReport | None) -> None:
        self._cluster = cluster
        self._driver = driver
        self._keys = report.keys if report else []
        self._guarded: dict[tuple[NodeSelector | None, str], NodeSelector | None] = {}

    def findings(self, volume: Volume) -> Iterator[Finding]:
        """For a PV that some node can use."""
        yield from self._nodes_without_driver(volume)
        yield from self._missing_affinity(volume)
        yield from self._unregistered_keys(volume)
        yield from self._vendor_keys(volume)

    @cached_property
    def _driverless(self) -> set[str]:
        return ordinary_nodes_without(self._cluster, self._driver) if self._driver else set()

    def _with_guard(self, volume: Volume) -> NodeSelector | None:
        """None unless the PV lacks the guard. Thousands of PVs have the same few affinities."""
        original = volume.metadata.annotations.get(ORIGINAL_TOPOLOGY)
        if not original or not volume.spec.csi:
            return None
        alike = required_of(volume), original
        if alike not in self._guarded:
            sidecar = self._cluster.sidecar
            self._guarded[alike] = guarded_affinity(volume, sidecar.index(self._driver), sidecar.policy)
        return self._guarded[alike]

    def _nodes_without_driver(self, volume: Volume) -> Iterator[Finding]:
        """It is a problem for a translated PV, whose driver's own key would have kept those nodes out."""
        reaching = self._cluster.reaching(volume)
        exposed = {name for name in self._driverless if name in reaching}
        guarded = self._with_guard(volume)
        if exposed:
            message = (
                f"It admits {listed('node', exposed)}, where the driver {self._driver} does not run. "
                "A pod that is scheduled there cannot mount it."
            )
            remedy = "Run the driver's node plugin there, or give those nodes a NoSchedule taint."
            if guarded and exposed.isdisjoint(self._cluster.nodes.selected(guarded)):
                remedy += f" Or keep them out: {_ADD_GUARD}"
            severity: Severity = "problem" if ORIGINAL_TOPOLOGY in volume.metadata.annotations else "warning"
            yield about_volume("volume-driver", severity, volume, message, remedy)
        elif guarded:
            message = (
                f"Its node affinity has the standard label without the guard, so it admits a node that joins later "
                f"without the driver {self._driver}. A pod that is scheduled there cannot mount it."
            )
            yield about_volume("volume-no-guard", "warning", volume, message, _ADD_GUARD)

    def _missing_affinity(self, volume: Volume) -> Iterator[Finding]:
        if required_of(volume) or enforced_labels(volume.metadata.labels):
            return
        dividing = [key.key for key in self._keys if len(key.values) > 1 and key.key not in _NOT_PLACES]
        if dividing:
            message = (
                f"It has no node affinity, though the nodes of {self._driver} differ in {dividing[0]}. "
                "If its disk is in one place, a pod can be scheduled where it cannot attach."
            )
            remedy = "If so, add spec.nodeAffinity to the PV. `csi-provisioner webhook` does that for new PVs."
            yield about_volume("volume-no-affinity", "warning", volume, message, remedy)

    def _unregistered_keys(self, volume: Volume) -> Iterator[Finding]:
        """The kubelet labels a node only with the keys that the driver registers there, and never removes a label."""
        if not self._keys:
            return
        registered = {key.key for key in self._keys}
        for key in sorted(_keys_from_driver(volume) - registered - WELL_KNOWN):
            message = (
                f"Its node affinity needs the label {key}, which the driver {self._driver} no longer registers. "
                "New nodes do not get that label, so the PV is stranded when today's nodes are replaced."
            )
            remedy = f"Have new nodes in the disk's place labelled with {key}, for as long as such a PV exists."
            yield about_volume("volume-stale-key", "warning", volume, message, remedy)

    @cached_property
    def _keys_with_standard_label(self) -> set[str]:
        suggested = (key.key for key in self._keys if key.suggested_label)
        return {*PRESETS.get(self._driver, ()), *self._cluster.sidecar.policy.key_map, *suggested} - WELL_KNOWN

    def _vendor_keys(self, volume: Volume) -> Iterator[Finding]:
        """A key for which there is no standard label, such as a rack's, is as good as it can be."""
        for key in sorted(place_keys(required_of(volume)) & self._keys_with_standard_label):
            severity = vendor_key_harm(self._cluster, key)
            if severity and not is_node_local(self._cluster, volume):
                message = f"Its node affinity uses {key}, and not the standard label. {scaling_from_zero(key).effect}"
                yield about_volume("volume-vendor-key", severity, volume, message, _CONVERT)


def _keys_from_driver(volume: Volume) -> set[str]:
    """The labels that a provisioned PV requires because its driver reported them, and not because a person chose so."""
    required = required_of(volume)
    annotations = volume.metadata.annotations
    if required is None or not volume.spec.csi or PROVISIONED_BY not in annotations:
        return set()
    expressions = (each for term in required.node_selector_terms for each in term.match_expressions)
    needed = {each.key for each in expressions if each.operator in ("In", "Exists")}
    originals = original_segments(annotations)
    return needed if originals is None else needed & {key for place in originals for key, _ in place}
