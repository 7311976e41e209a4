"""The EC2 API, with its pages joined and its errors as gRPC statuses."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from grpc import StatusCode

from ..spec import Status

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ec2.type_defs import FilterTypeDef, InstanceTypeDef, SnapshotTypeDef, VolumeTypeDef

PAGE_SIZE = 500
ZONE_CACHE_SECONDS = 60
GONE = ("deleting", "deleted")

_THROTTLED = {
    "ConcurrentSnapshotLimitExceeded",
    "RequestLimitExceeded",
    "RequestThrottled",
    "SnapshotCreationPerVolumeRateExceeded",
    "Throttling",
    "ThrottlingException",
}
# The first pattern that matches the whole of EC2's error code wins.
_STATUS_OF = (
    (r"Invalid(Volume|Snapshot|Instance)(ID)?\.(NotFound|Malformed)", StatusCode.NOT_FOUND),
    (r"AuthFailure|InvalidClientTokenId|SignatureDoesNotMatch|ExpiredToken|RequestExpired", StatusCode.UNAUTHENTICATED),
    (r"UnauthorizedOperation|AccessDenied.*|OptInRequired|Blocked|PendingVerification", StatusCode.PERMISSION_DENIED),
    (r"Insufficient.*Capacity|.*LimitExceeded|(Invalid)?Zone\.NotFound", StatusCode.RESOURCE_EXHAUSTED),
    (r".*NotAvailableInZone", StatusCode.RESOURCE_EXHAUSTED),
    (r".*InUse|Incorrect.*State|InvalidVolume\.ZoneMismatch|OperationNotPermitted", StatusCode.FAILED_PRECONDITION),
    (r"IdempotentParameterMismatch", StatusCode.ALREADY_EXISTS),
    (r"(Invalid|Missing|Unknown|Unsupported).*|ValidationError", StatusCode.INVALID_ARGUMENT),
)


class Ec2Error(Status):
    """`refused` means that the request is known to have changed nothing."""

    def __init__(self, code: StatusCode, message: str, reason: str = "", *, refused: bool) -> None:
        super().__init__(code, message)
        self.reason = reason
        self.refused = refused


def _translate(error: ClientError) -> Ec2Error:
    details = error.response.get("Error", {})
    reason = details.get("Code", "").removeprefix("Client.").removeprefix("Server.")
    message = f"EC2 answered {error.operation_name} with {reason}: {details.get('Message', '')}"
    if reason in _THROTTLED:
        return Ec2Error(StatusCode.UNAVAILABLE, message, reason, refused=True)
    for pattern, code in _STATUS_OF:
        if re.fullmatch(pattern, reason):
            return Ec2Error(code, message, reason, refused=True)
    # A bare number is a status with no EC2 error in its body: a proxy's, which may have passed the request on.
    refused = 400 <= error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) < 500 and reason[:1].isalpha()
    return Ec2Error(StatusCode.INTERNAL if refused else StatusCode.UNAVAILABLE, message, reason, refused=refused)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        raise _translate(error) from None
    except NoCredentialsError:
        message = "The driver has no AWS credentials. Give it a role, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        raise Ec2Error(StatusCode.UNAUTHENTICATED, message, refused=True) from None
    except ParamValidationError as error:
        raise Ec2Error(StatusCode.INVALID_ARGUMENT, str(error), refused=True) from None
    except BotoCoreError as error:
        raise Ec2Error(StatusCode.UNAVAILABLE, f"No answer from EC2: {error}", refused=False) from None


@contextmanager
def unless_missing() -> Iterator[None]:
    """Like `translated`, but a resource that does not exist just ends the block."""
    try:
        with translated():
            yield
    except Ec2Error as error:
        if error.code != StatusCode.NOT_FOUND:
            raise


def is_id(kind: str, text: str) -> bool:
    """Anything else names no resource, and EC2 would call it a bad parameter or, in a filter, read it as a pattern."""
    return bool(re.fullmatch(kind + "-[0-9a-f]{8,32}", text))


def _tag_filter(key: str, value: str) -> list[FilterTypeDef]:
    # Filter values are patterns. This one matches too much rather than too little, and callers compare exactly.
    return [{"Name": f"tag:{key}", "Values": [re.sub(r"[^A-Za-z0-9._-]+", "*", value)]}]


class Ec2:
    """Reads are retried here. Writes are sent once, so that an error is about the only attempt there was."""

    def __init__(self, session: boto3.Session, endpoint_url: str | None = None) -> None:
        limits = Config(connect_timeout=5, read_timeout=30, max_pool_connections=100)

        def client(attempts: int) -> EC2Client:
            retries = Config(retries={"mode": "standard", "total_max_attempts": attempts})
            return session.client("ec2", endpoint_url=endpoint_url, config=limits.merge(retries))

        self._read = client(attempts=3)
        self.write = client(attempts=1)
        self._zones: dict[str, bool] = {}
        self._zones_expire = 0.0

    def zones(self) -> dict[str, bool]:
        """The region's zones, each with whether it is a fit place for a volume that asks for none."""
        if time.monotonic() >= self._zones_expire:
            with translated():
                zones = self._read.describe_availability_zones()["AvailabilityZones"]
            self._zones = {
                zone["ZoneName"]: zone["State"] == "available" and zone.get("ZoneType") in (None, "availability-zone")
                for zone in zones
            }
            self._zones_expire = time.monotonic() + ZONE_CACHE_SECONDS
        return self._zones

    def volume(self, volume_id: str) -> VolumeTypeDef | None:
        if is_id("vol", volume_id):
            with unless_missing():
                return next(iter(self._read.describe_volumes(VolumeIds=[volume_id])["Volumes"]), None)
        return None

    def existing_volume(self, volume_id: str) -> VolumeTypeDef:
        volume = self.volume(volume_id)
        if volume is None or volume["State"] in GONE:
            raise Status(StatusCode.NOT_FOUND, f"There is no volume {volume_id!r} in this region.")
        return volume

    def snapshot(self, snapshot_id: str) -> SnapshotTypeDef | None:
        if is_id("snap", snapshot_id):
            with unless_missing():
                return next(iter(self._read.describe_snapshots(SnapshotIds=[snapshot_id])["Snapshots"]), None)
        return None

    def instance(self, instance_id: str) -> InstanceTypeDef | None:
        if is_id("i", instance_id):
            with unless_missing():
                reservations = self._read.describe_instances(InstanceIds=[instance_id])["Reservations"]
                return next((each for reservation in reservations for each in reservation["Instances"]), None)
        return None

    def volumes(self, filters: list[FilterTypeDef]) -> list[VolumeTypeDef]:
        paginator = self._read.get_paginator("describe_volumes")
        with translated():
            pages = paginator.paginate(Filters=filters, PaginationConfig={"PageSize": PAGE_SIZE})
            return [volume for page in pages for volume in page["Volumes"] if volume["State"] not in GONE]

    def snapshots(self, filters: list[FilterTypeDef]) -> list[SnapshotTypeDef]:
        paginator = self._read.get_paginator("describe_snapshots")
        with translated():
            pages = paginator.paginate(Filters=filters, OwnerIds=["self"], PaginationConfig={"PageSize": PAGE_SIZE})
            return [snapshot for page in pages for snapshot in page["Snapshots"]]

    def volumes_tagged(self, key: str, value: str) -> list[VolumeTypeDef]:
        """Oldest first."""
        found = self.volumes(_tag_filter(key, value))
        exact = (each for each in found if {"Key": key, "Value": value} in each.get("Tags", ()))
        return sorted(exact, key=lambda each: (each["CreateTime"], each["VolumeId"]))

    def snapshots_tagged(self, key: str, value: str) -> list[SnapshotTypeDef]:
        """Oldest first."""
        found = self.snapshots(_tag_filter(key, value))
        exact = (each for each in found if {"Key": key, "Value": value} in each.get("Tags", ()))
        return sorted(exact, key=lambda each: (each["StartTime"], each["SnapshotId"]))
