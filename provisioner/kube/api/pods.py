"""The Pod, with the fields that decide where it can run. The sidecar reads no pods, and does not import this."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta as Bounds
from msgspec import field

from provisioner.kube.api.plugins import InTreeSources
from provisioner.kube.api.selectors import Selector, check_operators
from provisioner.kube.api.types import BriefMeta, Claim, Condition, CSISource, NodeSelector, SelectorTerm, Slim

DEFAULT_SCHEDULER = "default-scheduler"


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


class ClaimSource(Slim, frozen=True):
    claim_name: str = ""


class Ephemeral(Slim, frozen=True):
    volume_claim_template: Claim = Claim()


class PodVolume(InTreeSources, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Ephemeral | None = None
    csi: CSISource | None = None


class Named(Slim, frozen=True):
    name: str = ""


class ReadinessGate(Slim, frozen=True):
    condition_type: str = ""


class PodSpec(Slim, frozen=True):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    scheduler_name: str = DEFAULT_SCHEDULER
    scheduling_gates: tuple[Named, ...] = ()
    readiness_gates: tuple[ReadinessGate, ...] = ()


class ContainerWaiting(Slim, frozen=True):
    reason: str = ""
    message: str = ""


class ContainerState(Slim, frozen=True):
    waiting: ContainerWaiting | None = None


class ContainerStatus(Slim, frozen=True):
    name: str = ""
    state: ContainerState = ContainerState()


class PodStatus(Slim, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    observed_generation: int = 0
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Slim, frozen=True):
    metadata: BriefMeta = BriefMeta()
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def started(self) -> bool:
        """Whether a container has run, which the kubelet lets happen only once all volumes are mounted."""
        initializing = any(one.state.waiting is None for one in self.status.init_container_statuses)
        return initializing or self.status.phase not in ("", "Pending")

    @property
    def waiting_containers(self) -> dict[str, ContainerWaiting]:
        statuses = (*self.status.init_container_statuses, *self.status.container_statuses)
        return {status.name: status.state.waiting for status in statuses if status.state.waiting}

    def claim_name(self, volume: PodVolume) -> str:
        if volume.ephemeral:
            return f"{self.metadata.name}-{volume.name}"
        return volume.persistent_volume_claim.claim_name if volume.persistent_volume_claim else ""

    @property
    def claim_names(self) -> list[str]:
        return [name for name in map(self.claim_name, self.spec.volumes) if name]
