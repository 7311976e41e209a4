"""Making and deleting volumes, so that one name never has two and no volume is forgotten.

A name is tied to its volume twice. The tag lasts, but shows late. The client token works at once, but EC2 will not
take it again once its volume is deleted: so a name has a series of tokens, which every process walks in the same order.

While a volume may exist that no caller knows of, every failure becomes UNAVAILABLE, DEADLINE_EXCEEDED or ABORTED, so
that the sidecar keeps trying. Such a name is remembered only in memory: across a restart, the sidecar's journal has it.
"""

from __future__ import annotations

import hashlib
import time
from typing import TYPE_CHECKING, Any

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from .. import spec
from ..spec import GIB, Status
from . import zones
from .consistency import NamedLocks, Recent, Timing
from .ec2 import GONE, Ec2, Ec2Error, is_id, translated, unless_missing
from .parameters import VOLUME_NAME_TAG, VolumeClass

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import VolumeTypeDef

_OUTCOME_UNKNOWN = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.ABORTED)
_TOKEN_TAKEN = "IdempotentParameterMismatch"
_KMS_HINT = "If it is encrypted, check that the KMS key exists and that the driver's role may use it."


def location_of(volume: VolumeTypeDef) -> zones.Location:
    return zones.Location(volume["AvailabilityZone"], volume.get("OutpostArn", ""))


