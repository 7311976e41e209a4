"""The answers of explain. Their JSON is documented, so a field's name and meaning never change."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from typing import Literal

from provisioner.diagnose.reports import Cause, Json, Report

State = Literal["Bound", "Binding", "Provisioning", "WaitingForPod", "Stuck", "Unknown"]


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
