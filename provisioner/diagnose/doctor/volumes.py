"""PVs that no node can use, that a pod may be scheduled away from, or that share a disk."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from provisioner.diagnose.doctor.nodes import ordinary_nodes_without
from provisioner.diagnose.doctor.reports import DriverReport, Finding, Severity
from provisioner.diagnose.scheduler.cluster import Cluster, required_of
from provisioner.diagnose.wording import describe_terms, domains, listed
from provisioner.kube.api.types import Volume
from provisioner.topology.autoscalers import WELL_KNOWN, scaling_from_zero
from provisioner.topology.guard import place_keys
from provisioner.topology.original import ORIGINAL_TOPOLOGY
from provisioner.topology.presets import PRESETS
from provisioner.topology.segments import HOSTNAME
from provisioner.topology.zone_labels import enforced_labels
from provisioner.volumes.disks import VolumesByDisk, disk_behind, handle_if_readable

_NAMES_A_NODE = re.compile(r"(node|host)(-?name|-?id)?$", re.IGNORECASE)
# Drivers register these to tell machines apart, not the places of disks.
_NOT_PLACES = ("kubernetes.io/os", "kubernetes.io/arch")


class VolumeAudit:
    """Audits the PVs of one driver, or with an empty name those that no CSI driver serves."""

    def __init__(self, cluster: Cluster, driver: str, report: DriverReport | None) -> None:
        self._cluster = cluster
        self._driver = driver
        self._keys = report.keys if report else []

    def findings(self, volumes: Iterable[Volume]) -> Iterator[Finding]:
        for volume in volumes:
            if unusable := self._why_unusable(volume):
                yield unusable
            else:
                yield from self._nodes_without_driver(volume)
                yield from self._missing_affinity(volume)
            yield from self._vendor_keys(volume)

    def _why_unusable(self, volume: Volume) -> Finding | None:
        cluster = self._cluster
        if plugin := volume.spec.removed_plugin:
            message = f"It needs the in-tree plugin {plugin}, which has been removed from Kubernetes."
            remedy = "Install a CSI driver for that storage, and create a PV of that driver for the same disk."
            return _finding("volume-driver", "problem", volume, message, remedy)
        if not cluster.state.nodes:
            return None
        lacks_driver = self._driver and cluster.state.knows("CSINode") and not cluster.with_driver(self._driver)
        # An in-tree PV is matched by its driver's key, which no node has until the driver runs there.
        if lacks_driver and cluster.by_stored_affinity(volume) & cluster.by_labels(volume):
            migrated = "" if volume.spec.csi else "Kubernetes hands this in-tree volume to a CSI driver. "
            message = f"{migrated}No node has its driver, {self._driver}, so no pod can mount it."
            return _finding("volume-driver", "problem", volume, message, "Install the driver.")
        reaching = cluster.reaching(volume)
        if not reaching:
            return self._unreachable(volume)
        if self._driver and cluster.state.knows("CSINode") and reaching.isdisjoint(cluster.with_driver(self._driver)):
            message = f"Only {listed('node', reaching)} can reach it, and the driver {self._driver} does not run there."
            return _finding("volume-driver", "problem", volume, message, "Run the driver's node plugin there.")
        return None

    def _unreachable(self, volume: Volume) -> Finding:
        required = required_of(volume)
        if required is None or self._cluster.by_affinity(volume):
            places = " and ".join(
                domains(key, values) for key, values in enforced_labels(volume.metadata.labels).items()
            )
            message = f"It is labelled with {places}, which matches no node."
            return _finding("volume-unreachable", "problem", volume, message, "Correct its labels, or add a node.")
        if any(map(self._names_a_node, _affinity_keys(volume))):
            message = f"It has outlived its node: no node has {describe_terms(required)}."
            if claim := volume.spec.claim_ref:
                message += f" It is the volume of claim {claim.namespace}/{claim.name}."
            remedy = "Bring the node back. If its data is gone for good, delete the claim, the PV and its finalizers."
            return _finding("volume-outlived-node", "problem", volume, message, remedy)
        message = f"It needs {describe_terms(required)}, which matches no node."
        remedy = "Add a node with those labels. If the driver has changed its keys, give nodes the old labels too."
        return _finding("volume-unreachable", "problem", volume, message, remedy)

    def _names_a_node(self, key: str) -> bool:
        if key == HOSTNAME or _NAMES_A_NODE.search(key):
            return True
        nodes_by_value = self._cluster.nodes.domains(key)
        return bool(nodes_by_value) and all(names == {value} for value, names in nodes_by_value.items())

    @cached_property
    def _driverless(self) -> set[str]:
        return ordinary_nodes_without(self._cluster, self._driver) if self._driver else set()

    def _nodes_without_driver(self, volume: Volume) -> Iterator[Finding]:
        """It is a problem for a translated PV, whose driver's own key would have kept those nodes out."""
        reaching = self._cluster.reaching(volume)
        exposed = [name for name in self._driverless if name in reaching]
        if not exposed:
            return
        message = (
            f"It admits {listed('node', exposed)}, where the driver {self._driver} does not run. "
            "A pod that is scheduled there cannot mount it."
        )
        remedy = "Run the driver's node plugin there, or taint those nodes."
        if ORIGINAL_TOPOLOGY in volume.metadata.annotations:
            remedy += " --topology-node-selector keeps them out of new PVs."
            yield _finding("volume-driver", "problem", volume, message, remedy)
        else:
            yield _finding("volume-driver", "warning", volume, message, remedy)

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
            yield _finding("volume-no-affinity", "warning", volume, message, remedy)

    @cached_property
    def _keys_with_standard_label(self) -> set[str]:
        suggested = (key.key for key in self._keys if key.suggested_label)
        return {*PRESETS.get(self._driver, ()), *self._cluster.sidecar.policy.key_map, *suggested} - WELL_KNOWN

    def _vendor_keys(self, volume: Volume) -> Iterator[Finding]:
        """A key for which there is no standard label, such as a rack's, is as good as it can be."""
        for key in sorted(place_keys(required_of(volume)) & self._keys_with_standard_label):
            if self._names_a_node(key):
                continue
            scaling = scaling_from_zero(key)
            severity: Severity = "problem" if scaling.blocked else "warning"
            message = f"Its node affinity uses {key}, and not the standard label. {scaling.effect}"
            remedy = "If that matters, `csi-provisioner upgrade-volumes --vendor-keys` plans how to convert the PV."
            yield _finding("volume-vendor-key", severity, volume, message, remedy)