class Volumes:
    def __init__(self, ec2: Ec2, timing: Timing) -> None:
        self._ec2 = ec2
        self._timing = timing
        self._locks = NamedLocks(timing.wait)
        # By name: how many tokens are known to be spent.
        self._spent_tokens: Recent[int] = Recent()
        # By name: when a volume was last known or suspected to exist that no caller has been told of.
        self._unreported: Recent[float] = Recent()
        # By id: deleted here, though reads may still show them.
        self._deleted: Recent[bool] = Recent()

    def create(self, request: csi.CreateVolumeRequest, wanted: VolumeClass) -> VolumeTypeDef:
        name = request.name
        with self._locks.hold(name):
            try:
                volume = self._find(name) or self._create_new(request, wanted)
                difference = _difference(volume, request, wanted)
                if not difference:
                    volume = self._await_available(name, volume)
            except Exception as error:
                # A final error tells the caller that there is nothing to clean up.
                unknown = isinstance(error, Status) and error.code in _OUTCOME_UNKNOWN
                if unknown or self._unreported.get(name) is None:
                    raise
                raise Status(StatusCode.UNAVAILABLE, f"The volume may exist, so try again. {error}") from error
            self._unreported.set(name, None)
        if difference:
            raise Status(StatusCode.ALREADY_EXISTS, f"{volume['VolumeId']} has this name, but another {difference}.")
        return volume

    def delete(self, volume_id: str) -> None:
        if not is_id("vol", volume_id):
            return
        try:
            with unless_missing():
                self._ec2.write.delete_volume(VolumeId=volume_id)
        except Ec2Error as error:
            if error.reason != "IncorrectState":
                raise
            volume = self._ec2.volume(volume_id)
            if volume and volume["State"] not in GONE:
                raise
        self._deleted.set(volume_id, True)

    def _find(self, name: str) -> VolumeTypeDef | None:
        for volume in self._ec2.volumes_tagged(VOLUME_NAME_TAG, name):
            # Dated back: a volume that reads already show needs no time to appear, should it turn out to be gone.
            self._unreported.set(name, self._unreported.get(name) or time.monotonic() - self._timing.lag)
            if self._usable(volume):
                return volume
        since = self._unreported.get(name)
        if since and time.monotonic() - since >= self._timing.lag:
            self._unreported.set(name, None)
        return None

    def _usable(self, volume: VolumeTypeDef) -> bool:
        """Whether the volume is, or may become, usable. One that failed is deleted, since no caller would."""
        if self._deleted.get(volume["VolumeId"]):
            return False
        if volume["State"] == "error":
            self.delete(volume["VolumeId"])
        return volume["State"] not in (*GONE, "error")

    def _create_new(self, request: csi.CreateVolumeRequest, wanted: VolumeClass) -> VolumeTypeDef:
        name = request.name
        arguments = self._arguments(request, wanted)
        deadline = time.monotonic() + self._timing.wait
        while time.monotonic() < deadline:
            spent = self._spent_tokens.get(name) or 0
            arguments["ClientToken"] = hashlib.sha256(f"{spent}/{name}".encode()).hexdigest()
            try:
                volume = self._send(name, arguments)
            except Ec2Error as error:
                if error.reason != _TOKEN_TAKEN:
                    raise
                if "already deleted" not in error.message and (other := self._await_tag(name)):
                    return other
            else:
                if self._usable(volume):
                    return self._await_visible(name, volume, arguments)
            self._spent_tokens.set(name, spent + 1)
            self._unreported.set(name, None)
        raise Status(
            StatusCode.ABORTED, f"The name {name!r} has had many volumes, and finding a free token takes time."
        )

    def _send(self, name: str, arguments: dict[str, Any]) -> VolumeTypeDef:
        before = self._unreported.get(name)
        self._unreported.set(name, time.monotonic())
        try:
            with translated():
                return self._ec2.write.create_volume(**arguments)  # type: ignore[return-value]  # It has more keys.
        except Ec2Error as error:
            # A token that is taken may be a live volume's.
            refused = error.refused and error.reason != _TOKEN_TAKEN
            self._unreported.set(name, before if refused else time.monotonic())
            raise

    def _await_tag(self, name: str) -> VolumeTypeDef | None:
        """The token went with other arguments. If that volume lives, its tag will show."""
        for _ in self._timing.polls(self._timing.lag):
            if volume := self._find(name):
                return volume
            self._unreported.set(name, time.monotonic())
        return None

    def _await_visible(self, name: str, volume: VolumeTypeDef, arguments: dict[str, Any]) -> VolumeTypeDef:
        """EC2 drops a volume whose KMS key fails, without a trace. Only its token tells that from a late read."""
        for attempt, _ in enumerate(self._timing.polls(self._timing.wait)):
            if seen := self._ec2.volume(volume["VolumeId"]):
                return seen
            try:
                volume = self._send(name, arguments) if attempt else volume
            except Ec2Error as error:
                if error.reason != _TOKEN_TAKEN:
                    raise
                raise self._failed(name, volume) from None
        raise Status(StatusCode.DEADLINE_EXCEEDED, f"EC2 does not show {volume['VolumeId']} yet. Try again.")

    def _await_available(self, name: str, volume: VolumeTypeDef) -> VolumeTypeDef:
        for attempt, _ in enumerate(self._timing.polls(self._timing.wait)):
            if attempt:
                seen = self._ec2.volume(volume["VolumeId"])
                if seen is None:
                    raise Status(StatusCode.ABORTED, f"EC2 no longer shows {volume['VolumeId']}. {_KMS_HINT}")
                volume = seen
            if not self._usable(volume):
                raise self._failed(name, volume)
            if volume["State"] != "creating":
                return volume
        raise Status(StatusCode.DEADLINE_EXCEEDED, f"{volume['VolumeId']} is still being created. Try again.")

    def _failed(self, name: str, volume: VolumeTypeDef) -> Status:
        self._deleted.set(volume["VolumeId"], True)
        self._unreported.set(name, None)
        return Status(StatusCode.INTERNAL, f"EC2 failed to create {volume['VolumeId']}, and it is gone. {_KMS_HINT}")

    def _arguments(self, request: csi.CreateVolumeRequest, wanted: VolumeClass) -> dict[str, Any]:
        snapshot_id, _ = spec.source_ids(request)
        gib = wanted.gib(request.capacity_range, self._snapshot_gib(snapshot_id) if snapshot_id else 0)
        location = zones.choose(request.name, request.accessibility_requirements, self._ec2.zones())
        tags = [{"Key": key, "Value": value} for key, value in wanted.tags.items()]
        arguments = {
            "Size": gib,
            "VolumeType": wanted.type,
            "Iops": wanted.iops_at(gib),
            "Throughput": wanted.throughput,
            # Never sent as false: EC2 refuses that for an encrypted snapshot.
            "Encrypted": wanted.encrypted,
            "KmsKeyId": wanted.kms_key,
            "SnapshotId": snapshot_id,
            "AvailabilityZone": location.zone,
            "OutpostArn": location.outpost_arn,
            "TagSpecifications": [{"ResourceType": "volume", "Tags": tags}],
        }
        return {key: value for key, value in arguments.items() if value}

    def _snapshot_gib(self, snapshot_id: str) -> int:
        snapshot = self._ec2.snapshot(snapshot_id)
        if snapshot is None:
            raise Status(StatusCode.NOT_FOUND, f"There is no snapshot {snapshot_id!r} in this region.")
        if snapshot["State"] != "completed":
            raise Status(StatusCode.FAILED_PRECONDITION, f"{snapshot_id} is {snapshot['State']}, not completed.")
        return snapshot["VolumeSize"]


def _difference(volume: VolumeTypeDef, request: csi.CreateVolumeRequest, wanted: VolumeClass) -> str:
    """How the volume falls short of the request; empty if it serves."""
    try:
        iops = wanted.iops_at(volume["Size"])
    except Status:
        iops = -1
    # EC2 reports a key by its ARN, which an alias cannot be compared with.
    key = "" if "alias/" in wanted.kms_key else wanted.kms_key
    same = {
        "size": spec.fits(volume["Size"] * GIB, request.capacity_range),
        "type": volume["VolumeType"] == wanted.type,
        "IOPS": iops in (0, volume.get("Iops")),
        "throughput": wanted.throughput in (0, volume.get("Throughput")),
        "encryption": (volume["Encrypted"] or not wanted.encrypted) and volume.get("KmsKeyId", "").endswith(key),
        "source": volume.get("SnapshotId", "") == spec.source_ids(request)[0],
        "zone or Outpost": zones.allows(request.accessibility_requirements, location_of(volume)),
    }
    return " and ".join(what for what, equal in same.items() if not equal)
