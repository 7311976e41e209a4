"""The answer of plan. Its JSON is documented, so a field's name and meaning never change."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from typing import Literal

from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.reports import Cause, Report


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


class Objection(Cause, kw_only=True):
    steps: list[str] = []  # They follow the remedy, in this order.


class ObjectPlan(Report, kw_only=True):
    kind: str
    namespace: str
    name: str
    made_by: str = ""
    ok: bool
    judged_by: Literal["server", "table"]
    server_message: str = ""
    problems: list[Objection] = []


class Plan(Report, kw_only=True):
    ok: bool
    confirmed: bool
    summary: str
    objects: list[ObjectPlan]
    workloads: list[WorkloadPlan]
    claims: list[ClaimReport]
    warnings: list[str]
    not_judged: list[str]
