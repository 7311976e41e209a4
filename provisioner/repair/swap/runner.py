"""Runs many groups side by side, with no more pods down than is allowed.

A pod is down from the start of its group's work until its successor is ready. One that never is stays counted.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from provisioner.errors import Refusal
from provisioner.kube.api.types import Meta
from provisioner.kube.errors import ApiError
from provisioner.repair.replace import manifests
from provisioner.repair.replace.records import Member, Record, Stage
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.replace.waiting import to_the_end
from provisioner.repair.swap.outcomes import Job, Outcome, PlannedMember, Status
from provisioner.repair.swap.pods import Pods, must_stop
from provisioner.repair.swap.sequence import DiskSource, Swap
from provisioner.volumes.repairs import Operation, repair_of

_GROUPS_AT_ONCE = 8  # Or --max-unavailable, if that is more.


class Limits(NamedTuple):
    timeout: float  # In seconds, for each group up to its commit.
    max_unavailable: int | None = None


class Progress(Protocol):
    def expect(self, count: int) -> None:
        """This many more groups are about to be worked on."""

    def step(self, outcome: Outcome, activity: str) -> None: ...

    def done(self, outcome: Outcome) -> None: ...


class _NoTurn(Refusal):
    """The group has not been begun."""


class Runner:
    def __init__(
        self,
        replacer: Replacer,
        operation: Operation,
        source_for: Callable[[Replacer, Record], DiskSource],
        limits: Limits,
        progress: Progress,
    ) -> None:
        self._replacer = replacer
        self._operation = operation
        self._source_for = source_for
        self._limits = limits
        self._progress = progress
        self._stopped = asyncio.Event()
        self._running: set[asyncio.Task[None]] = set()
        self._down = 0
        self._server_is_away = False  # Then each further group would only wait for it in vain.

    async def resume(self, begun: Sequence[tuple[Record, Outcome]]) -> None:
        """Groups whose pods may be down already go first, and wait for no other."""

        async def start_all() -> None:
            for record, outcome in sorted(begun, key=lambda pair: pair[0].stage is Stage.PREPARING):
                try:
                    pods = await self._wait_for_turn(record) if record.stage is Stage.PREPARING else record.ready_pods
                except (Refusal, ApiError) as error:
                    self._give_up(outcome, Status.UNFINISHED, error)
                else:
                    self._start(record, outcome, pods, is_stored=True)
            await asyncio.gather(*self._running)

        self._progress.expect(len(begun))
        await to_the_end(start_all(), self._stopped.set)

    async def carry_out(self, jobs: Sequence[Job]) -> None:
        """In the order of the plan, which has judged each pod with those before it in their new places."""

        async def start_all() -> None:
            for job in jobs:
                try:
                    await self._start_in_turn(job)
                except (Refusal, ApiError) as error:
                    self._give_up(
                        job.outcome, Status.POSTPONED if isinstance(error, _NoTurn) else Status.REFUSED, error
                    )
            await asyncio.gather(*self._running)

        self._progress.expect(len(jobs))
        await to_the_end(start_all(), self._stopped.set)

    async def _start_in_turn(self, job: Job) -> None:
        if self._stopped.is_set() or self._server_is_away:
            raise _NoTurn("The run stopped before it reached these claims.", "Run it again.")
        if job.in_place_of_swap:
            await job.in_place_of_swap(self._replacer)
            job.outcome.status = Status.DONE
            self._progress.done(job.outcome)
            return
        pods = await self._wait_for_turn(await self._record_for(job))
        # The wait can take hours, so the PVs are read again.
        self._start(await self._record_for(job), job.outcome, pods, is_stored=False)

    async def _record_for(self, job: Job) -> Record:
        members = [await self._replacer.persist(self._member_for, each) for each in job.members]
        return Record(self._operation, members, target=job.target)

    async def _member_for(self, planned: PlannedMember) -> Member:
        member = await self._replacer.member_for(await self._as_planned(planned.volume.metadata))
        member.class_name, member.snapshot_class = planned.class_name, planned.snapshot_class
        if planned.given:
            member.incoming = manifests.for_creation(await self._as_planned(planned.given.metadata))
        return member

    async def _as_planned(self, planned: Meta) -> manifests.Manifest:
        pv = await self._replacer.read(planned.name)
        if (
            not pv
            or pv["metadata"]["uid"] != planned.uid
            or manifests.is_terminating(pv)
            or repair_of(manifests.slim(pv))
        ):
            raise Refusal(f"PV {planned.name} has changed since the plan.", "Run this again.")
        return pv

    async def _wait_for_turn(self, record: Record) -> int:
        """Returns how many pods the group will stop."""
        limit = self._limits.max_unavailable
        while not self._stopped.is_set():
            pods = sum(map(must_stop, await Pods(self._replacer, record.members).read()))
            has_room = not pods or limit is None or self._down + pods <= limit
            if has_room and len(self._running) < max(_GROUPS_AT_ONCE, limit or 0):
                return pods
            if not self._running:
                cause = f"With its pods, {self._down + pods} would be down, and --max-unavailable is {limit}."
                raise _NoTurn(cause, "Run this again once the other pods are ready.")
            ended, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*ended)
        raise _NoTurn("The command was told to stop.", "Run it again.")

    def _start(self, record: Record, outcome: Outcome, pods: int, *, is_stored: bool) -> None:
        async def run() -> None:
            await swap.run(is_stored=is_stored)
            if not swap.left_pods_down:
                self._down -= pods
            self._running.discard(task)
            self._progress.done(outcome)

        source, tell = self._source_for(self._replacer, record), partial(self._progress.step, outcome)
        swap = Swap(self._replacer, record, source, outcome, self._limits.timeout, self._stopped, tell)
        self._down += pods
        task = asyncio.create_task(run())
        self._running.add(task)

    def _give_up(self, outcome: Outcome, status: Status, error: Refusal | ApiError) -> None:
        self._server_is_away |= isinstance(error, ApiError) and error.transient
        outcome.fail(status, error)
        self._progress.done(outcome)
