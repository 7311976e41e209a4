"""The answers of explain. Their JSON is documented, so a field's name and meaning never change."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import field

from provisioner.diagnose.reports import Cause, Json, LateJson, Problem, Report

State = Literal["Bound", "Binding", "Provisioning", "WaitingForPod", "Stuck", "Unknown"]


class ObjectReport(Report, kw_only=True):
    """`ok` means that nothing shows the object to be stuck, and `confirmed` that something shows it to be well."""

    namespace: str = ""
    name: str
    ok: bool = True
    confirmed: bool = False
    summary: str = ""
    remedy: str = field(default="", name="wayOut")
    cause: str = ""
    warnings: list[str] = []

    @property
    def problem(self) -> Problem | None:
        return None if self.ok else Problem(self.summary, self.remedy, self.cause)

    def stuck(self, problem: Problem) -> Self:
        self.ok = False
        self.confirmed = False
        self.summary, self.remedy, self.cause = problem
        return self

    def well(self, summary: str, *, confirmed: bool) -> Self:
        self.summary = summary
        self.confirmed = confirmed and not self.warnings
        return self

    def doubted(self, warnings: Iterable[str]) -> Self:
        """Any warning withholds the tick."""
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))
        self.confirmed = self.confirmed and not self.warnings
        return self


class ClaimReport(ObjectReport, kw_only=True):
    state: State = "Unknown"
    storage_class: str = ""
    driver: str = ""
    node: str = ""
    volume: str = ""
    request: LateJson | None = None
    node_affinity: Json | None = None

    def stuck(self, problem: Problem) -> Self:
        self.state = "Stuck"
        return super().stuck(problem)

    def in_state(self, state: State, summary: str) -> Self:
        self.state = state
        return self.well(summary, confirmed=state == "Bound")


class VolumeReport(ObjectReport, kw_only=True):
    phase: str
    claim: str
    storage_class: str
    driver: str
    reclaim_policy: str
    node_affinity: Json | None
    attached_to: list[str]


class Exclusion(Cause, kw_only=True):
    excluded_nodes: list[str]


class NodeGroup(Report, kw_only=True):
    zone: str
    nodes: list[str]
    excluded_by: list[int]


class Rank(Report, kw_only=True):
    node: str
    score: int


class PodReport(ObjectReport, kw_only=True):
    node: str = ""
    feasible_nodes: list[str] = []
    ranking: list[Rank] = []
    conflict: list[Cause] = []
    rules: list[Exclusion] = []
    risks: list[Exclusion] = []
    node_groups: list[NodeGroup] = []
    claims: list[ClaimReport] = []
    scheduler_message: str = ""
    not_judged: list[str] = []


class CauseGroup(Report, kw_only=True):
    """The objects that have one cause. `example` is the whole answer for the first of them."""

    cause: str
    remedy: str = field(name="wayOut")
    objects: list[str]
    example: str


class Triage(Report, kw_only=True):
    """`pods`, `claims` and `volumes` are filled only for objects that were asked for by name."""

    ok: bool
    confirmed: bool
    summary: str
    groups: list[CauseGroup]
    warnings: list[str] = []
    pods: list[PodReport] = []
    claims: list[ClaimReport] = []
    volumes: list[VolumeReport] = []
    not_judged: list[str] = []
