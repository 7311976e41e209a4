"""The options that shape each CreateVolume request."""

from msgspec import Struct, field

from provisioner.volumes.naming import Naming


class RequestOptions(Struct, frozen=True):
    """What the driver can do, and what the sidecar's flags ask of each request."""

    driver: str
    capabilities: frozenset[str]
    topology: bool = True
    naming: Naming = field(default_factory=Naming)
    default_fs_type: str = ""
    extra_metadata: bool = False
    annotation_prefixes: tuple[str, ...] = ()
    label_prefixes: tuple[str, ...] = ()
    publish_read_only: bool = False
    attributes_classes: bool = True
    cross_namespace: bool = False
    prevent_mode_conversion: bool = True
