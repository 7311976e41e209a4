"""The fields that we read of workloads and of RBAC objects."""

from typing import Annotated

from msgspec import Meta as Bounds

from provisioner.kube.api import types
from provisioner.kube.api.pods import PodSpec
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.types import BriefMeta, Claim, Slim

Count = Annotated[int, Bounds(ge=0)]


class Variable(Slim, frozen=True):
    name: str = ""
    value: str = ""
    value_from: dict[str, object] | None = None


class Security(Slim, frozen=True):
    run_as_user: int | None = None


class Container(Slim, frozen=True):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    env_from: tuple[object, ...] = ()
    security_context: Security | None = None


class TemplateSpec(PodSpec, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    service_account_name: str = ""
    service_account: str = ""
    security_context: Security | None = None


class Template(Slim, frozen=True):
    metadata: BriefMeta = BriefMeta()
    spec: TemplateSpec = TemplateSpec()


class Ordinals(Slim, frozen=True):
    start: Count = 0


class WorkloadSpec(Slim, frozen=True):
    replicas: Count = 1
    selector: Selector | None = None
    template: Template = Template()
    volume_claim_templates: tuple[Claim, ...] = ()
    pod_management_policy: str = "OrderedReady"
    ordinals: Ordinals = Ordinals()


class Workload(types.Object, frozen=True):
    spec: WorkloadSpec = WorkloadSpec()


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
