"""Disks to which no PV refers. They must be listed before the PVs are, or a new volume would seem to have no PV."""

from provisioner.diagnose.doctor.reports import DiskReport, Finding
from provisioner.diagnose.state.cluster_state import ClusterState, key_of
from provisioner.diagnose.state.disks import DriverDisks, EbsDisks
from provisioner.diagnose.wording import counted, listed
from provisioner.errors import Refusal
from provisioner.labelling.ec2 import ClusterDisk, Ec2Disks
from provisioner.volumes.disks import VolumesByDisk, disk_named, handle_of

# A disk that is younger than this may be waiting for its PV.
NEW_DISK_SECONDS = 600


def check_driver_disks(state: ClusterState, disks: DriverDisks) -> tuple[DiskReport | None, list[Finding]]:
    """There is no report unless the disks could be compared with the PVs."""
    if disks.ids is None:
        advice = " Give --ebs-cluster-id to ask EC2." if disks.driver == Ec2Disks.driver else ""
        state.note(f"The driver {disks.driver} lacks the capability LIST_VOLUMES, so it cannot tell its disks.{advice}")
        return None, []
    volumes = _volumes_by_disk(state, disks.driver)
    if volumes is None:
        return None, []
    ids = set(disks.ids)
    leaked = sorted(disk for disk in ids if not volumes.of(disk_named(disk, disks.driver)))
    report = DiskReport(driver=disks.driver, checked=len(ids), without_pv=len(leaked))
    if not leaked:
        return report, []
    finding = Finding(
        check="disk",
        objects=[f"disk/{disk}" for disk in leaked],
        message=f"No PV refers to {counted(len(leaked), 'disk')} of {disks.driver}.",
        remedy=_before_deleting(state),
    )
    return report, [finding]


def check_ebs_disks(state: ClusterState, disks: EbsDisks) -> tuple[DiskReport | None, list[Finding]]:
    """Nodes' root disks carry the cluster's tag too, so only those that were made for a claim or a PV count."""
    made_for_claims = [disk for disk in disks.volumes if disk.by_csi_driver or disk.volume_name or disk.claim]
    if not made_for_claims:
        finding = Finding(
            check="disk",
            severity="warning",
            objects=[],
            message=f"No claim's disk has the tag kubernetes.io/cluster/{disks.cluster_id}=owned, so none is checked.",
            remedy="AWS's driver sets that tag only with --k8s-tag-cluster-id. Check that id, and AWS_REGION.",
        )
        return None, [finding]
    volumes = _volumes_by_disk(state, Ec2Disks.driver)
    if volumes is None:
        return None, []
    leaked = [disk for disk in made_for_claims if not volumes.of(disk_named(disk.id, Ec2Disks.driver))]
    report = DiskReport(driver=Ec2Disks.driver, checked=len(made_for_claims), without_pv=len(leaked))
    remedy = _before_deleting(state)
    return report, [_leaked_ebs_disk(state, disk, remedy) for disk in leaked]


def _leaked_ebs_disk(state: ClusterState, disk: ClusterDisk, remedy: str) -> Finding:
    age = state.now - disk.created.timestamp()
    message = f"No PV refers to {disk.id}: {disk.size_gib:,} GiB in {disk.zone}, made {_rounded(age)} ago"
    message += f" for claim {disk.claim}." if disk.claim else "."
    if disk.attached:
        message += " It is attached to an instance."
    is_new = age < NEW_DISK_SECONDS
    if is_new:
        message += " Its PV may be about to be written."
    return Finding(
        check="disk",
        severity="warning" if is_new else "problem",
        objects=[f"disk/{disk.id}"],
        message=message,
        remedy=remedy,
    )


def _before_deleting(state: ClusterState) -> str:
    """A claim is without its PV after an accident, and also while `move` or `rebind` replaces that PV."""
    bound = (claim for claim in state.claims.values() if claim.spec.volume_name)
    if lost := ["/".join(key_of(claim)) for claim in bound if claim.spec.volume_name not in state.volumes]:
        return f"Delete none yet: the PV of {listed('claim', lost)} is missing, and its data may be on such a disk."
    return (
        "Such a disk may be in the making, have been kept on purpose, or belong to a machine or another cluster. "
        "Check each, and take a snapshot, before you delete it by hand."
    )


def _rounded(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(int(seconds // length), unit)
    return counted(max(int(seconds), 0), "second")


def _volumes_by_disk(state: ClusterState, driver: str) -> VolumesByDisk | None:
    """None if the PVs are not known."""
    if not state.knows("PersistentVolume"):
        state.note("Disks are not compared with PVs, since the PVs are not known.")
        return None
    for volume in state.volumes.values():
        try:
            handle_of(volume, driver)
        except Refusal as refusal:
            state.note(f"{refusal.cause} Its disk may be among those listed.")
    return VolumesByDisk(state.volumes.values())
