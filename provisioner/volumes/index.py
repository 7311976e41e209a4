"""One driver's PVs by disk, by claim and by VolumeAttachment, and what blocks the deletion of one."""

from collections.abc import Iterable, Mapping
from sys import intern
from typing import NamedTuple, Self

from msgspec import Struct

from provisioner.kube.api.types import Attachment, Volume
from provisioner.volumes.disks import disk_named
from provisioner.volumes.records import VolumeRecord, record_of


class Attached(Struct, frozen=True, gc=False):
    volume: str
    node: str


class Blocker(NamedTuple):
    """Why a disk must not be deleted now. `node` is set if that is a VolumeAttachment, which usually goes by itself."""

    cause: str
    remedy: str
    node: str = ""


class Multimap(dict[str, tuple[str, ...]]):
    """Nearly every key has one value, and a tuple is a quarter of a set's size."""

    def move(self, value: str, old: str | None, new: str | None) -> None:
        if old == new:
            return
        if old:
            rest = tuple(other for other in self.pop(old) if other != value)
            if rest:
                self[old] = rest
        if new:
            self[new] = (*self.get(new, ()), value)


def attached(attachment: Attachment) -> Attached | None:
    name = attachment.spec.source.persistent_volume_name
    return Attached(name, intern(attachment.spec.node_name)) if name else None


class AttachmentIndex:
    """Whoever changes the mapping, which is by name, reports each change to `changed`."""

    def __init__(self, attachments: Mapping[str, Attached]) -> None:
        self._attachments = attachments
        self._by_volume = Multimap()
        for name, attachment in attachments.items():
            self.changed(name, None, attachment)

    def changed(self, name: str, old: Attached | None, new: Attached | None) -> None:
        self._by_volume.move(name, old.volume if old else None, new.volume if new else None)

    def blocker_of(self, volume_name: str) -> Blocker | None:
        if volume_name not in self._by_volume:
            return None
        name = self._by_volume[volume_name][0]
        node = self._attachments[name].node
        return Blocker(
            f"The volume cannot be deleted while VolumeAttachment {name} attaches it to node {node}.",
            "Look at that object's status and at the attacher's log to learn why it is not detached.",
            node,
        )


class VolumeIndex:
    """Whoever changes the records, which are by the PV's name, reports each change to `changed`."""

    def __init__(self, driver: str, records: Mapping[str, VolumeRecord], attachments: AttachmentIndex) -> None:
        self.records = records
        self.attachments = attachments
        self.by_claim = Multimap()  # By the claim's UID.
        self._by_disk_name = Multimap()
        self._driver = driver
        for name, record in records.items():
            self.changed(name, None, record)

    @classmethod
    def of(cls, driver: str, volumes: Iterable[Volume], attachments: Iterable[Attachment]) -> Self:
        """For objects that do not change, such as those that a command has read."""
        records = {volume.metadata.name: record for volume in volumes if (record := record_of(volume, driver))}
        by_name = {one.metadata.name: kept for one in attachments if (kept := attached(one))}
        return cls(driver, records, AttachmentIndex(by_name))

    def changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        self._by_disk_name.move(name, _disk_name(old), _disk_name(new))
        self.by_claim.move(name, old.claim_uid if old else None, new.claim_uid if new else None)

    def volumes_of_disk(self, handle: str) -> list[str]:
        """The names of the PVs that may refer to this disk, however they spell it."""
        disk = disk_named(handle, self._driver)
        namesakes = ((name, self.records[name].disk) for name in self._by_disk_name.get(disk.name, ()))
        return [name for name, other in namesakes if other and disk.may_be(other)]

    def deletion_blocker(self, name: str, handle: str, attachments: AttachmentIndex | None = None) -> Blocker | None:
        """For a PV that is due to be deleted. `handle` is what DeleteVolume would be given, or "" if there is none.

        `attachments` take the place of the index's own.
        """
        attachments = attachments or self.attachments
        if blocker := attachments.blocker_of(name):
            return blocker
        if not handle:
            return Blocker(
                f"The PV names no disk that the driver {self._driver} can find.",
                "If its data can go, delete its disk and the PV by hand.",
            )
        for other in self.volumes_of_disk(handle):
            is_done_with_disk = self.records[other].due_for_deletion and not attachments.blocker_of(other)
            if other != name and not is_done_with_disk:
                return Blocker(
                    f"The disk {handle} is kept, because the PV {other} refers to it too.",
                    "Set this PV's reclaim policy to Retain, and then delete it. The disk stays with the other PV.",
                )
        return None


def _disk_name(record: VolumeRecord | None) -> str | None:
    return record.disk.name if record and record.disk else None
