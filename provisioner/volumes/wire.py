"""A VolumeRequest as the bytes of a CreateVolume request."""

from collections.abc import Mapping
from functools import lru_cache

from provisioner.csi import csi_pb2 as pb
from provisioner.topology.requirement import Requirement
from provisioner.topology.segments import Segment
from provisioner.volumes.volume_request import SNAPSHOT, VolumeRequest


def capabilities(request: VolumeRequest) -> list[pb.VolumeCapability]:
    listed = []
    for mode in request.csi_access_modes:
        capability = pb.VolumeCapability()
        capability.access_mode.mode = pb.VolumeCapability.AccessMode.Mode.ValueType(mode)
        if request.block:
            capability.block.SetInParent()
        else:
            capability.mount.fs_type = request.fs_type
            capability.mount.mount_flags.extend(request.mount_options)
        listed.append(capability)
    return listed


def create_request(request: VolumeRequest, requirement: Requirement | None, secrets: Mapping[str, str]) -> bytes:
    message = pb.CreateVolumeRequest(
        name=request.name,
        volume_capabilities=capabilities(request),
        parameters=request.parameters,
        secrets=secrets,
        mutable_parameters=request.mutable_parameters,
    )
    message.capacity_range.required_bytes = request.size
    if request.source and request.source.kind == SNAPSHOT:
        message.volume_content_source.snapshot.snapshot_id = request.source_handle
    elif request.source:
        message.volume_content_source.volume.volume_id = request.source_handle
    return message.SerializeToString() + (_requirement_field(requirement) if requirement else b"")


def request_for_log(request: VolumeRequest, requirement: Requirement | None) -> pb.CreateVolumeRequest:
    """Without secrets, and without mount flags, which the CSI specification warns may be sensitive too."""
    message = pb.CreateVolumeRequest.FromString(create_request(request, requirement, {}))
    for capability in message.volume_capabilities:
        if capability.mount.mount_flags:
            capability.mount.mount_flags[:] = ["[hidden]"]
    return message


def requirement_bytes(requirement: Requirement | None) -> int:
    """What the segments add to a request. Each is named twice, as requisite and as preferred."""
    return 2 * len(_encoded(requirement.requisite)[0]) if requirement else 0


def _requirement_field(requirement: Requirement) -> bytes:
    """Protobuf fields may be concatenated, so thousands of segments are encoded once and not for every claim.

    The library can put a length before these bytes only by parsing and encoding them again. Doing it here saves a
    fifth of the CPU per claim where each request names 5,000 segments, as in the benchmark's scenario `segments`.
    """
    requisite, preferred = _encoded(requirement.requisite)
    body = b"".join((requisite, *preferred[requirement.start :], *preferred[: requirement.start]))
    # A nested message is its field's number with wire type 2, its length as a varint, and its bytes.
    head = bytearray([pb.CreateVolumeRequest.ACCESSIBILITY_REQUIREMENTS_FIELD_NUMBER << 3 | 2])
    length = len(body)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(head) + bytes([length]) + body


@lru_cache(maxsize=8)
def _encoded(segments: tuple[Segment, ...]) -> tuple[bytes, list[bytes]]:
    places = [pb.Topology(segments=dict(place)) for place in segments]
    each = [pb.TopologyRequirement(preferred=[place]).SerializeToString() for place in places]
    return pb.TopologyRequirement(requisite=places).SerializeToString(), each
