"""What EC2 knows: where a volume is, which volumes a cluster owns, and the host and partition of an instance."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from provisioner.errors import UsageError
from provisioner.kube.api.names import is_label_value
from provisioner.labelling.nodes.labels import HOST, RACK, Keys, Machine, Placement
from provisioner.labelling.providers import Disk

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ec2.type_defs import FilterTypeDef, PlacementTypeDef, VolumeTypeDef

_FILTER_VALUES = 200  # The most that one request may have.
_PAGE_SIZE = 500  # The most that DescribeVolumes returns at once.
_GONE = ("deleting", "deleted")
_TOPOLOGY = "topology.ebs.csi.aws.com"
_OUTPOST_ARN = re.compile(r"arn:([^:]+):outposts:([^:]+):([^:]+):outpost/(.+)")
_CLUSTER_TAG = "kubernetes.io/cluster/"
_CREATED_FOR = "kubernetes.io/created-for"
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


class ClusterDisk(NamedTuple):
    """An EBS volume that carries a cluster's tag. A name that its tags do not give is empty."""

    id: str
    size_gib: int
    zone: str
    created: datetime
    attached: bool
    claim: str  # NAMESPACE/NAME.
    volume_name: str  # The name of the PV that it was made for.
    by_csi_driver: bool  # False for one that the in-tree plugin or another tool made, such as a node's root disk.


class Ec2Disks:
    """The webhook's provider for EBS."""

    driver = "ebs.csi.aws.com"

    def __init__(self, read_timeout: float = 5, attempts: int = 2) -> None:
        self._ec2 = _client(read_timeout=read_timeout, attempts=attempts)

    async def find(self, handle: str) -> list[Disk]:
        volume_id = volume_id_of(handle)
        if not re.fullmatch(r"vol-[0-9a-f]{8,32}", volume_id):  # A filter would read other text as a pattern.
            return []
        reply = await asyncio.to_thread(
            self._ec2.describe_volumes, Filters=[{"Name": "volume-id", "Values": [volume_id]}]
        )
        region = self._ec2.meta.region_name
        return [Disk(_segments_of(volume), region) for volume in reply["Volumes"] if volume["State"] not in _GONE]

    def owned_by(self, cluster_id: str) -> list[ClusterDisk]:
        """The volumes tagged `kubernetes.io/cluster/<cluster_id>=owned`, oldest first. It blocks."""
        from botocore.exceptions import BotoCoreError, ClientError

        tag = _CLUSTER_TAG + cluster_id
        filters: list[FilterTypeDef] = [{"Name": f"tag:{tag}", "Values": ["owned"]}]
        paginator = self._ec2.get_paginator("describe_volumes")
        try:
            pages = paginator.paginate(Filters=filters, PaginationConfig={"PageSize": _PAGE_SIZE})
            volumes = [volume for page in pages for volume in page["Volumes"] if volume["State"] not in _GONE]
        except (BotoCoreError, ClientError) as error:
            raise UsageError(
                f"Cannot ask EC2 for the volumes: {error}. Check the credentials, AWS_REGION and the permission "
                "ec2:DescribeVolumes."
            ) from None
        # The tag is checked again, so that no wildcard in the id can bring in another cluster's volumes.
        disks = [_cluster_disk(volume) for volume in volumes if _tags_of(volume).get(tag) == "owned"]
        return sorted(disks, key=lambda disk: (disk.created, disk.id))


def volume_id_of(handle: str) -> str:
    """A PV may spell its volume as `vol-…` or as `aws://ZONE/vol-…`."""
    return re.sub(r"^aws://[^/]*/+", "", handle)


def _zones_of(volume: Mapping[str, Any]) -> list[str]:
    """A Multi-AZ volume has a standby zone, which changes places with the active one in a failover."""
    standbys = volume.get("MultiAvailabilityZoneConfiguration", {}).get("StandbyAvailabilityZones", ())
    return sorted({place["AvailabilityZone"] for place in (volume, *standbys)})


def _segments_of(volume: VolumeTypeDef) -> list[dict[str, str]]:
    return [{f"{_TOPOLOGY}/zone": zone} | _outpost_of(volume) for zone in _zones_of(volume)]


def _outpost_of(volume: VolumeTypeDef) -> dict[str, str]:
    """Only the instances of an Outpost reach its volumes. AWS's driver labels their nodes with the parts of its ARN."""
    arn = volume.get("OutpostArn")
    if not arn:
        return {}
    parts = _OUTPOST_ARN.fullmatch(arn)
    if parts is None:
        raise ValueError(f"EC2 places the volume on an Outpost, but {arn!r} is not an Outpost's ARN")
    keys = (f"{_TOPOLOGY}/{part}" for part in ("partition", "region", "account-id", "outpost-id"))
    return dict(zip(keys, parts.groups(), strict=True))


def _tags_of(volume: VolumeTypeDef) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in volume.get("Tags", ())}


def _cluster_disk(volume: VolumeTypeDef) -> ClusterDisk:
    tags = _tags_of(volume)
    claim_name = tags.get(f"{_CREATED_FOR}/pvc/name", "")
    claim_namespace = tags.get(f"{_CREATED_FOR}/pvc/namespace", "")
    return ClusterDisk(
        id=volume["VolumeId"],
        size_gib=volume["Size"],
        zone=" and ".join(_zones_of(volume)),
        created=volume["CreateTime"],
        attached=bool(volume.get("Attachments")),
        claim=f"{claim_namespace}/{claim_name}" if claim_name else "",
        volume_name=tags.get("CSIVolumeName") or tags.get(f"{_CREATED_FOR}/pv/name", ""),
        by_csi_driver="CSIVolumeName" in tags,
    )


class Ec2Placements:
    """A source for label-nodes."""

    def __init__(self, keys: Keys) -> None:
        self._ec2 = _client(read_timeout=30, attempts=3)
        self._keys = keys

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
        zone = placement["AvailabilityZone"]
        group = placement.get("GroupName", "")
        rack = f"{zone}-{group}-partition-{number}"
        digest = hashlib.sha256(group.encode()).hexdigest()[:12]
        known[RACK] = rack if is_label_value(rack) else f"{zone}-{digest}-partition-{number}"
    return known
