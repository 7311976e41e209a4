"""The answers. Their JSON is documented, so a field's name and meaning never change."""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]
State = Literal["Bound", "Binding", "Provisioning", "WaitingForPod", "Stuck", "Unknown"]
Severity = Literal["problem", "warning"]


class Report(Struct, rename="camel", kw_only=True):
    pass


class Cause(Report, kw_only=True):
    rule: str
    message: str
    way_out: str


class Exclusion(Cause, kw_only=True):
    excluded_nodes: list[str]


class NodeGroup(Report, kw_only=True):
    zone: str
    nodes: list[str]
    excluded_by: list[int]


class Rank(Report, kw_only=True):
    node: str
    score: int


class ClaimReport(Report, kw_only=True):
    namespace: str
    name: str
    ok: bool = True
    state: State = "Unknown"
    summary: str = ""
    way_out: str = ""
    storage_class: str = ""
    driver: str = ""
    node: str = ""
    volume: str = ""
    request: Json | None = None
    node_affinity: Json | None = None
    warnings: list[str] = []

    def stands(self, state: State, summary: str, way_out: str = "") -> "ClaimReport":
        self.ok, self.state, self.summary, self.way_out = state != "Stuck", state, summary, way_out
        return self


class PodReport(Report, kw_only=True):
    namespace: str
    name: str
    ok: bool
    summary: str
    node: str
    feasible_nodes: list[str]
    ranking: list[Rank]
    conflict: list[Cause]
    rules: list[Exclusion]
    node_groups: list[NodeGroup]
    claims: list[ClaimReport]
    scheduler_message: str
    not_judged: list[str]


class Replica(Report, kw_only=True):
    name: str
    replica: int
    ok: bool
    summary: str
    node: str = ""
    zone: str = ""
    possible_nodes: int = 0
    conflict: list[Cause] = []
    claims: list[ClaimReport] = []


class WorkloadPlan(Report, kw_only=True):
    kind: str
    namespace: str
    name: str
    replicas: list[Replica] = []
    warnings: list[str] = []


class Plan(Report, kw_only=True):
    ok: bool
    summary: str
    workloads: list[WorkloadPlan]
    claims: list[ClaimReport]
    not_judged: list[str]


class Finding(Report, kw_only=True):
    check: str
    severity: Severity = "problem"
    objects: list[str]
    message: str
    way_out: str = ""


class ValueReport(Report, kw_only=True):
    value: str
    nodes: int
    written_as: list[str] = []
    objection: str = ""
    nodes_in_the_way: list[str] = []


class KeyReport(Report, kw_only=True):
    key: str
    label: str
    suggested_label: str
    values: list[ValueReport]


class DriverReport(Report, kw_only=True):
    name: str
    nodes: int
    nodes_without_driver: list[str]
    keys: list[KeyReport]


class SidecarReport(Report, kw_only=True):
    object: str
    container: str
    service_account: str
    args: list[str]
    args_ok: bool
    permissions_ok: bool | None


class Diagnosis(Report, kw_only=True):
    ok: bool
    summary: str
    sidecars: list[SidecarReport]
    drivers: list[DriverReport]
    findings: list[Finding]
