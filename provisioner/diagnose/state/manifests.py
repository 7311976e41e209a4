"""The fields that we read of workloads, RBAC objects, quotas and saved Events."""

from typing import Annotated

from msgspec import Meta as Bounds
from msgspec.structs import force_setattr

from provisioner.kube.api import types
from provisioner.kube.api.pods import PodSpec
from provisioner.kube.api.quantity import Quantity, check_size
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.types import BriefMeta, Claim, Slim

Count = Annotated[int, Bounds(ge=0)]


class Variable(Slim, frozen=True):
    name: str = ""
    value: str = ""
    value_from: dict[str, object] | None = None


class Port(Slim, frozen=True):
    name: str = ""
    container_port: int = 0


class HttpGet(Slim, frozen=True):
    path: str = "/"
    port: int | str = 0


class Probe(Slim, frozen=True):
    http_get: HttpGet | None = None
    initial_delay_seconds: int = 0
    period_seconds: int = 10
    timeout_seconds: int = 1
    failure_threshold: int = 3


class ContainerResources(Slim, frozen=True):
    limits: dict[str, Quantity] = {}  # noqa: RUF012 - msgspec gives each object its own copy.

    def __post_init__(self) -> None:
        for name in ("cpu", "memory"):
            check_size(self.limits.get(name), f"limits.{name}")


class Container(Slim, frozen=True):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    env_from: tuple[object, ...] = ()
    ports: tuple[Port, ...] = ()
    resources: ContainerResources = ContainerResources()
    startup_probe: Probe | None = None
    liveness_probe: Probe | None = None
    readiness_probe: Probe | None = None

    @property
    def program(self) -> str:
        """The file name of its command, or "" if it runs the image's entry point."""
        return self.command[0].rpartition("/")[2] if self.command else ""

    @property
    def runs_in_shell(self) -> bool:
        return self.program in ("sh", "bash", "ash", "dash")


class TemplateSpec(PodSpec, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    service_account_name: str = ""
    service_account: str = ""


class Template(Slim, frozen=True):
    metadata: BriefMeta = BriefMeta()
    spec: TemplateSpec = TemplateSpec()


class Ordinals(Slim, frozen=True):
    start: Count = 0


class Strategy(Slim, frozen=True):
    type: str = "RollingUpdate"


class WorkloadSpec(Slim, frozen=True):
    replicas: Count = 1
    selector: Selector | None = None
    template: Template = Template()
    volume_claim_templates: tuple[Claim, ...] = ()
    pod_management_policy: str = "OrderedReady"
    ordinals: Ordinals = Ordinals()
    strategy: Strategy = Strategy()


class WorkloadStatus(Slim, frozen=True):
    observed_generation: int = 0
    ready_replicas: int = 0
    updated_replicas: int | None = None
    conditions: tuple[types.Condition, ...] = ()


class Workload(types.Object, frozen=True):
    spec: WorkloadSpec = WorkloadSpec()
    status: WorkloadStatus | None = None


class CronJobSpec(WorkloadSpec, frozen=True):
    job_template: Workload = Workload()

    def __post_init__(self) -> None:
        force_setattr(self, "template", self.job_template.spec.template)


class CronJob(Workload, frozen=True):
    """Reads like any other workload, with the template of its Jobs' pods as its own."""

    spec: CronJobSpec = CronJobSpec()


class Permission(Slim, frozen=True):
    api_groups: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    verbs: tuple[str, ...] = ()
    resource_names: tuple[str, ...] = ()


class Aggregation(Slim, frozen=True):
    cluster_role_selectors: tuple[Selector, ...] = ()


class Role(types.Object, frozen=True):
    rules: tuple[Permission, ...] | None = None
    aggregation_rule: Aggregation = Aggregation()


class Binding(types.Object, frozen=True):
    role_ref: types.Reference = types.Reference()
    subjects: tuple[types.Reference, ...] = ()


class QuotaSpec(Slim, frozen=True):
    hard: dict[str, Quantity] = {}  # noqa: RUF012
    scope_selector: dict[str, object] | None = None


class QuotaStatus(Slim, frozen=True):
    used: dict[str, Quantity] = {}  # noqa: RUF012


class Quota(types.Object, frozen=True):
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()


class Limit(Slim, frozen=True):
    type: str = ""
    min: dict[str, Quantity] = {}  # noqa: RUF012
    max: dict[str, Quantity] = {}  # noqa: RUF012


class LimitRangeSpec(Slim, frozen=True):
    limits: tuple[Limit, ...] = ()


class LimitRange(types.Object, frozen=True):
    spec: LimitRangeSpec = LimitRangeSpec()


class SavedEvent(types.Event, frozen=True):
    """A file may hold an Event in the form of events.k8s.io, which has other names for two fields."""

    regarding: types.Reference | None = None
    note: str = ""

    def __post_init__(self) -> None:
        if self.regarding:
            force_setattr(self, "involved_object", self.regarding)
            force_setattr(self, "message", self.note)
