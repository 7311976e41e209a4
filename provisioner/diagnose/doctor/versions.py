"""Defaults that changed between releases of the Go sidecar. This sidecar has those of v6.

The same arguments can therefore mean something else after a swap. The facts are from the Go sidecar's changelogs.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from provisioner.diagnose.doctor.reports import Finding, Severity
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.sidecars import InstalledSidecar, ParseFlags
from provisioner.sidecar.settings import Settings

# Rebuilds keep the name and add a suffix, as in csi-provisioner:v4.0.1-eks-1-30-2. OpenShift's ose-* images are
# numbered after OpenShift.
_IMAGE = re.compile(r"(?!ose-)[^:@]*(?:csi|external)-provisioner[^:@]*:v?(\d{1,3})(?!\w)")
# A mirror usually keeps the last part of the path. k8scsi is where the releases before v2 were published.
_UPSTREAM_IMAGE = re.compile(r"(?:.*/)?(?:sig-storage|k8scsi)/csi-provisioner(?::v\d+\.\d+\.\d+)?(?:@.*)?")
_OUR_MAJOR_VERSION = 0
_FIRST_WITH_TOPOLOGY_ON = 5
_FIRST_TO_HONOR_RECLAIM_POLICY = 5


class ChangedDefault(NamedTuple):
    since: int  # The first major version with the new default.
    old_flag: str  # The flag that restores the old one.
    value_in: Callable[[Settings], object]
    effect: str


_TOPOLOGY = ChangedDefault(
    _FIRST_WITH_TOPOLOGY_ON,
    "--feature-gates=Topology=false",
    lambda settings: settings.gates["Topology"],
    "the gate Topology was off. With it on, a driver that reports topology gets no volume unless its nodes have "
    "registered topology keys, and its new PVs get node affinity",
)
_ATTRIBUTES_CLASSES = ChangedDefault(
    6,
    "--feature-gates=VolumeAttributesClass=false",
    lambda settings: settings.gates["VolumeAttributesClass"],
    "the gate VolumeAttributesClass was off. With it on, a claim that names such a class gets its parameters, or no "
    "volume if the driver cannot apply them",
)
CHANGED_DEFAULTS = (
    ChangedDefault(
        2,
        "--default-fstype=ext4",
        lambda settings: settings.default_fstype,
        "a PV whose class names no file system got ext4. Without one, the kubelet may not apply a pod's fsGroup",
    ),
    ChangedDefault(
        4,
        "--prevent-volume-mode-conversion=false",
        lambda settings: settings.prevent_volume_mode_conversion,
        "a restore could change volumeMode. Such a restore is refused unless its VolumeSnapshotContent allows it",
    ),
    _TOPOLOGY,
    _ATTRIBUTES_CLASSES,
)


def major_version(image: str) -> int | None:
    """None if the tag does not say, as with `latest` or a bare digest."""
    found = _IMAGE.match(image.rpartition("/")[2])
    return int(found[1]) if found else None


def version_findings(state: ClusterState, sidecar: InstalledSidecar, parse: ParseFlags) -> Iterator[Finding]:
    version = major_version(sidecar.container.image)
    if version == _OUR_MAJOR_VERSION:
        return
    if not _UPSTREAM_IMAGE.fullmatch(sidecar.container.image):
        state.note_gap(
            f"The image of {sidecar.title}, {sidecar.container.image}, is not upstream's. If it is a fork, it may send "
            "the driver more, or write other PVs, and doctor cannot know that. Before the swap, ask its vendor, and "
            "run `csi-provisioner compare`."
        )
    if version is None:
        state.note_gap(
            f"The image of {sidecar.title} does not tell its version, so changed defaults are not checked. If it is "
            f"a Go sidecar older than v{_FIRST_WITH_TOPOLOGY_ON}, it ran as with {_TOPOLOGY.old_flag}."
        )
        return
    for change in CHANGED_DEFAULTS:
        if version < change.since and _relies_on_default(sidecar, change, parse) and _matters(state, change):
            yield Finding(
                check="version",
                severity=_severity(state, sidecar, change),
                objects=[sidecar.title],
                message=f"It runs v{version} of the Go sidecar. Before v{change.since}, {change.effect}.",
                remedy=f"To keep the old behaviour, add {change.old_flag} together with the image.",
            )
    if version < _FIRST_TO_HONOR_RECLAIM_POLICY and "HonorPVReclaimPolicy=true" not in " ".join(sidecar.flags):
        yield Finding(
            check="version",
            severity="warning",
            objects=[sidecar.title],
            message=f"It runs v{version} of the Go sidecar. Before v{_FIRST_TO_HONOR_RECLAIM_POLICY}, deleting a PV "
            "before its claim left the disk behind. This sidecar puts a finalizer on such PVs and deletes the disk.",
            remedy="Set the reclaim policy to Retain on each PV whose disk must outlive it.",
        )


def _relies_on_default(sidecar: InstalledSidecar, change: ChangedDefault, parse: ParseFlags) -> bool:
    """A flag that comes first has an effect only if no later one sets the same thing."""
    return change.value_in(parse([change.old_flag, *sidecar.flags])) != change.value_in(sidecar.settings)


def _matters(state: ClusterState, change: ChangedDefault) -> bool:
    if change is _ATTRIBUTES_CLASSES:
        return any(claim.spec.volume_attributes_class_name for claim in state.claims.values())
    return True


def _severity(state: ClusterState, sidecar: InstalledSidecar, change: ChangedDefault) -> Severity:
    """vSphere's driver reports topology in every cluster, but registers keys only where zones are configured."""
    images = (container.image for container in sidecar.workload.spec.template.spec.containers)
    named_drivers = sidecar.drivers if len(sidecar.drivers) == 1 else ()
    is_vsphere = any("vsphere" in text for text in (sidecar.title, *images, *named_drivers))
    has_keys = any(
        entry.topology_keys
        for csi_node in state.csi_nodes.values()
        for entry in csi_node.spec.drivers or ()
        if "vsphere" in entry.name
    )
    return "problem" if change is _TOPOLOGY and is_vsphere and not has_keys else "warning"
