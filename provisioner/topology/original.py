"""The annotation that keeps the driver's own segments on a PV whose node affinity says something else."""

from collections.abc import Iterable, Mapping

import msgspec

from provisioner.topology.segments import Segment, segment

ORIGINAL_TOPOLOGY = "csi-provisioner/accessible-topology"
MAX_ORIGINAL_BYTES = 200_000  # All of an object's annotations together may have 256 KiB.


def original_annotation(segments: Iterable[Segment]) -> dict[str, str]:
    """The annotation to add to the PV's others. It is empty if the segments are too many to be recorded."""
    text = msgspec.json.encode([dict(place) for place in segments])
    return {ORIGINAL_TOPOLOGY: text.decode()} if len(text) <= MAX_ORIGINAL_BYTES else {}


def original_segments(annotations: Mapping[str, str]) -> list[Segment] | None:
    """None if the PV has no such annotation, or if somebody has made it unreadable."""
    if ORIGINAL_TOPOLOGY not in annotations:
        return None
    try:
        places = msgspec.json.decode(annotations[ORIGINAL_TOPOLOGY], type=list[dict[str, str]])
    except msgspec.DecodeError:
        return None
    return [segment(place) for place in places]
