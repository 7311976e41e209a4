"""What is planned for each PV, or what became of it, and the report that groups these. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.kube.errors import ApiError


class Status(StrEnum):
    """In the order of the report, which ends with what needs attention most."""

    TO_UPGRADE = "to upgrade"
    TO_CONVERT = "to convert"
    UPGRADED = "upgraded"
    CONVERTED = "converted"
    RESUMED = "resumed"  # An earlier run had left it half converted.
    POSTPONED = "postponed"
    IN_USE = "in use"
    VENDOR_KEY = "with a vendor key"
    SKIPPED = "skipped"
    UNFINISHED = "unfinished"
    FAILED = "failed"


PLANNED = (Status.TO_UPGRADE, Status.TO_CONVERT)


class Result(NamedTuple):
    """PVs with the same status, summary and remedy form a group, so only `detail` may say what is one PV's own."""

    volume: Volume
    status: Status
    summary: str
    remedy: str = ""
    detail: str = ""

    @classmethod
    def refused(cls, volume: Volume, status: Status, refusal: Refusal) -> "Result":
        return cls(volume, status, refusal.cause, refusal.remedy)

    @classmethod
    def failed(cls, volume: Volume, status: Status, error: ApiError, remedy: str) -> "Result":
        return cls(volume, status, f"The request to {error.request} failed.", remedy, str(error))

    @classmethod
    def not_reached(cls, volume: Volume) -> "Result":
        return cls(volume, Status.POSTPONED, "The run stopped before it reached the PV.", "Run this again.")

    @property
    def name(self) -> str:
        return self.volume.metadata.name


class ReportedVolume(msgspec.Struct, omit_defaults=True):
    name: str
    namespace: str = ""
    claim: str = ""
    detail: str = ""


class ResultGroup(msgspec.Struct):
    status: Status
    summary: str
    remedy: str
    volumes: list[ReportedVolume]


class UpgradeReport(msgspec.Struct, rename="camel"):
    applied: bool
    counts: dict[Status, int]
    nothing_to_do: int
    groups: list[ResultGroup]

    @property
    def ok(self) -> bool:
        return Status.FAILED not in self.counts and Status.UNFINISHED not in self.counts


def report_of(results: Iterable[Result], nothing_to_do: int, goal: Status) -> UpgradeReport:
    """`goal` is the status that the run is after, which is counted even if no PV has it."""
    members: dict[tuple[Status, str, str], list[ReportedVolume]] = defaultdict(list)
    counts: Counter[Status] = Counter()
    applied = goal not in PLANNED
    for result in results:
        if applied and result.status in PLANNED:
            result = Result.not_reached(result.volume)
        claim = result.volume.spec.claim_ref
        reported = ReportedVolume(result.name, detail=result.detail)
        if claim:
            reported.namespace = claim.namespace
            reported.claim = claim.name
        members[result.status, result.summary, result.remedy].append(reported)
        counts[result.status] += 1
    groups = [
        ResultGroup(*key, sorted(volumes, key=lambda each: (each.namespace, each.claim, each.name)))
        for key, volumes in members.items()
    ]
    groups.sort(key=lambda group: (list(Status).index(group.status), -len(group.volumes), group.summary))
    return UpgradeReport(
        applied=applied,
        counts={status: counts[status] for status in Status if counts[status] or status is goal},
        nothing_to_do=nothing_to_do,
        groups=groups,
    )
