"""The fields that the analysis reads, beyond those that the sidecar needs. Defaults are the API server's."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta as Bounds
from msgspec import field

from provisioner.kube.api import types
from provisioner.kube.api.quantity import parse_bytes
from provisioner.kube.api.selectors import Selector, check_operators
from provisioner.kube.api.types import NodeSelector, SelectorTerm, Slim

Quantity = str | int | float


def size_of(quantity: Quantity | None) -> int:
    return 0 if quantity is None else parse_bytes(str(quantity))


def _check_size(quantity: Quantity | None, path: str) -> None:
    try:
        size_of(quantity)
    except ValueError as error:
        raise ValueError(f"{error} - at `$.{path}`") from None


class Owner(Slim, frozen=True):
    kind: str = ""
    name: str = ""
    uid: str = ""


class Taint(Slim, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(Slim, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class Node(types.Node, frozen=True):
    spec: NodeSpec = NodeSpec()


class Toleration(Slim, frozen=True):
    key: str = ""
    operator: Literal["", "Equal", "Exists", "Gt", "Lt"] = "Equal"
    value: str = ""
    effect: str = ""


class PodTerm(Slim, frozen=True):
    topology_key: str
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class WeightedPodTerm(Slim, frozen=True):
    pod_affinity_term: PodTerm
    weight: int = 1


class WeightedNodeTerm(Slim, frozen=True):
    preference: SelectorTerm = SelectorTerm()
    weight: int = 1


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class PodAffinity(Slim, frozen=True):
    required: tuple[PodTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedPodTerm, ...] = field(default=(), name=_PREFERRED)


class NodeAffinity(Slim, frozen=True):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[WeightedNodeTerm, ...] = field(default=(), name=_PREFERRED)

    def __post_init__(self) -> None:
        for term in self.required.node_selector_terms if self.required else ():
            check_operators(term.match_expressions, "Gt", "Lt")


class Affinity(Slim, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(Slim, frozen=True):
    topology_key: str
    max_skew: Annotated[int, Bounds(ge=1)] = 1
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    label_selector: Selector | None = None
    min_domains: int = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class OwnedMeta(types.Meta, frozen=True):
    owner_references: tuple[Owner, ...] = ()


class Claim(types.Claim, frozen=True):
    metadata: OwnedMeta = OwnedMeta()

    def __post_init__(self) -> None:
        _check_size(self.spec.resources.requests.get("storage"), "spec.resources.requests.storage")

    @property
    def size(self) -> int:
        return size_of(self.spec.resources.requests.get("storage"))


class ClaimSource(Slim, frozen=True):
    claim_name: str = ""


class Ephemeral(Slim, frozen=True):
    volume_claim_template: Claim = Claim()


class PodVolume(Slim, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Ephemeral | None = None
    csi: types.CSISource | None = None


class Named(Slim, frozen=True):
    name: str = ""


class PodSpec(Slim, frozen=True):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    scheduler_name: str = "default-scheduler"
    scheduling_gates: tuple[Named, ...] = ()


class Condition(Slim, frozen=True):
    type: str = ""
    reason: str = ""
    message: str = ""


class PodStatus(Slim, frozen=True):
    phase: str = ""
    conditions: tuple[Condition, ...] = ()


class PodMeta(Slim, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    deletion_timestamp: str | None = None


class Pod(Slim, frozen=True):
    metadata: PodMeta = PodMeta()
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    def claim_name(self, volume: PodVolume) -> str:
        if volume.ephemeral:
            return f"{self.metadata.name}-{volume.name}"
        return volume.persistent_volume_claim.claim_name if volume.persistent_volume_claim else ""


class VolumeSpec(types.VolumeSpec, frozen=True):
    access_modes: tuple[str, ...] = ()
    capacity: dict[str, Quantity] = {}
    volume_attributes_class_name: str | None = None


class Volume(types.Volume, frozen=True):
    spec: VolumeSpec = VolumeSpec()

    def __post_init__(self) -> None:
        _check_size(self.spec.capacity.get("storage"), "spec.capacity.storage")

    @property
    def size(self) -> int:
        return size_of(self.spec.capacity.get("storage"))

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(types.BETA_CLASS, self.spec.storage_class_name)


class DatedMeta(types.Meta, frozen=True):
    creation_timestamp: datetime | None = None


class StorageClass(types.StorageClass, frozen=True):
    metadata: DatedMeta = DatedMeta()
    volume_binding_mode: Literal["Immediate", "WaitForFirstConsumer"] = "Immediate"


class DriverSpec(Slim, frozen=True):
    storage_capacity: bool = False
    attach_required: bool = True


class CSIDriver(types.Object, frozen=True):
    spec: DriverSpec = DriverSpec()


class Capacity(types.Object, frozen=True):
    storage_class_name: str = ""
    node_topology: Selector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None

    def __post_init__(self) -> None:
        _check_size(self.capacity, "capacity")
        _check_size(self.maximum_volume_size, "maximumVolumeSize")

    @property
    def largest(self) -> int:
        return size_of(self.capacity if self.maximum_volume_size is None else self.maximum_volume_size)


class AttributesClass(types.Object, frozen=True):
    driver_name: str = ""
    parameters: dict[str, str] = {}


class Event(types.Object, frozen=True):
    involved_object: types.Reference = types.Reference()
    type: str = ""
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None
    event_time: str | None = None
