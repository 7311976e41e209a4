"""The mock driver as one object, for its command and for programs that embed it.

    driver = MockDriver(Config(zones=["a", "b"]))
    driver.hook = lambda method, request, proceed: proceed()
    driver.start(socket_path)
    driver.disks()
    driver.stop()

It can be started again, and keeps its disks.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from .. import spec
from ..server import Hook, Server
from ..spec import GIB, Status
from .config import Config, Fault
from .controller import Controller
from .files import VolumeFiles
from .node import Node
from .placement import pool_of
from .store import Disk, Segment, Snapshot, Store

_CAPABILITY_OF = {
    "CreateVolume": "CREATE_DELETE_VOLUME",
    "DeleteVolume": "CREATE_DELETE_VOLUME",
    "ControllerPublishVolume": "PUBLISH_UNPUBLISH_VOLUME",
    "ControllerUnpublishVolume": "PUBLISH_UNPUBLISH_VOLUME",
    "ListVolumes": "LIST_VOLUMES",
    "GetCapacity": "GET_CAPACITY",
    "CreateSnapshot": "CREATE_DELETE_SNAPSHOT",
    "DeleteSnapshot": "CREATE_DELETE_SNAPSHOT",
    "ListSnapshots": "LIST_SNAPSHOTS",
    "ControllerGetVolume": "GET_VOLUME",
    "ControllerModifyVolume": "MODIFY_VOLUME",
}
_STORAGE_CALLS = {*_CAPABILITY_OF, "ValidateVolumeCapabilities"}


class Identity:
    def __init__(self, config: Config) -> None:
        self._config = config

    def get_plugin_info(self, _: object) -> csi.GetPluginInfoResponse:
        return spec.plugin_info(self._config.name)

    def get_plugin_capabilities(self, _: object) -> csi.GetPluginCapabilitiesResponse:
        return spec.plugin_capabilities(controller=not self._config.node_only, topology=self._config.topology)

    def probe(self, _: object) -> csi.ProbeResponse:
        return spec.ready()


class MockDriver(Server):
    """The hook runs outside the driver's lock, so one that blocks holds up no other call."""

    def __init__(self, config: Config | None = None, hook: Hook | None = None) -> None:
        config = config or Config()
        self._config = config
        self._store = Store(config.state_file)
        files = VolumeFiles(config.data_dir) if config.data_dir else None
        services: dict[str, object] = {"Identity": Identity(config), "Node": Node(config, self._store, files)}
        if not config.node_only:
            services["Controller"] = Controller(config, self._store, files)
        super().__init__(services, hook)

    @property
    def config(self) -> Config:
        return self._config

    def disks(self) -> list[Disk]:
        """Oldest first."""
        with self._store.locked():
            return list(self._store.disks.values())

    def snapshots(self) -> list[Snapshot]:
        with self._store.locked():
            return list(self._store.snapshots.values())

    def add_disk(self, volume_id: str, size: int = GIB, segments: Sequence[Segment] = (), name: str = "") -> Disk:
        """Make a disk exist without a call, whether or not there is room for it."""
        pools = [pool_of(self._config, segment) for segment in segments or [{}]]
        disk = Disk(volume_id, name or volume_id, size, list(segments), pools)
        with self._store.locked():
            self._store.set_disk(volume_id, disk)
        return disk

    def add_snapshot(self, snapshot_id: str, size: int = GIB, source_volume: str = "vol-gone") -> Snapshot:
        snapshot = Snapshot(snapshot_id, snapshot_id, source_volume, size, int(time.time()))
        with self._store.locked():
            self._store.set_snapshot(snapshot_id, snapshot)
        return snapshot

    def dispatch(self, method: str, request: Any, handler: Callable[[Any], Any]) -> Any:
        if method in _STORAGE_CALLS:
            self._admit(method, request)
            if self._config.latency:
                time.sleep(self._config.latency)
        with self._store.locked():
            fault = self._take_fault(method)
            if fault is None:
                return super().dispatch(method, request, handler)
            if fault.after:
                super().dispatch(method, request, handler)
            message = f"The mock driver was told to fail {method}."
            if self._config.fault_length:
                message = f"{message} Request id: {uuid.uuid4()} ".ljust(self._config.fault_length, "x")
            raise Status(fault.code, message)

    def _admit(self, method: str, request: Any) -> None:
        capability = _CAPABILITY_OF.get(method)
        if capability and capability not in self._config.capabilities:
            raise Status(StatusCode.UNIMPLEMENTED, f"This driver lacks {capability}.")
        if not hasattr(request, "secrets"):
            return
        for key, value in self._config.secrets.items():
            if request.secrets.get(key) != value:
                raise Status(StatusCode.UNAUTHENTICATED, f"The secret {key!r} is missing or wrong.")

    def _take_fault(self, method: str) -> Fault | None:
        fault = next((fault for fault in self._config.faults if fault.method == method and fault.times != 0), None)
        if fault and fault.times:
            fault.times -= 1
        return fault
