"""What is planned for each group of claims, or what became of it. No I/O."""

from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import NamedTuple

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.kube.errors import ApiError
from provisioner.repair.replace.manifests import slim
from provisioner.repair.replace.records import Member, Record, Target
from provisioner.repair.replace.replacer import Replacer


class Status(StrEnum):
    PLANNED = "planned"
    DONE = "done"
    UNCHANGED = "unchanged"  # It is already as it should be.
    POSTPONED = "postponed"  # The run stopped before it.
    REFUSED = "refused"  # Nothing was written.
    UNDONE = "undone"  # It failed, and the claims have their disks as before.
    NOT_READY = "not ready"  # The claims have their new disks, but their pods have not become ready.
    UNFINISHED = "unfinished"  # Its record is still there.


SUCCESSES = (Status.PLANNED, Status.DONE, Status.UNCHANGED)


class ClaimChange(msgspec.Struct, rename="camel", omit_defaults=True):
    name: str
    volume: str = ""
    from_zones: list[str] = []
    to_zone: str = ""
    from_class: str = ""
    to_class: str = ""
    given_volume: str = ""  # Of a rebind: the PV whose disk the claim gets.
    kept_volume: str = ""  # The PV that now has the claim's former disk.


class Outcome(msgspec.Struct, rename="camel"):
    """Of claims that change together. `pods` are those that stop for it."""

    status: Status
    namespace: str
    claims: list[ClaimChange]
    pods: list[str] = []
    cause: str = ""
    remedy: str = ""
    notes: list[str] = []
    downtime_seconds: float | None = None
    go_back: str = ""
    free_old_disks: str = ""

    def fail(self, status: Status, error: Refusal | ApiError) -> None:
        self.status = status
        if isinstance(error, ApiError):
            self.cause, self.remedy = f"{error}.", "Mend that, and run this again."
        else:
            self.cause, self.remedy = error.cause, error.remedy


class Report(msgspec.Struct):
    ok: bool
    applied: bool
    groups: list[Outcome]
    notes: list[str]


class PlannedMember(NamedTuple):
    volume: Volume
    class_name: str = ""
    snapshot_class: str = ""
    given: Volume | None = None


class Job(NamedTuple):
    """A group as the plan has it. Only one whose status is PLANNED is carried out."""

    outcome: Outcome
    members: tuple[PlannedMember, ...] = ()
    target: Target | None = None
    in_place_of_swap: Callable[[Replacer], Awaitable[None]] | None = None  # For a claim that has no PV to replace.


def outcome_of(record: Record) -> Outcome:
    """For work that an earlier run has begun."""

    def change(member: Member) -> ClaimChange:
        result = ClaimChange(member.claim.name, member.name)
        if record.target:
            result.from_zones, result.to_zone = record.target.from_zones, record.target.zone
            result.from_class, result.to_class = slim(member.original).class_name, member.class_name
        elif member.incoming:
            result.given_volume = member.incoming["metadata"]["name"]
        return result

    notes = [f"Another run began this {record.operation}, and got as far as the stage `{record.stage}`."]
    return Outcome(Status.PLANNED, record.namespace, [change(member) for member in record.members], notes=notes)