def shared_disk_findings(driver: str, volumes: Sequence[Volume]) -> Iterator[Finding]:
    by_disk = VolumesByDisk(volumes)
    reported: set[str] = set()
    for volume in volumes:
        sharing = by_disk.of(disk_behind(volume))
        names = {one.metadata.name for one in sharing}
        if len(names) < 2 or names <= reported:
            continue
        reported |= names
        handles = sorted({handle_if_readable(one, driver) for one in sharing})
        deletes_disk = any(one.spec.reclaim_policy == "Delete" for one in sharing)
        if len(handles) == 1:  # The kubelet tells volumes apart by driver and handle, not by the PV's name.
            message = f"They have the same volume handle, {handles[0]}. A pod that mounts two of them never starts."
            remedy = "Give each PV a handle of its own if the driver allows that, or use one PV and one claim."
        elif deletes_disk:
            message = f"Their {listed('volume handle', handles)} name one disk."
            remedy = "Then delete any PV that is no longer used."
        else:
            continue
        if deletes_disk:
            message += " One has the reclaim policy Delete, which puts the others' data at risk."
            remedy = f"First set their reclaim policy to Retain. {remedy}"
        yield Finding(
            check="volume-shared-disk",
            severity="problem" if deletes_disk else "warning",
            objects=[f"pv/{volume.metadata.name}" for volume in sharing],
            message=message,
            remedy=remedy,
        )


def _finding(check: str, severity: Severity, volume: Volume, message: str, remedy: str) -> Finding:
    objects = [f"pv/{volume.metadata.name}"]
    return Finding(check=check, severity=severity, objects=objects, message=message, remedy=remedy)


def _affinity_keys(volume: Volume) -> set[str]:
    required = required_of(volume)
    terms = required.node_selector_terms if required else ()
    return {expression.key for term in terms for expression in term.match_expressions}
