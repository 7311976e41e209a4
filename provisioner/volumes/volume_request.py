"""A VolumeRequest: all that is needed to ask for a volume and write its PV, without the claim, the class or the node.

The journal stores these, so a field's name and meaning never change within a format version.
"""

from msgspec import Struct

from provisioner.kube.api.types import Reference

SNAPSHOT = "VolumeSnapshot"
CLAIM = "PersistentVolumeClaim"


class Stored(Struct, rename="camel", frozen=True, omit_defaults=True, gc=False):
    pass


class SecretRef(Stored, frozen=True):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Source(Stored, frozen=True):
    """A snapshot to restore, or a claim to clone."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{'snapshot' if self.kind == SNAPSHOT else 'claim'} {self.namespace}/{self.name}"


class VolumeRequest(Stored, frozen=True):
    name: str
    claim: Reference
    class_name: str
    class_uid: str
    provisioner: str  # The class's: the driver, or its in-tree plugin.
    reclaim_policy: str
    size: int
    access_modes: tuple[str, ...]
    csi_access_modes: tuple[int, ...]
    block: bool = False
    read_only: bool = False
    fs_type: str = ""
    mount_options: tuple[str, ...] = ()
    parameters: dict[str, str] = {}
    attributes_class: str = ""
    mutable_parameters: dict[str, str] = {}
    source: Source | None = None
    source_handle: str = ""
    secrets: dict[str, SecretRef] = {}  # By use: "provisioner", "node-stage" and so on.
    node: str = ""
    topology: bool = False
