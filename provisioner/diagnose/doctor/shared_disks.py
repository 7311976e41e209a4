"""PVs that refer to one disk, however each spells it."""

from collections.abc import Iterator, Sequence

from provisioner.diagnose import remedies
from provisioner.diagnose.doctor.reports import Finding
from provisioner.diagnose.wording import listed
from provisioner.kube.api.types import Volume
from provisioner.volumes.disks import VolumesByDisk, disk_behind, handle_if_readable

_OWN_HANDLES = (
    "If a pod needs two of them, use one claim at both paths. Or, if the driver allows it, create a PV again with a "
    f"handle of its own, the policy Retain, and {remedies.RESERVED_FOR_CLAIM}."
)


def shared_disk_findings(driver: str, volumes: Sequence[Volume]) -> Iterator[Finding]:
    by_disk = VolumesByDisk(volumes)
    reported: set[str] = set()
    for volume in volumes:
        if volume.metadata.name in reported:
            continue
        sharing = by_disk.of(disk_behind(volume))
        if len(sharing) > 1 and (finding := _finding(driver, sharing)):
            yield finding
        reported.update(one.metadata.name for one in sharing)


def _finding(driver: str, sharing: Sequence[Volume]) -> Finding | None:
    """The kubelet takes PVs with one handle for one volume, and Delete takes the disk from all of them."""
    handles = {handle_if_readable(one, driver) for one in sharing}
    mountable = [handle_if_readable(one, driver) for one in sharing if one.status.phase != "Released"]
    confuses_kubelet = len(set(mountable)) < len(mountable)
    deletes_disk = any(one.spec.reclaim_policy == "Delete" for one in sharing)
    if not confuses_kubelet and not deletes_disk:
        return None
    message = f"They refer to one disk, by the {listed('volume handle', handles)}."
    if deletes_disk:
        message += " One has the reclaim policy Delete, which puts the others' data at risk."
    if confuses_kubelet:
        message += " A pod that mounts two PVs with the same handle never starts."
    remedy = _OWN_HANDLES if confuses_kubelet else "After that, a PV that is no longer used can be deleted."
    return Finding(
        check="volume-shared-disk",
        severity="problem" if deletes_disk else "warning",
        objects=[f"pv/{one.metadata.name}" for one in sharing],
        message=message,
        remedy=remedies.retain_first(sharing, remedy),
    )
