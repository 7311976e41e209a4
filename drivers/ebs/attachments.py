"""Attaching volumes to instances, and detaching them."""

from __future__ import annotations

from string import ascii_lowercase
from typing import TYPE_CHECKING

from grpc import StatusCode

from ..spec import Status
from .consistency import NamedLocks, Timing
from .ec2 import Ec2, Ec2Error, translated, unless_missing

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import VolumeAttachmentTypeDef, VolumeTypeDef

# Two letters keep clear of the names that images and people use. EC2's range ends at xvddx.
DEVICES = [f"/dev/xvd{first}{second}" for first in "abcd" for second in ascii_lowercase][:-2]


def attachments_of(volume: VolumeTypeDef | None) -> dict[str, VolumeAttachmentTypeDef]:
    """By instance id. A volume that an AWS service holds has an attachment with none."""
    attachments = volume.get("Attachments", []) if volume else []
    return {each["InstanceId"]: each for each in attachments if each["State"] != "detached" and each.get("InstanceId")}


class Attachments:
    def __init__(self, ec2: Ec2, timing: Timing) -> None:
        self._ec2 = ec2
        self._timing = timing
        self._locks = NamedLocks(timing.wait)

    def attach(self, volume_id: str, instance_id: str) -> str:
        """Return the device name, once the volume is attached."""
        # The instance is held until the attachment shows, so the next volume does not choose the same device.
        with self._locks.hold(f"volume {volume_id}"), self._locks.hold(f"instance {instance_id}"):
            volume = self._ec2.existing_volume(volume_id)
            current = attachments_of(volume).get(instance_id)
            if current is None:
                self._start_attach(volume, instance_id)
            elif current["State"] not in ("attaching", "attached"):
                raise Status(StatusCode.ABORTED, f"{volume_id} is still being detached from {instance_id}.")
            for _ in self._timing.polls(self._timing.wait):
                current = attachments_of(self._ec2.volume(volume_id)).get(instance_id)
                if current and current["State"] == "attached":
                    return current["Device"]
        raise Status(StatusCode.DEADLINE_EXCEEDED, f"{volume_id} is not attached to {instance_id} yet. Try again.")

    def detach(self, volume_id: str, instance_id: str) -> None:
        """From every instance, if `instance_id` is empty."""
        with self._locks.hold(f"volume {volume_id}"):
            asked: set[str] = set()
            for _ in self._timing.polls(self._timing.wait):
                attachments = attachments_of(self._ec2.volume(volume_id))
                left = {node: each for node, each in attachments.items() if instance_id in ("", node)}
                if not left:
                    return
                for node in left.keys() - asked:
                    if left[node]["State"] != "detaching" and self._start_detach(volume_id, node):
                        asked.add(node)
        raise Status(StatusCode.DEADLINE_EXCEEDED, f"{volume_id} is not detached yet. Check that it is unmounted.")

    def _start_attach(self, volume: VolumeTypeDef, instance_id: str) -> None:
        volume_id = volume["VolumeId"]
        instance = self._ec2.instance(instance_id)
        if instance is None or instance["State"]["Name"] == "terminated":
            raise Status(StatusCode.NOT_FOUND, f"There is no instance {instance_id!r} in this region.")
        if others := attachments_of(volume):
            raise Status(StatusCode.FAILED_PRECONDITION, f"{volume_id} is attached to {', '.join(others)}.")
        zone = instance["Placement"]["AvailabilityZone"]
        if zone != volume["AvailabilityZone"]:
            message = f"{volume_id} is in {volume['AvailabilityZone']}, but {instance_id} is in {zone}."
            raise Status(StatusCode.FAILED_PRECONDITION, message)
        taken = {each["DeviceName"].removeprefix("/dev/") for each in instance.get("BlockDeviceMappings", [])}
        for device in (device for device in DEVICES if device.removeprefix("/dev/") not in taken):
            try:
                with translated():
                    self._ec2.write.attach_volume(VolumeId=volume_id, InstanceId=instance_id, Device=device)
                return
            except Ec2Error as error:
                # The instance's description can lag behind its devices.
                if not (error.reason == "InvalidParameterValue" and "already in use" in error.message):
                    raise
        raise Status(StatusCode.RESOURCE_EXHAUSTED, f"{instance_id} has no free device name.")

    def _start_detach(self, volume_id: str, instance_id: str) -> bool:
        """False if EC2 is ahead of its description, or not ready: the next look decides."""
        try:
            with unless_missing():
                self._ec2.write.detach_volume(VolumeId=volume_id, InstanceId=instance_id)
        except Ec2Error as error:
            if error.reason not in ("IncorrectState", "InvalidAttachment.NotFound"):
                raise
            return False
        return True
