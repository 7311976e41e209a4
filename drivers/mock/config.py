"""What a mock driver pretends to be."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grpc import StatusCode

SCOPES = ("segment", "local", "rack", "zonal", "regional")
CAPABILITIES = frozenset(
    {
        "CLONE_VOLUME",
        "CREATE_DELETE_SNAPSHOT",
        "CREATE_DELETE_VOLUME",
        "GET_CAPACITY",
        "GET_VOLUME",
        "LIST_SNAPSHOTS",
        "LIST_VOLUMES",
        "LIST_VOLUMES_PUBLISHED_NODES",
        "MODIFY_VOLUME",
        "PUBLISH_READONLY",
        "PUBLISH_UNPUBLISH_VOLUME",
        "SINGLE_NODE_MULTI_WRITER",
    }
)


@dataclass
class Fault:
    """Fails the next `times` calls of a method, or all of them. With `after`, each does its work first."""

    method: str
    code: StatusCode
    times: int | None = None
    after: bool = False


@dataclass
class Config:
    """It may be changed while the driver runs, except for `state_file`, `data_dir` and `node_only`."""

    name: str = "mock.csi.example.com"
    capabilities: Collection[str] = CAPABILITIES
    topology: bool = True

    # An empty key becomes topology.<name>/zone, /rack or /node.
    zone_key: str = ""
    rack_key: str = ""
    node_key: str = ""
    # Empty: whichever ones a request names exist.
    zones: Sequence[str] = ()
    racks: Sequence[str] = ()
    # For classes without a `scope` parameter. "segment" is a segment of the request, whole, whatever its keys.
    scope: str = "segment"

    # Bytes in each pool that `pools` does not list. A pool is named NODE, ZONE/RACK or ZONE.
    capacity: int = 1 << 60
    pools: dict[str, int] = field(default_factory=dict)

    node_id: str = "mock-node"
    node_zone: str = ""
    node_rack: str = ""
    # Make volumes on this node only, and report the node key in NodeGetInfo.
    per_node: bool = False
    # No Controller service: the volumes are another process's, so any id is taken to exist.
    node_only: bool = False
    # The nodes besides `node_id` that volumes can be attached to. "*" stands for any.
    nodes: Collection[str] = ()

    mutable_parameters: Collection[str] = ("iops", "throughput", "tier")
    # What every Controller call with a `secrets` field must carry.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    # Seconds before each Controller call other than ControllerGetCapabilities.
    latency: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    # With this, each fault's message has a request id of its own, and is padded to so many characters.
    fault_length: int = 0
    state_file: Path | None = None
    # Where volumes keep their files. Without it, nothing is mounted and no file is kept.
    data_dir: Path | None = None

    def __post_init__(self) -> None:
        self.zone_key = self.zone_key or f"topology.{self.name}/zone"
        self.rack_key = self.rack_key or f"topology.{self.name}/rack"
        self.node_key = self.node_key or f"topology.{self.name}/node"

    def node_segment(self) -> dict[str, str]:
        """Where this node is. With no zone or rack to name, it is a place of its own."""
        values = {
            self.zone_key: self.node_zone or next(iter(self.zones), ""),
            self.rack_key: self.node_rack or next(iter(self.racks), ""),
        }
        segment = {key: value for key, value in values.items() if value}
        if self.per_node or not segment:
            segment[self.node_key] = self.node_id
        return segment
