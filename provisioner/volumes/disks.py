"""Which disk a PV or a handle names. One disk can be spelt in several ways, so handles are never compared as text."""

import re
from collections import defaultdict
from collections.abc import Iterable
from sys import intern

from msgspec import Struct

from provisioner.errors import Refusal
from provisioner.kube.api.types import CSISource, Volume
from provisioner.topology import intree
from provisioner.volumes.drivers import driver_behind

_EBS_URL = re.compile(r"aws://[^/]*/+([^/]+)/*")
_GCE_DISK = re.compile(r"projects/([^/]+)/((?:zones|regions)/[^/]+)/disks/([^/]+)")
# The driver searches for a disk in an UNSPECIFIED place, and `multi-zone` stands for that name in every zone.
_GCE_ANYWHERE = ("zones/UNSPECIFIED", "regions/UNSPECIFIED", "zones/multi-zone")
_AZURE_RESOURCE = "/subscriptions/"
# These drivers' handles begin with GROUP#ACCOUNT#NAME. The value is the attribute that a mount prefers to NAME.
_AZURE_STORAGE = {"file.csi.azure.com": "sharename", "blob.csi.azure.com": "containername"}
_AZURE_ACCOUNT_SECRET = re.compile(r"azure-storage-account-.+-secret")
_CINDER = "cinder.csi.openstack.org"


class DiskId(Struct, frozen=True, gc=False):
    """Compare two with `may_be`, and index them by `name`."""

    driver: str
    name: str
    # What the name is unique within, such as a project and a zone. A part that the spelling leaves open is "".
    scope: tuple[str, ...] = ()

    def may_be(self, other: "DiskId") -> bool:
        """True unless the two are certainly different disks."""
        if (self.driver, self.name) != (other.driver, other.name):
            return False
        parts = zip(self.scope, other.scope, strict=False)
        return all(ours == theirs for ours, theirs in parts if ours and theirs)


def handle_of(volume: Volume, driver: str) -> str | None:
    """The driver's id of the PV's disk, if it is this driver's. Raises Refusal."""
    if volume.spec.csi:
        return volume.spec.csi.volume_handle if volume.spec.csi.driver == driver else None
    plugin = intree.plugin_for(driver)
    return plugin.handle(volume) if plugin else None


def handle_if_readable(volume: Volume, driver: str) -> str:
    try:
        return handle_of(volume, driver) or ""
    except Refusal:
        return ""


def disk_named(handle: str, driver: str) -> DiskId:
    """The disk that the driver acts on when it is given this handle."""
    if driver in _AZURE_STORAGE and handle.count("#") >= 2:
        # An account's name is unique in all of Azure. The later fields do not narrow what DeleteVolume removes.
        _, account, name, *_ = handle.lower().split("#")
        return DiskId(driver, name, (account,))
    if found := _GCE_DISK.fullmatch(handle):
        project, place, name = found.groups()
        project_is_open = project == "UNSPECIFIED" or project.isdecimal()  # A project has a number beside its id.
        return DiskId(driver, name, ("" if project_is_open else project, "" if place in _GCE_ANYWHERE else place))
    if found := _EBS_URL.fullmatch(handle):
        return DiskId(driver, found[1])
    if driver == _CINDER or handle.lower().startswith(_AZURE_RESOURCE):  # UUIDs and Azure's ids ignore letter case.
        return DiskId(driver, handle.lower())
    return DiskId(driver, handle)


def disk_behind(volume: Volume) -> DiskId | None:
    """The disk that a pod gets when it mounts this PV. None if no CSI driver could find one."""
    driver = intern(driver_behind(volume))  # The sidecar keeps one for each PV.
    handle = handle_if_readable(volume, driver)
    if not handle:
        return None
    disk = disk_named(handle, driver)
    if volume.spec.csi and driver in _AZURE_STORAGE:
        return _as_mounted_from_azure(volume.spec.csi, disk)
    if volume.spec.azure_file and not _AZURE_ACCOUNT_SECRET.search(str(volume.spec.azure_file.get("secretName"))):
        return DiskId(driver, disk.name)  # Only the Secret knows the account.
    return disk


def _as_mounted_from_azure(source: CSISource, by_handle: DiskId) -> DiskId:
    """A PV that is made by hand may have any handle. Its attributes and its Secret say what is mounted."""
    attributes = {key.lower(): value.lower() for key, value in source.volume_attributes.items()}
    name = attributes.get(_AZURE_STORAGE[source.driver], "")
    if not name or "${" in name:  # The handle has what a class's template came to.
        name = by_handle.name
    if source.node_stage_secret_ref or "secretname" in attributes:
        return DiskId(source.driver, name)
    account = attributes.get("storageaccount")
    return DiskId(source.driver, name, (account,) if account else by_handle.scope)


class VolumesByDisk:
    """Finds the PVs of a disk among many, for the commands."""

    def __init__(self, volumes: Iterable[Volume]) -> None:
        self._by_name: dict[str, list[tuple[DiskId, Volume]]] = defaultdict(list)
        for volume in volumes:
            if disk := disk_behind(volume):
                self._by_name[disk.name].append((disk, volume))

    def of(self, disk: DiskId | None) -> list[Volume]:
        """Every PV that may refer to the disk."""
        if disk is None:
            return []
        return [volume for other, volume in self._by_name.get(disk.name, ()) if disk.may_be(other)]
