"""The Identity and Controller services: CSI messages in, CSI messages out."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from provisioner.csi import csi_pb2 as csi

from .. import spec
from ..server import Server
from ..spec import GIB, MULTI_NODE, invalid
from .attachments import Attachments, attachments_of
from .consistency import Timing
from .ec2 import Ec2, is_id
from .parameters import snapshot_tags, volume_class
from .snapshots import Snapshots
from .volumes import Volumes, location_of

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import SnapshotTypeDef, VolumeTypeDef

NAME = "ebs.csi.aws.com"
CAPABILITIES = (
    "CREATE_DELETE_SNAPSHOT",
    "CREATE_DELETE_VOLUME",
    "GET_VOLUME",
    "LIST_SNAPSHOTS",
    "LIST_VOLUMES",
    "LIST_VOLUMES_PUBLISHED_NODES",
    "PUBLISH_UNPUBLISH_VOLUME",
)
_ONE_NODE_ONLY = "An EBS volume serves one node at a time. Use the access mode ReadWriteOnce."


class EbsDriver(Server):
    def __init__(self, ec2: Ec2, timing: Timing | None = None) -> None:
        super().__init__({"Identity": Identity(), "Controller": Controller(ec2, timing or Timing())})


class Identity:
    def get_plugin_info(self, _: object) -> csi.GetPluginInfoResponse:
        return spec.plugin_info(NAME)

    def get_plugin_capabilities(self, _: object) -> csi.GetPluginCapabilitiesResponse:
        return spec.plugin_capabilities(controller=True, topology=True)

    def probe(self, _: object) -> csi.ProbeResponse:
        """EC2 is not asked: a restart would not cure its outage, and its errors are more use on a claim."""
        return spec.ready()


class Controller:
    def __init__(self, ec2: Ec2, timing: Timing) -> None:
        self._ec2 = ec2
        self._volumes = Volumes(ec2, timing)
        self._snapshots = Snapshots(ec2, timing)
        self._attachments = Attachments(ec2, timing)

    def controller_get_capabilities(self, _: object) -> csi.ControllerGetCapabilitiesResponse:
        return spec.controller_capabilities(CAPABILITIES)

    def create_volume(self, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        if _needs_many_nodes(request.volume_capabilities):
            raise invalid(_ONE_NODE_ONLY)
        _, source_volume = spec.source_ids(request)
        if source_volume:
            raise invalid("This driver cannot clone a volume. Take a snapshot of it, and restore that.")
        if request.mutable_parameters:
            raise invalid("This driver has no mutable parameters. Put them in the StorageClass.")
        volume = self._volumes.create(request, volume_class(request.name, request.parameters))
        return csi.CreateVolumeResponse(volume=_volume(volume))

    def delete_volume(self, request: csi.DeleteVolumeRequest) -> csi.DeleteVolumeResponse:
        self._volumes.delete(_plain_id(request.volume_id))
        return csi.DeleteVolumeResponse()

    def controller_publish_volume(
        self, request: csi.ControllerPublishVolumeRequest
    ) -> csi.ControllerPublishVolumeResponse:
        if _needs_many_nodes([request.volume_capability]):
            raise invalid(_ONE_NODE_ONLY)
        if request.readonly:
            raise invalid("EC2 cannot attach a volume read-only. Mount it read-only on the node.")
        device = self._attachments.attach(_plain_id(request.volume_id), request.node_id)
        return csi.ControllerPublishVolumeResponse(publish_context={"devicePath": device})

    def controller_unpublish_volume(
        self, request: csi.ControllerUnpublishVolumeRequest
    ) -> csi.ControllerUnpublishVolumeResponse:
        self._attachments.detach(_plain_id(request.volume_id), request.node_id)
        return csi.ControllerUnpublishVolumeResponse()

    def validate_volume_capabilities(
        self, request: csi.ValidateVolumeCapabilitiesRequest
    ) -> csi.ValidateVolumeCapabilitiesResponse:
        self._ec2.existing_volume(_plain_id(request.volume_id))
        if _needs_many_nodes(request.volume_capabilities):
            return csi.ValidateVolumeCapabilitiesResponse(message=_ONE_NODE_ONLY)
        return spec.confirm(request)

    def list_volumes(self, request: csi.ListVolumesRequest) -> csi.ListVolumesResponse:
        volumes, token = spec.page(request, self._ec2.volumes([]), lambda volume: volume["VolumeId"])
        response = csi.ListVolumesResponse(next_token=token)
        for volume in volumes:
            response.entries.add(volume=_volume(volume)).status.published_node_ids.extend(attachments_of(volume))
        return response

    def controller_get_volume(self, request: csi.ControllerGetVolumeRequest) -> csi.ControllerGetVolumeResponse:
        volume = self._ec2.existing_volume(_plain_id(request.volume_id))
        status = csi.ControllerGetVolumeResponse.VolumeStatus(published_node_ids=list(attachments_of(volume)))
        return csi.ControllerGetVolumeResponse(volume=_volume(volume), status=status)

    def create_snapshot(self, request: csi.CreateSnapshotRequest) -> csi.CreateSnapshotResponse:
        tags = snapshot_tags(request.name, request.parameters)
        snapshot = self._snapshots.create(request.name, _plain_id(request.source_volume_id), tags)
        return csi.CreateSnapshotResponse(snapshot=_snapshot(snapshot))

    def delete_snapshot(self, request: csi.DeleteSnapshotRequest) -> csi.DeleteSnapshotResponse:
        self._snapshots.delete(request.snapshot_id)
        return csi.DeleteSnapshotResponse()

    def list_snapshots(self, request: csi.ListSnapshotsRequest) -> csi.ListSnapshotsResponse:
        source = _plain_id(request.source_volume_id)
        if request.snapshot_id:
            snapshot = self._ec2.snapshot(request.snapshot_id)
            found = [snapshot] if snapshot and source in ("", snapshot["VolumeId"]) else []
        elif source:
            found = self._ec2.snapshots([{"Name": "volume-id", "Values": [source]}]) if is_id("vol", source) else []
        else:
            found = self._ec2.snapshots([])
        snapshots, token = spec.page(request, found, lambda each: each["SnapshotId"])
        entries = [csi.ListSnapshotsResponse.Entry(snapshot=_snapshot(each)) for each in snapshots]
        return csi.ListSnapshotsResponse(entries=entries, next_token=token)


def _plain_id(volume_id: str) -> str:
    """In-tree PVs write aws://ZONE/vol-…. Taken for an unknown id, such a volume would be reported as deleted."""
    return re.sub("^aws://[^/]*/", "", volume_id)


def _needs_many_nodes(capabilities: Iterable[csi.VolumeCapability]) -> bool:
    return any(capability.access_mode.mode in MULTI_NODE for capability in capabilities)


def _volume(volume: VolumeTypeDef) -> csi.Volume:
    return csi.Volume(
        volume_id=volume["VolumeId"],
        capacity_bytes=volume["Size"] * GIB,
        content_source=spec.content_source(volume.get("SnapshotId", "")),
        accessible_topology=[csi.Topology(segments=location_of(volume).segment())],
    )


def _snapshot(snapshot: SnapshotTypeDef) -> csi.Snapshot:
    message = csi.Snapshot(
        snapshot_id=snapshot["SnapshotId"],
        source_volume_id=snapshot["VolumeId"],
        size_bytes=snapshot["VolumeSize"] * GIB,
        ready_to_use=snapshot["State"] == "completed",
    )
    message.creation_time.FromDatetime(snapshot["StartTime"])
    return message
