"""What the CSI specification asks of every driver, whatever its storage."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from grpc import StatusCode

from provisioner import __version__
from provisioner.csi import csi_pb2 as csi

T = TypeVar("T")
Mode = csi.VolumeCapability.AccessMode
GIB = 1 << 30
MULTI_NODE = {Mode.MULTI_NODE_READER_ONLY, Mode.MULTI_NODE_SINGLE_WRITER, Mode.MULTI_NODE_MULTI_WRITER}
_TOKEN_PREFIX = "after:"

_REQUIRED = {
    "CreateVolume": ("name", "volume_capabilities"),
    "DeleteVolume": ("volume_id",),
    "ControllerPublishVolume": ("volume_id", "node_id", "volume_capability"),
    "ControllerUnpublishVolume": ("volume_id",),
    "ValidateVolumeCapabilities": ("volume_id", "volume_capabilities"),
    "ControllerGetVolume": ("volume_id",),
    "ControllerModifyVolume": ("volume_id",),
    "CreateSnapshot": ("name", "source_volume_id"),
    "DeleteSnapshot": ("snapshot_id",),
    "NodePublishVolume": ("volume_id", "target_path", "volume_capability"),
    "NodeUnpublishVolume": ("volume_id", "target_path"),
}


class Status(Exception):
    """Ends a call with a gRPC status."""

    def __init__(self, code: StatusCode, message: str = "") -> None:
        super().__init__(f"{code.name}: {message}")
        self.code = code
        self.message = message


def invalid(message: str) -> Status:
    return Status(StatusCode.INVALID_ARGUMENT, message)


def check_required(method: str, request: Any) -> None:
    for field in _REQUIRED.get(method, ()):
        value = getattr(request, field)
        if not value:
            raise invalid(f"{method} needs {field}.")
        if field.startswith("volume_capabilit"):
            capabilities = [value] if field == "volume_capability" else value
            for capability in capabilities:
                if not capability.WhichOneof("access_type") or not capability.access_mode.mode:
                    raise invalid(f"{method} needs {field} with an access type (mount or block) and an access mode.")


def choose_size(wanted: csi.CapacityRange, default: int, smallest: int = 1, unit: int = 1) -> int:
    """The least size in bytes that is within the range, at least `smallest`, and a multiple of `unit`."""
    required = wanted.required_bytes
    limit = wanted.limit_bytes
    if required < 0 or limit < 0:
        raise invalid("capacity_range must not be negative.")
    if 0 < limit < required:
        raise invalid(f"required_bytes ({required}) is more than limit_bytes ({limit}).")
    if limit:
        default = min(default, limit // unit * unit)
    size = max(required or default, smallest)
    size = (size + unit - 1) // unit * unit
    if 0 < limit < size:
        raise Status(StatusCode.OUT_OF_RANGE, f"The volume would need {size} bytes, but limit_bytes is {limit}.")
    return size


def fits(size: int, wanted: csi.CapacityRange) -> bool:
    return wanted.required_bytes <= size <= (wanted.limit_bytes or size)


def source_ids(request: csi.CreateVolumeRequest) -> tuple[str, str]:
    """The snapshot to restore and the volume to clone. At most one is not empty."""
    source = request.volume_content_source
    ids = source.snapshot.snapshot_id, source.volume.volume_id
    if request.HasField("volume_content_source") and not any(ids):
        raise invalid("volume_content_source needs a snapshot id or a volume id.")
    return ids


def content_source(snapshot_id: str, volume_id: str = "") -> csi.VolumeContentSource | None:
    if snapshot_id:
        return csi.VolumeContentSource(snapshot=csi.VolumeContentSource.SnapshotSource(snapshot_id=snapshot_id))
    if volume_id:
        return csi.VolumeContentSource(volume=csi.VolumeContentSource.VolumeSource(volume_id=volume_id))
    return None


def page(
    request: csi.ListVolumesRequest | csi.ListSnapshotsRequest, items: Iterable[T], key: Callable[[T], str]
) -> tuple[list[T], str]:
    """One page, and the next one's token. A token names the last id, so changes between pages skip nothing."""
    if request.max_entries < 0:
        raise invalid("max_entries must not be negative.")
    if request.starting_token and not request.starting_token.startswith(_TOKEN_PREFIX):
        raise Status(StatusCode.ABORTED, "This driver did not issue that starting_token. List again without one.")
    after = request.starting_token.removeprefix(_TOKEN_PREFIX)
    rest = sorted((item for item in items if key(item) > after), key=key)
    if 0 < request.max_entries < len(rest):
        return rest[: request.max_entries], _TOKEN_PREFIX + key(rest[request.max_entries - 1])
    return rest, ""


def confirm(request: csi.ValidateVolumeCapabilitiesRequest) -> csi.ValidateVolumeCapabilitiesResponse:
    """Only the capabilities are echoed: that tells the caller that the other fields were not checked."""
    response = csi.ValidateVolumeCapabilitiesResponse()
    response.confirmed.volume_capabilities.extend(request.volume_capabilities)
    return response


def controller_capabilities(names: Iterable[str]) -> csi.ControllerGetCapabilitiesResponse:
    response = csi.ControllerGetCapabilitiesResponse()
    for name in sorted(names):
        response.capabilities.add().rpc.type = csi.ControllerServiceCapability.RPC.Type.Value(name)
    return response


def plugin_capabilities(*, controller: bool, topology: bool) -> csi.GetPluginCapabilitiesResponse:
    response = csi.GetPluginCapabilitiesResponse()
    if controller:
        response.capabilities.add().service.type = csi.PluginCapability.Service.CONTROLLER_SERVICE
    if topology:
        response.capabilities.add().service.type = csi.PluginCapability.Service.VOLUME_ACCESSIBILITY_CONSTRAINTS
    return response


def plugin_info(name: str) -> csi.GetPluginInfoResponse:
    return csi.GetPluginInfoResponse(name=name, vendor_version=__version__)


def ready() -> csi.ProbeResponse:
    response = csi.ProbeResponse()
    response.ready.value = True
    return response
