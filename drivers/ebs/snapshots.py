"""Taking and deleting snapshots. CreateSnapshot has no client token, so only the tag ties one to its name.

So if the driver restarts before EC2 shows a new snapshot, a retry can take a second one.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from grpc import StatusCode

from ..spec import Status
from .consistency import NamedLocks, Recent, Timing
from .ec2 import Ec2, Ec2Error, is_id, translated, unless_missing
from .parameters import SNAPSHOT_NAME_TAG

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import SnapshotTypeDef, TagTypeDef


class _SentCall(NamedTuple):
    at: float
    reply: SnapshotTypeDef | None


class Snapshots:
    def __init__(self, ec2: Ec2, timing: Timing) -> None:
        self._ec2 = ec2
        self._timing = timing
        self._locks = NamedLocks(timing.wait)
        # By name: when one was last asked for, and the answer if there was one.
        self._sent: Recent[_SentCall] = Recent()
        self._deleted: Recent[bool] = Recent()

    def create(self, name: str, volume_id: str, tags: dict[str, str]) -> SnapshotTypeDef:
        with self._locks.hold(name):
            snapshot = self._find(name) or self._take(name, volume_id, tags)
            snapshot_id = snapshot["SnapshotId"]
            if snapshot["VolumeId"] != volume_id:
                raise Status(
                    StatusCode.ALREADY_EXISTS, f"{snapshot_id} has this name, and is of {snapshot['VolumeId']}."
                )
            if snapshot["State"] == "error":
                self.delete(snapshot_id)
                raise Status(
                    StatusCode.INTERNAL, f"{snapshot_id} failed, and is gone. {snapshot.get('StateMessage', '')}"
                )
            return snapshot

    def delete(self, snapshot_id: str) -> None:
        if is_id("snap", snapshot_id):
            with unless_missing():
                self._ec2.write.delete_snapshot(SnapshotId=snapshot_id)
            self._deleted.set(snapshot_id, True)

    def _find(self, name: str) -> SnapshotTypeDef | None:
        found = self._ec2.snapshots_tagged(SNAPSHOT_NAME_TAG, name)
        sent = self._sent.get(name)
        if sent and time.monotonic() - sent.at < self._timing.lag:
            if sent.reply:
                found.append(sent.reply)
            elif not found:
                raise Status(StatusCode.ABORTED, f"EC2 may have taken the snapshot {name!r} already. Try again soon.")
        snapshot = next((each for each in found if not self._deleted.get(each["SnapshotId"])), None)
        if snapshot and sent:
            self._sent.set(name, _SentCall(sent.at, snapshot))
        return snapshot

    def _take(self, name: str, volume_id: str, tags: dict[str, str]) -> SnapshotTypeDef:
        self._ec2.existing_volume(volume_id)
        pairs: list[TagTypeDef] = [{"Key": key, "Value": value} for key, value in tags.items()]
        try:
            with translated():
                snapshot: SnapshotTypeDef = self._ec2.write.create_snapshot(  # type: ignore[assignment]  # More keys.
                    VolumeId=volume_id, TagSpecifications=[{"ResourceType": "snapshot", "Tags": pairs}]
                )
        except Ec2Error as error:
            self._sent.set(name, None if error.refused else _SentCall(time.monotonic(), None))
            raise
        self._sent.set(name, _SentCall(time.monotonic(), snapshot))
        return snapshot
