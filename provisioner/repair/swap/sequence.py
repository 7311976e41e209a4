"""Gives one group of claims other disks, from whichever stage its record is at.

    preparing   Mark the claims and PVs. Do what can be done while the pods run. Wait until budgets allow the evictions.
    holding     Replace each PV by one that admits no node. Evict the pods, and wait until the disks are detached.
    copying     Get the new disks. Check that the PVs are still held and unused.
    committed   Keep each old disk under a new PV. Replace each PV by the new disk's. Clean up.
    undoing     After a failure before the commit: put the original PVs back, and clean up.
    waiting     Only if a pod has not come back by the end of the run.

Each stage is stored before its first write, and each of its steps can be repeated.
"""

import asyncio
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Volume
from provisioner.kube.errors import ApiError, Conflict
from provisioner.repair.replace import manifests
from provisioner.repair.replace.manifests import POLICY, Manifest, Step, is_terminating, source_of
from provisioner.repair.replace.records import Member, Record, Stage
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.swap.attempt import Attempt
from provisioner.repair.swap.outcomes import Outcome, Status
from provisioner.repair.swap.pods import Pods, is_ready, must_stop
from provisioner.volumes.disks import VolumesByDisk, disk_behind
from provisioner.volumes.repairs import finishing_command, rebind_command

_LEAST_WAIT_FOR_PODS = 60  # Seconds, however short the timeout of the attempt.


class DiskSource(Protocol):
    """Where one record's new disks come from. Each method can be repeated."""

    async def rehearse(self) -> None:
        """Writes nothing. Raises what would otherwise show only after the pods have stopped."""

    async def prepare(self, attempt: Attempt, *, pods_run: bool) -> None: ...

    async def provide(self, attempt: Attempt) -> None:
        """Sets each member's `incoming` and `successor`. Nothing writes to the old disks any more."""

    async def clean_up(self) -> list[str]:
        """The claims have the new disks. Returns sentences about what may be left over."""

    async def take_back(self) -> list[str]:
        """The claims keep their old disks. Returns sentences about what may be left over."""


def _kept_name(record: Record, member: Member) -> str:
    return f"{member.name[:200].rstrip('.-')}-kept-{record.id}"


def _is_held(member: Member, pv: Manifest) -> bool:
    return pv["metadata"]["uid"] == member.held_uid and manifests.has_hold(pv)


def _hold_was_lifted() -> Refusal:
    return Refusal(
        "Someone else has replaced or deleted a PV while it was held, so a pod may have written to the old disk since.",
        "If a GitOps tool owns the PV, pause it. Then run this again.",
    )


