"""The mock's Node service. It mounts nothing: a published volume is an empty folder, or an empty file for a block."""

import shutil
from pathlib import Path

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from ..spec import MULTI_NODE, Mode, Status, invalid
from .config import Config
from .controller import usage
from .store import Mount, Store


class Node:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store = config, store

    def node_get_info(self, _: object) -> csi.NodeGetInfoResponse:
        topology = csi.Topology(segments=self._config.node_segment()) if self._config.topology else None
        return csi.NodeGetInfoResponse(node_id=self._config.node_id, accessible_topology=topology)

    def node_get_capabilities(self, _: object) -> csi.NodeGetCapabilitiesResponse:
        response = csi.NodeGetCapabilitiesResponse()
        if "SINGLE_NODE_MULTI_WRITER" in self._config.capabilities:
            response.capabilities.add().rpc.type = csi.NodeServiceCapability.RPC.SINGLE_NODE_MULTI_WRITER
        return response

    def node_publish_volume(self, request: csi.NodePublishVolumeRequest) -> csi.NodePublishVolumeResponse:
        target, capability = Path(request.target_path), request.volume_capability
        if not target.is_absolute():
            raise invalid("target_path must be absolute.")
        self._check_exists(request.volume_id)
        wanted = Mount(request.volume_id, usage(capability, request.readonly))
        if mount := self._store.mounts.get(str(target)):
            if mount != wanted:
                raise Status(StatusCode.ALREADY_EXISTS, f"{target} has {mount.volume} as {mount.usage}.")
            return csi.NodePublishVolumeResponse()
        # A driver that does not offer the finer modes is sent SINGLE_NODE_WRITER for a volume that pods may share.
        finer = "SINGLE_NODE_MULTI_WRITER" in self._config.capabilities
        alone = finer and capability.access_mode.mode not in {*MULTI_NODE, Mode.SINGLE_NODE_MULTI_WRITER}
        if alone and any(mount.volume == request.volume_id for mount in self._store.mounts.values()):
            raise Status(StatusCode.FAILED_PRECONDITION, f"{request.volume_id} is published at another path.")
        _make(target, block=capability.HasField("block"))
        self._store.set_mount(str(target), wanted)
        return csi.NodePublishVolumeResponse()

    def node_unpublish_volume(self, request: csi.NodeUnpublishVolumeRequest) -> csi.NodeUnpublishVolumeResponse:
        target = Path(request.target_path)
        mount = self._store.mounts.get(str(target))
        # Only a path that was empty when this driver took it over is ever removed.
        if mount and mount.volume == request.volume_id:
            if target.is_dir():
                shutil.rmtree(target)
            target.unlink(missing_ok=True)
            self._store.set_mount(str(target), None)
        else:
            self._check_exists(request.volume_id)
        return csi.NodeUnpublishVolumeResponse()

    def _check_exists(self, volume_id: str) -> None:
        if not self._config.node_only:
            self._store.disk(volume_id)


def _make(target: Path, *, block: bool) -> None:
    try:
        if target.exists() and (any(target.iterdir()) if target.is_dir() else target.stat().st_size):
            raise Status(StatusCode.FAILED_PRECONDITION, f"{target} is not empty.")
        if block:
            target.touch()
        else:
            target.mkdir(exist_ok=True)
    except OSError as error:
        raise Status(StatusCode.FAILED_PRECONDITION, f"Cannot create {target}: {error.strerror}.") from None
