"""What EC2 knows: the zone of a volume, and the dedicated host and partition of an instance."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from provisioner.errors import UsageError
from provisioner.kube.api.names import is_label_value
from provisioner.labelling.nodes.labels import HOST, RACK, Keys, Machine, Placement
from provisioner.labelling.providers import Disk

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ec2.type_defs import PlacementTypeDef

_FILTER_VALUES = 200  # The most that one request may have.
_OWN_VALUES = {HOST: re.compile(r"h-[0-9a-f]+"), RACK: re.compile(r".+-partition-\d+")}


def _client(read_timeout: float, attempts: int) -> EC2Client:
    try:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise UsageError("EC2 needs boto3. Install csi-provisioner[ebs], or use the image that ends in -ebs.") from None

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        if not session.region_name:
            raise UsageError("EC2 needs a region. Set AWS_REGION.")
        limits = Config(
            connect_timeout=3, read_timeout=read_timeout, retries={"mode": "standard", "total_max_attempts": attempts}
        )
        return session.client("ec2", config=limits)
    except (BotoCoreError, ValueError) as error:
        raise UsageError(f"The AWS settings cannot be used: {error}") from None


class Ec2Disks:
    driver = "ebs.csi.aws.com"

    def __init__(self) -> None:
        self._ec2 = _client(read_timeout=5, attempts=2)

    async def find(self, handle: str) -> list[Disk]:
        volume_id = re.sub(r"^aws://[^/]*/+", "", handle)
        if not re.fullmatch(r"vol-[0-9a-f]{8,32}", volume_id):  # A filter would read other text as a pattern.
            return []
        reply = await asyncio.to_thread(
            self._ec2.describe_volumes, Filters=[{"Name": "volume-id", "Values": [volume_id]}]
        )
        return [
            Disk([{"topology.ebs.csi.aws.com/zone": volume["AvailabilityZone"]}], self._ec2.meta.region_name)
            for volume in reply["Volumes"]
            if volume["State"] not in ("deleting", "deleted")
        ]


class Ec2Placements:
    """A source for label-nodes."""

    def __init__(self, keys: Keys) -> None:
        self._ec2, self._keys = _client(read_timeout=30, attempts=3), keys

    def __call__(self, nodes: Mapping[str, Machine]) -> dict[str, Placement]:
        found = {name: re.fullmatch(r"aws://.*/(i-[0-9a-f]+)", node.provider_id) for name, node in nodes.items()}
        instances = {name: match[1] for name, match in found.items() if match}
        described = self._describe(sorted(set(instances.values())))
        return {
            name: placement_of(described[instance], nodes[name].labels, self._keys)
            for name, instance in instances.items()
            if instance in described
        }

    def _describe(self, ids: list[str]) -> dict[str, PlacementTypeDef]:
        from botocore.exceptions import BotoCoreError, ClientError

        paginator = self._ec2.get_paginator("describe_instances")
        try:
            # By filter: by InstanceIds, one instance that is gone would fail the whole request.
            return {
                instance["InstanceId"]: instance["Placement"]
                for start in range(0, len(ids), _FILTER_VALUES)
                for page in paginator.paginate(
                    Filters=[{"Name": "instance-id", "Values": ids[start : start + _FILTER_VALUES]}]
                )
                for reservation in page["Reservations"]
                for instance in reservation["Instances"]
                if instance["State"]["Name"] in ("pending", "running")  # A stopped one is on no host.
            }
        except (BotoCoreError, ClientError) as error:
            raise UsageError(
                f"Cannot ask EC2 for the instances: {error}. Check the credentials, AWS_REGION and the permission "
                "ec2:DescribeInstances."
            ) from None


def placement_of(placement: PlacementTypeDef, labels: Mapping[str, str], keys: Keys) -> Placement:
    """Where EC2 names no host or partition, a label goes only if its value is one of those that we write."""
    known: Placement = {field: None for field, own in _OWN_VALUES.items() if own.fullmatch(labels.get(keys[field], ""))}
    if host := placement.get("HostId"):
        known[HOST] = host
    if number := placement.get("PartitionNumber"):
        # Partitions are numbered anew in each group and each zone. A group's name can be any text.
        zone, group = placement["AvailabilityZone"], placement.get("GroupName", "")
        rack = f"{zone}-{group}-partition-{number}"
        digest = hashlib.sha256(group.encode()).hexdigest()[:12]
        known[RACK] = rack if is_label_value(rack) else f"{zone}-{digest}-partition-{number}"
    return known