class Swap:
    """`run` raises nothing, and leaves what happened in `outcome`."""

    def __init__(
        self,
        replacer: Replacer,
        record: Record,
        source: DiskSource,
        outcome: Outcome,
        timeout: float,
        stopped: asyncio.Event,
        tell: Callable[[str], None],
    ) -> None:
        self._replacer = replacer
        self._record = record
        self._source = source
        self._outcome = outcome
        self._timeout = timeout
        self._stopped = stopped
        self._tell = tell
        self._pods = Pods(replacer, record.members)
        self.left_pods_down = False

    async def run(self, *, is_stored: bool) -> None:
        record, outcome = self._record, self._outcome
        if not is_stored:
            try:
                await self._rehearse()
            except (Refusal, ApiError) as error:
                outcome.fail(Status.REFUSED, error)
                return
        try:
            if not is_stored:
                await self._replacer.begin(record)
            if record.stage is Stage.WAITING:
                outcome.status = Status.UNCHANGED
            else:
                await self._finish_or_undo()
            await self._wait_for_pods()
            was_called_off = outcome.status is Status.UNDONE and self._stopped.is_set()
            if self.left_pods_down and not was_called_off and await self._pods.read():
                await self._enter(Stage.WAITING)
            else:
                await self._replacer.end(record)
        except (Refusal, ApiError) as error:
            outcome.notes += filter(None, [outcome.cause])
            outcome.fail(Status.UNFINISHED, error)
            command = finishing_command(record.operation, record.namespace, record.members[0].claim.name)
            outcome.notes.append(f"No disk is lost, but the pods may stay down until `{command}` has finished this.")
            self.left_pods_down = True

    async def _finish_or_undo(self) -> None:
        record = self._record
        if record.stage is Stage.COMMITTED:
            await self._check_commit_still_holds()
        elif record.stage is not Stage.UNDOING:
            await self._commit_or_give_up()
        await (self._go_forward() if record.stage is Stage.COMMITTED else self._undo())

    async def _rehearse(self) -> None:
        for member in self._record.members:
            await self._replacer.persist(self._replacer.rehearse, manifests.held(member.original))
        await self._source.rehearse()

    async def _enter(self, stage: Stage) -> None:
        self._record.stage = stage
        await self._replacer.save(self._record)

    async def _commit_or_give_up(self) -> None:
        """If the commit's own write fails, it may have been stored all the same. So that is never undone."""
        try:
            await self._get_ready_to_commit()
        except (Refusal, ApiError) as error:
            self._outcome.fail(Status.UNDONE, error)
            await self._enter(Stage.UNDOING)
        else:
            await self._enter(Stage.COMMITTED)

    async def _get_ready_to_commit(self) -> None:
        replacer, record = self._replacer, self._record
        attempt = Attempt(replacer, record, self._timeout, self._stopped, self._tell)
        if record.stage is Stage.PREPARING:
            await replacer.mark(record)
            await self._source.prepare(attempt, pods_run=any(map(must_stop, await self._pods.read())))
            await self._pods.wait_until_evictable(attempt)
            await replacer.refresh(record)
            pods = await self._pods.read()
            self._outcome.pods = sorted(pod.metadata.name for pod in filter(must_stop, pods))
            record.ready_pods, record.stopped_at = sum(map(is_ready, pods)), time.time()
            record.had_pods = bool(pods)
            await self._enter(Stage.HOLDING)
        if record.stage is Stage.HOLDING:
            self._tell("keeping new pods off the volumes")
            for member in record.members:
                member.held_uid = await replacer.replace(record, member, manifests.held(member.original), Step.HELD)
            await self._pods.drain(attempt)
            await self._enter(Stage.COPYING)
        await self._check_still_held()
        await self._source.provide(attempt)
        for member in record.members:
            assert member.successor
            for pv in (member.successor, manifests.kept_copy(member.original, _kept_name(record, member))):
                await replacer.persist(replacer.rehearse, pv)
        await self._pods.drain(attempt, "checking that the old disks are still unused")
        await self._check_still_held()

    async def _volumes(self) -> list[tuple[Member, Manifest]]:
        """Those that exist."""
        found = [(each, await self._replacer.persist(self._replacer.read, each.name)) for each in self._record.members]
        return [(member, pv) for member, pv in found if pv]

    async def _check_still_held(self) -> None:
        held = [pv for member, pv in await self._volumes() if _is_held(member, pv) and not is_terminating(pv)]
        if len(held) < len(self._record.members):
            raise _hold_was_lifted()

    async def _check_commit_still_holds(self) -> None:
        """Since the earlier run, someone may have put a PV of the old disk back. Then the new disk lacks writes."""
        volumes = await self._volumes()
        on_old_disk = [(member, pv) for member, pv in volumes if source_of(pv) == source_of(member.original)]
        lifted = [member for member, pv in on_old_disk if not _is_held(member, pv)]
        if not lifted:
            await self._drain([member for member, _ in on_old_disk])
        elif len(on_old_disk) == len(volumes):
            self._outcome.fail(Status.UNDONE, _hold_was_lifted())
            await self._enter(Stage.UNDOING)
        else:
            raise Refusal(
                f"Someone has put PV {lifted[0].name} back on its old disk, while another claim has its new one.",
                "To go on without what has been written there since, which stays on the kept disk: stop the pods, set "
                "that PV's reclaim policy to Retain, delete it, remove its finalizers, and run this again.",
            )

    async def _drain(self, members: list[Member]) -> None:
        """An attacher detaches the disk that has the PV's name at that moment, so none may be attached at the swap."""
        held = [member for member in members if await self._has_claim(member)]
        if held:
            rest = msgspec.structs.replace(self._record, members=held)
            attempt = Attempt(self._replacer, rest, self._timeout, self._stopped, self._tell)
            await Pods(self._replacer, held).drain(attempt)

    async def _go_forward(self) -> None:
        replacer, record, outcome = self._replacer, self._record, self._outcome
        self._tell("giving the claims their new disks")
        for member in record.members:
            assert member.successor
            await replacer.persist(self._keep_old_disk, member)
            await replacer.replace(record, member, member.successor, Step.NEW)
        outcome.notes += await self._source.clean_up()
        for member in record.members:
            assert member.successor
            await self._settle(member, member.successor)
        kept = {member.claim.name: _kept_name(record, member) for member in record.members}
        for change in outcome.claims:
            change.kept_volume = kept.get(change.name, "")
        first, *others = kept.items()
        outcome.status = Status.DONE
        outcome.go_back = rebind_command(record.namespace, *first, *others)
        await self._offer_to_free(list(kept.values()))

    async def _offer_to_free(self, kept: list[str]) -> None:
        """Never for a disk that another PV has too: the Go sidecar would delete it all the same."""
        volumes = await self._replacer.persist(self._replacer.client.list_all, VOLUMES, Volume)
        by_disk = VolumesByDisk(volumes)
        shared = [
            each.metadata.name
            for each in volumes
            if each.metadata.name in kept and len(by_disk.of(disk_behind(each))) > 1
        ]
        self._outcome.notes += [
            f"Another PV has the disk of PV {name} too, so keep its policy Retain." for name in shared
        ]
        if own := [name for name in kept if name not in shared]:
            patch = msgspec.json.encode({"spec": {POLICY: "Delete"}}).decode()
            self._outcome.free_old_disks = shlex.join(["kubectl", "patch", "pv", *own, "-p", patch])

    async def _keep_old_disk(self, member: Member) -> None:
        kept = manifests.kept_copy(member.original, _kept_name(self._record, member))
        with suppress(Conflict):
            await self._replacer.client.create(VOLUMES, msgspec.Raw, kept)

    async def _undo(self) -> None:
        self._tell("undoing")
        for member in self._record.members:
            await self._replacer.replace(self._record, member, member.original, Step.ORIGINAL)
            await self._replacer.discard(manifests.kept_copy(member.original, _kept_name(self._record, member)))
        self._outcome.notes += await self._source.take_back()
        for member in self._record.members:
            await self._settle(member, member.original)
        self._outcome.status = Status.UNDONE

    async def _settle(self, member: Member, wanted: Manifest) -> None:
        if not await self._replacer.settle(member, wanted):
            self._outcome.notes.append(
                f"Claim {member.claim.name} was deleted meanwhile, so PV {member.name} keeps the policy Retain, "
                "and its disk stays."
            )

    async def _has_claim(self, member: Member) -> bool:
        return bool(await self._replacer.persist(self._replacer.live_claim, member.claim))

    async def _wait_for_pods(self) -> None:
        """The record stays until they are ready, so that a later run also counts them as down."""
        record, outcome = self._record, self._outcome
        expects_pod = record.had_pods and outcome.status is not Status.UNDONE
        if not (record.ready_pods or expects_pod) or not all([await self._has_claim(each) for each in record.members]):
            return

        async def are_ready() -> bool:
            """A pod that was not ready before only has to get a node."""
            pods = await self._pods.read()
            return any(map(must_stop, pods)) and sum(map(is_ready, pods)) >= record.ready_pods

        async def is_over() -> bool:
            return self._stopped.is_set() or await are_ready()

        self._tell("waiting for the pods to be ready")
        await self._replacer.patience.until(is_over, max(self._timeout, _LEAST_WAIT_FOR_PODS))
        if await are_ready():
            if record.ready_pods and record.stopped_at and record.stage is not Stage.WAITING:
                outcome.downtime_seconds = round(time.time() - record.stopped_at, 1)
            return
        self.left_pods_down = True
        remedy = f"Ask `csi-provisioner explain -n {shlex.quote(record.namespace)}` why."
        if outcome.status is not Status.UNDONE:
            outcome.fail(Status.NOT_READY, Refusal("The work on the disks has ended, but a pod is not ready.", remedy))
        else:
            outcome.notes.append(f"A pod that was stopped is not ready yet. {remedy}")
