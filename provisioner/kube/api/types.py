"""The kinds that the sidecar reads, with the API server's defaults.

Each kind has one model, here or in a module beside this one. A model has only the fields that we read. Decoding skips
all others, so a model must never be written back unless it says that it is complete.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from provisioner.kube.api.plugins import InTreeSources
from provisioner.kube.api.quantity import Quantity, check_size, size_of


class Slim(Struct, rename="camel", frozen=True, gc=False):
    """Decoded objects form no cycles, so the garbage collector need not walk them."""


class Owner(Slim, frozen=True, omit_defaults=True):
    """An entry of ownerReferences, complete."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None
    block_owner_deletion: bool | None = None


class BriefMeta(Slim, frozen=True, omit_defaults=True):
    """Metadata without annotations, for nodes and pods: they are many, and their annotations are large."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    generate_name: str = ""
    labels: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None

    @property
    def created_at(self) -> float | None:
        return self.creation_timestamp.timestamp() if self.creation_timestamp else None

    @property
    def deleted_at(self) -> float | None:
        """When the object was due to go. For a pod, that is the end of its grace period."""
        try:
            return datetime.fromisoformat(self.deletion_timestamp or "").timestamp()
        except ValueError:
            return None


class Meta(BriefMeta, frozen=True):
    """Has every field of metadata that a client may write."""

    annotations: dict[str, str] = {}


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


class Condition(Slim, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None

    @property
    def since(self) -> float | None:
        return self.last_transition_time.timestamp() if self.last_transition_time else None


class Node(Slim, frozen=True):
    """Has metadata alone, so the client asks the API server for no more than that."""

    metadata: BriefMeta = BriefMeta()


class Taint(Slim, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(Slim, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()
    provider_id: str = field(default="", name="providerID")


class NodeWithSpec(Node, frozen=True):
    """To get the spec, the client has to fetch the whole Node, which is several times as large."""

    spec: NodeSpec = NodeSpec()


class NodeStatus(Slim, frozen=True):
    conditions: tuple[Condition, ...] = ()


class NodeWithStatus(NodeWithSpec, frozen=True):
    """For the read-only commands. A kubelet rewrites the status every few minutes, so nothing should watch this."""

    status: NodeStatus = NodeStatus()


class Allocatable(Slim, frozen=True):
    count: int | None = None


class NodeDriver(Slim, frozen=True):
    name: str = ""
    topology_keys: tuple[str, ...] | None = None
    allocatable: Allocatable | None = None

    @property
    def volume_limit(self) -> int | None:
        """How many of the driver's volumes the node can use at once. None means any number."""
        return self.allocatable.count if self.allocatable else None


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
    volume_binding_mode: Literal["Immediate", "WaitForFirstConsumer"] = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()
    allow_volume_expansion: bool | None = None

    @property
    def waits_for_pod(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"


class DataSource(Slim, frozen=True):
    api_group: str | None = None
    kind: str = ""
    name: str = ""
    namespace: str | None = None


class Resources(Slim, frozen=True):
    requests: dict[str, Quantity] = {}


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


class Sizes(Slim, frozen=True):
    storage: Quantity | None = None


class ResizeStatuses(Slim, frozen=True):
    storage: str = ""


class ModifyStatus(Slim, frozen=True):
    status: str = ""
    target_volume_attributes_class_name: str = ""


class ClaimStatus(Phase, frozen=True):
    conditions: tuple[Condition, ...] = ()
    access_modes: tuple[str, ...] = ()
    capacity: Sizes = Sizes()
    allocated_resource_statuses: ResizeStatuses = ResizeStatuses()
    current_volume_attributes_class_name: str | None = None
    modify_volume_status: ModifyStatus | None = None

    @property
    def size(self) -> int:
        """What a pod gets today, or 0 if the status does not say."""
        return size_of(self.capacity.storage)


class Claim(Object, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()

    def __post_init__(self) -> None:
        if not self.metadata.uid:  # The API server has validated what it stored.
            check_size(self.spec.resources.requests.get("storage"), "spec.resources.requests.storage")

    @property
    def size(self) -> int:
        return size_of(self.spec.resources.requests.get("storage"))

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
    fs_type: str = ""
    read_only: bool = False
    volume_attributes: dict[str, str] = {}
    controller_publish_secret_ref: Reference | None = None
    controller_expand_secret_ref: Reference | None = None
    node_stage_secret_ref: Reference | None = None
    node_publish_secret_ref: Reference | None = None
    node_expand_secret_ref: Reference | None = None


class VolumeSpec(InTreeSources, frozen=True):
    claim_ref: Reference | None = None
    csi: CSISource | None = None
    node_affinity: VolumeAffinity | None = None
    reclaim_policy: str = field(default="Retain", name="persistentVolumeReclaimPolicy")
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    access_modes: tuple[str, ...] = ()
    capacity: dict[str, Quantity] = field(default_factory=dict)
    mount_options: tuple[str, ...] = ()
    volume_attributes_class_name: str | None = None


class VolumeStatus(Phase, frozen=True):
    message: str = ""
    last_phase_transition_time: datetime | None = None


class Volume(Object, frozen=True):
    spec: VolumeSpec = VolumeSpec()
    status: VolumeStatus = VolumeStatus()

    def __post_init__(self) -> None:
        if not self.metadata.uid:  # The API server has validated what it stored.
            check_size(self.spec.capacity.get("storage"), "spec.capacity.storage")

    @property
    def size(self) -> int:
        return size_of(self.spec.capacity.get("storage"))

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(BETA_CLASS, self.spec.storage_class_name)


class AttachmentSource(Slim, frozen=True):
    persistent_volume_name: str = ""


class AttachmentSpec(Slim, frozen=True):
    attacher: str = ""
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class AttachmentError(Slim, frozen=True):
    message: str = ""


class AttachmentStatus(Slim, frozen=True):
    attached: bool = False
    attach_error: AttachmentError | None = None
    detach_error: AttachmentError | None = None


class Attachment(Object, frozen=True):
    spec: AttachmentSpec = AttachmentSpec()
    status: AttachmentStatus = AttachmentStatus()


class LeaseSpec(Slim, frozen=True):
    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    lease_transitions: int | None = None
    acquire_time: datetime | None = None
    renew_time: datetime | None = None


class Lease(Object, frozen=True):
    spec: LeaseSpec = LeaseSpec()


class EventSeries(Slim, frozen=True):
    last_observed_time: datetime | None = None


class Event(Object, frozen=True):
    involved_object: Reference = Reference()
    type: str = ""
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None
    event_time: datetime | None = None
    series: EventSeries | None = None

    @property
    def last_seen(self) -> float:
        """Seconds since the epoch, or 0 if it does not say. Which field has the time depends on who wrote the event."""
        repeated = self.series.last_observed_time if self.series else None
        moment = repeated or self.last_timestamp or self.event_time or self.metadata.creation_timestamp
        return moment.timestamp() if moment else 0.0

    @property
    def is_harmless_conflict(self) -> bool:
        """The PV controller warns when another writer was first to change a claim. It then simply tries again."""
        return self.message.startswith("Error saving claim: Operation cannot be fulfilled on persistentvolumeclaims")
