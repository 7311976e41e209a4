"""The mock's Controller service. Every method runs under the store's lock."""

import secrets
import time
from collections.abc import Mapping

from grpc import StatusCode
from msgspec.structs import replace

from provisioner.csi import csi_pb2 as csi

from .. import spec
from ..spec import GIB, Status, invalid
from .config import Config
from .files import VolumeFiles
from .placement import Placement, pool_of, reaches
from .store import Disk, Snapshot, Store


def usage(capability: csi.VolumeCapability, *, readonly: bool) -> str:
    """Equal for two publish requests that are compatible. Mount flags stay out: they may hold secrets."""
    reach = "shared" if capability.access_mode.mode in spec.MULTI_NODE else "exclusive"
    kind = "block" if capability.HasField("block") else f"mount:{capability.mount.fs_type}"
    return f"{reach} {kind} {'ro' if readonly else 'rw'}"


class Controller:
    def __init__(self, config: Config, store: Store, files: VolumeFiles | None) -> None:
        self._config = config
        self._store = store
        self._files = files

    def controller_get_capabilities(self, _: object) -> csi.ControllerGetCapabilitiesResponse:
        return spec.controller_capabilities(self._config.capabilities)

    def create_volume(self, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        snapshot_id, volume_id = spec.source_ids(request)
        self._check_mutable(request.mutable_parameters)
        if request.HasField("accessibility_requirements") and not self._config.topology:
            raise invalid("This driver has no topology, so a request must not have accessibility_requirements.")
        # Before the source is looked up: a repeat must succeed even if the source has gone since.
        if disk := self._store.disks_by_name.get(request.name):
            if difference := _difference(disk, request):
                raise Status(StatusCode.ALREADY_EXISTS, f"The volume {disk.name!r} exists with other {difference}.")
            return csi.CreateVolumeResponse(volume=_volume(disk))
        size = spec.choose_size(request.capacity_range, GIB, smallest=self._source_size(snapshot_id, volume_id))
        placement = Placement(self._config, request.parameters, self._store.used)
        places = placement.choose(request.accessibility_requirements, size)
        disk = Disk(
            id=f"vol-{secrets.token_hex(8)}",
            name=request.name,
            size=size,
            segments=[place for place in places if place],
            pools=[pool_of(self._config, place) for place in places],
            parameters=dict(request.parameters),
            mutable_parameters=dict(request.mutable_parameters),
            source_snapshot=snapshot_id,
            source_volume=volume_id,
        )
        if self._files and (snapshot_id or volume_id):
            self._files.copy(snapshot_id or volume_id, disk.id)
        self._store.set_disk(disk.id, disk)
        return csi.CreateVolumeResponse(volume=_volume(disk))

    def delete_volume(self, request: csi.DeleteVolumeRequest) -> csi.DeleteVolumeResponse:
        if disk := self._store.disks.get(request.volume_id):
            if disk.attachments:
                raise _in_use(disk)
            if self._files:
                self._files.delete(disk.id)
            self._store.set_disk(disk.id, None)
        return csi.DeleteVolumeResponse()

    def controller_publish_volume(
        self, request: csi.ControllerPublishVolumeRequest
    ) -> csi.ControllerPublishVolumeResponse:
        disk = self._store.disk(request.volume_id)
        node = request.node_id
        if node != self._config.node_id and not {node, "*"}.intersection(self._config.nodes):
            raise Status(StatusCode.NOT_FOUND, f"There is no node {node!r}. Add it to --nodes.")
        wanted = usage(request.volume_capability, readonly=request.readonly)
        if node not in disk.attachments:
            if disk.attachments and not all(use.startswith("shared") for use in (wanted, *disk.attachments.values())):
                raise _in_use(disk)
            self._store.set_disk(disk.id, replace(disk, attachments={**disk.attachments, node: wanted}))
        elif disk.attachments[node] != wanted:
            raise Status(StatusCode.ALREADY_EXISTS, f"{disk.id} is attached to {node} as {disk.attachments[node]}.")
        return csi.ControllerPublishVolumeResponse()

    def controller_unpublish_volume(
        self, request: csi.ControllerUnpublishVolumeRequest
    ) -> csi.ControllerUnpublishVolumeResponse:
        if disk := self._store.disks.get(request.volume_id):
            # No node id means every node.
            kept = {node: use for node, use in disk.attachments.items() if request.node_id not in ("", node)}
            self._store.set_disk(disk.id, replace(disk, attachments=kept))
        return csi.ControllerUnpublishVolumeResponse()

    def validate_volume_capabilities(
        self, request: csi.ValidateVolumeCapabilitiesRequest
    ) -> csi.ValidateVolumeCapabilitiesResponse:
        self._store.disk(request.volume_id)
        return spec.confirm(request)

    def list_volumes(self, request: csi.ListVolumesRequest) -> csi.ListVolumesResponse:
        disks, token = spec.page(request, self._store.disks.values(), lambda disk: disk.id)
        response = csi.ListVolumesResponse(next_token=token)
        for disk in disks:
            response.entries.add(volume=_volume(disk)).status.published_node_ids.extend(disk.attachments)
        return response

    def controller_get_volume(self, request: csi.ControllerGetVolumeRequest) -> csi.ControllerGetVolumeResponse:
        disk = self._store.disk(request.volume_id)
        status = csi.ControllerGetVolumeResponse.VolumeStatus(published_node_ids=list(disk.attachments))
        return csi.ControllerGetVolumeResponse(volume=_volume(disk), status=status)

    def controller_modify_volume(
        self, request: csi.ControllerModifyVolumeRequest
    ) -> csi.ControllerModifyVolumeResponse:
        disk = self._store.disk(request.volume_id)
        self._check_mutable(request.mutable_parameters)
        merged = {**disk.mutable_parameters, **request.mutable_parameters}
        self._store.set_disk(disk.id, replace(disk, mutable_parameters=merged))
        return csi.ControllerModifyVolumeResponse()

    def get_capacity(self, request: csi.GetCapacityRequest) -> csi.GetCapacityResponse:
        placement = Placement(self._config, request.parameters, self._store.used)
        room = placement.room(dict(request.accessible_topology.segments))
        response = csi.GetCapacityResponse(available_capacity=min(sum(room), 2**63 - 1))
        response.maximum_volume_size.value = max(room, default=0)
        return response

    def create_snapshot(self, request: csi.CreateSnapshotRequest) -> csi.CreateSnapshotResponse:
        snapshot = next((each for each in self._store.snapshots.values() if each.name == request.name), None)
        if snapshot is None:
            disk = self._store.disk(request.source_volume_id)
            snapshot = Snapshot(f"snap-{secrets.token_hex(8)}", request.name, disk.id, disk.size, int(time.time()))
            if self._files:
                self._files.copy(disk.id, snapshot.id)
            self._store.set_snapshot(snapshot.id, snapshot)
        elif snapshot.source_volume != request.source_volume_id:
            raise Status(StatusCode.ALREADY_EXISTS, f"The snapshot {request.name!r} is of {snapshot.source_volume}.")
        return csi.CreateSnapshotResponse(snapshot=_snapshot(snapshot))

    def delete_snapshot(self, request: csi.DeleteSnapshotRequest) -> csi.DeleteSnapshotResponse:
        if self._files and request.snapshot_id in self._store.snapshots:
            self._files.delete(request.snapshot_id)
        self._store.set_snapshot(request.snapshot_id, None)
        return csi.DeleteSnapshotResponse()

    def list_snapshots(self, request: csi.ListSnapshotsRequest) -> csi.ListSnapshotsResponse:
        matching = (
            each
            for each in self._store.snapshots.values()
            if request.snapshot_id in ("", each.id) and request.source_volume_id in ("", each.source_volume)
        )
        snapshots, token = spec.page(request, matching, lambda each: each.id)
        entries = [csi.ListSnapshotsResponse.Entry(snapshot=_snapshot(each)) for each in snapshots]
        return csi.ListSnapshotsResponse(entries=entries, next_token=token)

    def _check_mutable(self, parameters: Mapping[str, str]) -> None:
        if parameters and "MODIFY_VOLUME" not in self._config.capabilities:
            raise invalid("This driver lacks MODIFY_VOLUME, so a request must not have mutable_parameters.")
        for key in parameters:
            if key not in self._config.mutable_parameters:
                raise invalid(f"{key!r} is not a mutable parameter. Use {', '.join(self._config.mutable_parameters)}.")

    def _source_size(self, snapshot_id: str, volume_id: str) -> int:
        if not (snapshot_id or volume_id):
            return 1
        capability = "CLONE_VOLUME" if volume_id else "CREATE_DELETE_SNAPSHOT"
        if capability not in self._config.capabilities:
            raise invalid(f"This driver lacks {capability}, so it cannot use that source.")
        if volume_id:
            return self._store.disk(volume_id).size
        if snapshot_id not in self._store.snapshots:
            raise Status(StatusCode.NOT_FOUND, f"There is no snapshot {snapshot_id!r}.")
        return self._store.snapshots[snapshot_id].size


def _difference(disk: Disk, request: csi.CreateVolumeRequest) -> str:
    requisite = request.accessibility_requirements.requisite
    same = {
        "capacity": spec.fits(disk.size, request.capacity_range),
        "parameters": disk.parameters == dict(request.parameters),
        "mutable parameters": dict(request.mutable_parameters).items() <= disk.mutable_parameters.items(),
        "content": (disk.source_snapshot, disk.source_volume) == spec.source_ids(request),
        "topology": not requisite or reaches(disk.segments, (place.segments for place in requisite)),
    }
    return " and ".join(what for what, equal in same.items() if not equal)


def _in_use(disk: Disk) -> Status:
    return Status(StatusCode.FAILED_PRECONDITION, f"{disk.id} is attached to {', '.join(disk.attachments)}.")


def _volume(disk: Disk) -> csi.Volume:
    return csi.Volume(
        volume_id=disk.id,
        capacity_bytes=disk.size,
        content_source=spec.content_source(disk.source_snapshot, disk.source_volume),
        accessible_topology=[csi.Topology(segments=segment) for segment in disk.segments],
    )


def _snapshot(snapshot: Snapshot) -> csi.Snapshot:
    message = csi.Snapshot(
        snapshot_id=snapshot.id, source_volume_id=snapshot.source_volume, size_bytes=snapshot.size, ready_to_use=True
    )
    message.creation_time.FromSeconds(snapshot.created)
    return message
