"""The mock's Node service.

With --data-dir, a filesystem volume is a bind mount that keeps its files. Without it nothing is mounted, and no
privilege is needed: the volume is an empty folder that goes when it is unpublished. A block volume is an empty file.
"""

import shutil
from pathlib import Path

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from ..spec import MULTI_NODE, Mode, Status, invalid
from .config import Config
from .controller import usage
from .files import VolumeFiles
from .store import Mount, Store


class Node:
    def __init__(self, config: Config, store: Store, files: VolumeFiles | None) -> None:
        self._config = config
        self._store = store
        self._files = files

    def node_get_info(self, _: object) -> csi.NodeGetInfoResponse:
        topology = csi.Topology(segments=self._config.node_segment()) if self._config.topology else None
        return csi.NodeGetInfoResponse(node_id=self._config.node_id, accessible_topology=topology)

    def node_get_capabilities(self, _: object) -> csi.NodeGetCapabilitiesResponse:
        response = csi.NodeGetCapabilitiesResponse()
        if "SINGLE_NODE_MULTI_WRITER" in self._config.capabilities:
            response.capabilities.add().rpc.type = csi.NodeServiceCapability.RPC.SINGLE_NODE_MULTI_WRITER
        return response

    def node_publish_volume(self, request: csi.NodePublishVolumeRequest) -> csi.NodePublishVolumeResponse:
        target = Path(request.target_path)
        if not target.is_absolute():
            raise invalid("target_path must be absolute.")
        self._check_exists(request.volume_id)
        block = request.volume_capability.HasField("block")
        wanted = Mount(request.volume_id, usage(request.volume_capability, readonly=request.readonly))
        recorded = self._store.mounts.get(str(target))
        if recorded is None:
            self._check_may_share(request)
            _create_empty(target, block=block)
            self._store.set_mount(str(target), wanted)
        elif recorded != wanted:
            raise Status(StatusCode.ALREADY_EXISTS, f"{target} has {recorded.volume} as {recorded.usage}.")
        # Also for a repeated call: the record outlasts a reboot, and the mount does not.
        if self._files and not block:
            try:
                self._files.mount(request.volume_id, target, readonly=request.readonly)
            except (Status, OSError):
                self._store.set_mount(str(target), None)
                raise
        return csi.NodePublishVolumeResponse()

    def node_unpublish_volume(self, request: csi.NodeUnpublishVolumeRequest) -> csi.NodeUnpublishVolumeResponse:
        target = Path(request.target_path)
        recorded = self._store.mounts.get(str(target))
        # Only a path that was empty when this driver took it over is ever removed.
        if recorded and recorded.volume == request.volume_id:
            self._remove(target)
            self._store.set_mount(str(target), None)
        else:
            self._check_exists(request.volume_id)
        return csi.NodeUnpublishVolumeResponse()

    def _remove(self, target: Path) -> None:
        if not target.is_dir():
            target.unlink(missing_ok=True)
        elif self._files:
            self._files.unmount(target)
        else:
            shutil.rmtree(target)

    def _check_exists(self, volume_id: str) -> None:
        if not self._config.node_only:
            self._store.disk(volume_id)

    def _check_may_share(self, request: csi.NodePublishVolumeRequest) -> None:
        # A driver without this capability is sent SINGLE_NODE_WRITER even for a volume that pods may share.
        if "SINGLE_NODE_MULTI_WRITER" not in self._config.capabilities:
            return
        if request.volume_capability.access_mode.mode in {*MULTI_NODE, Mode.SINGLE_NODE_MULTI_WRITER}:
            return
        if any(mount.volume == request.volume_id for mount in self._store.mounts.values()):
            raise Status(StatusCode.FAILED_PRECONDITION, f"{request.volume_id} is published at another path.")


def _create_empty(target: Path, *, block: bool) -> None:
    try:
        if _has_content(target):
            raise Status(StatusCode.FAILED_PRECONDITION, f"{target} is not empty.")
        if block:
            target.touch()
        else:
            target.mkdir(exist_ok=True)
    except OSError as error:
        raise Status(StatusCode.FAILED_PRECONDITION, f"Cannot create {target}: {error.strerror}.") from None


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0
