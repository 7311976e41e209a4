"""The fields of API objects that we read. Decoding skips all others, so these must never be written back."""

from datetime import datetime

from msgspec import Struct, field


class Slim(Struct, rename="camel", frozen=True, gc=False):
    """Decoded objects form no cycles, so the garbage collector need not walk them."""


class Meta(Slim, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    deletion_timestamp: str | None = None


class Object(Slim, frozen=True):
    metadata: Meta = Meta()


class Reference(Slim, frozen=True):
    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""


class Phase(Slim, frozen=True):
    phase: str = ""


class NodeMeta(Slim, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    creation_timestamp: datetime | None = None


class Node(Slim, frozen=True):
    metadata: NodeMeta = NodeMeta()


class NodeDriver(Slim, frozen=True):
    name: str = ""
    topology_keys: tuple[str, ...] | None = None


class CSINodeSpec(Slim, frozen=True):
    drivers: tuple[NodeDriver, ...] | None = None


class CSINode(Object, frozen=True):
    spec: CSINodeSpec = CSINodeSpec()


class Expression(Slim, frozen=True):
    key: str = ""
    values: tuple[str, ...] = ()
    operator: str = "In"


class TopologyTerm(Slim, frozen=True):
    match_label_expressions: tuple[Expression, ...] = ()


class StorageClass(Object, frozen=True):
    provisioner: str = ""
    parameters: dict[str, str] = {}
    reclaim_policy: str = "Delete"
    mount_options: tuple[str, ...] = ()
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()

    @property
    def waits_for_pod(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"


class DataSource(Slim, frozen=True):
    api_group: str | None = None
    kind: str = ""
    name: str = ""
    namespace: str | None = None


class Resources(Slim, frozen=True):
    requests: dict[str, str | int | float] = {}


class ClaimSpec(Slim, frozen=True):
    access_modes: tuple[str, ...] = ()
    resources: Resources = Resources()
    selector: dict[str, object] | None = None
    storage_class_name: str | None = None
    volume_attributes_class_name: str | None = None
    volume_mode: str = "Filesystem"
    volume_name: str = ""
    data_source: DataSource | None = None
    data_source_ref: DataSource | None = None


SELECTED_NODE = "volume.kubernetes.io/selected-node"
MIGRATED_TO = "pv.kubernetes.io/migrated-to"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
BETA_CLASS = "volume.beta.kubernetes.io/storage-class"


class Claim(Object, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: Phase = Phase()

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(BETA_CLASS, self.spec.storage_class_name or "")

    @property
    def selected_node(self) -> str:
        return self.metadata.annotations.get(SELECTED_NODE, "")

    @property
    def reference(self) -> Reference:
        meta = self.metadata
        return Reference("v1", "PersistentVolumeClaim", meta.namespace, meta.name, meta.uid)

    def handed_to(self, driver: str) -> bool:
        notes = self.metadata.annotations
        beta = notes.get("volume.beta.kubernetes.io/storage-provisioner")
        return driver in (notes.get("volume.kubernetes.io/storage-provisioner", beta), notes.get(MIGRATED_TO))


class SelectorTerm(Slim, frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Slim, frozen=True):
    node_selector_terms: tuple[SelectorTerm, ...] = ()


class VolumeAffinity(Slim, frozen=True):
    required: NodeSelector | None = None


class CSISource(Slim, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class VolumeSpec(Slim, frozen=True):
    claim_ref: Reference | None = None
    csi: CSISource | None = None
    node_affinity: VolumeAffinity | None = None
    reclaim_policy: str = field(default="Retain", name="persistentVolumeReclaimPolicy")
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    # The sources of the in-tree plugins, whole.
    aws_elastic_block_store: dict[str, object] | None = None
    azure_disk: dict[str, object] | None = None
    azure_file: dict[str, object] | None = None
    cinder: dict[str, object] | None = None
    gce_persistent_disk: dict[str, object] | None = None
    portworx_volume: dict[str, object] | None = None
    vsphere_volume: dict[str, object] | None = None


class Volume(Object, frozen=True):
    spec: VolumeSpec = VolumeSpec()
    status: Phase = Phase()


class AttachmentSource(Slim, frozen=True):
    persistent_volume_name: str = ""


class AttachmentSpec(Slim, frozen=True):
    attacher: str = ""
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class Attachment(Object, frozen=True):
    spec: AttachmentSpec = AttachmentSpec()
