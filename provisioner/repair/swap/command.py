"""One run of `move` or `rebind`: plan, and with --apply first finish what an earlier run has left."""

import time
from collections.abc import Sequence
from typing import Protocol

from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import Wanted
from provisioner.diagnose.state.live import read_cluster
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.config import Config
from provisioner.repair.replace.lock import exclusive_client
from provisioner.repair.replace.records import Record, Stage, read_records, records_if_permitted
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.replace.waiting import Patience
from provisioner.repair.swap.outcomes import SUCCESSES, Job, Outcome, Report, Status, outcome_of
from provisioner.repair.swap.placement import Placement
from provisioner.repair.swap.runner import Limits, Progress, Runner
from provisioner.repair.swap.sequence import DiskSource
from provisioner.sidecar.settings import Settings
from provisioner.volumes.repairs import Operation

_KINDS = (
    *("Node", "CSINode", "Namespace", "Pod", "PersistentVolumeClaim", "PersistentVolume", "StorageClass"),
    *("CSIDriver", "CSIStorageCapacity", "VolumeAttachment", "StatefulSet", "Deployment"),
)
_NOT_JUDGED = "Whether the nodes have the CPU, memory and host ports for the pods is not judged."


class Request(Protocol):
    """What a command line asks for."""

    operation: Operation

    def continues(self, record: Record) -> bool:
        """Whether that record of this operation is part of what is asked for."""

    async def plan(self, client: Client, placement: Placement) -> list[Job]:
        """Leaves out the claims that `placement` has as dealt with."""

    def source_for(self, replacer: Replacer, record: Record) -> DiskSource: ...


class Command:
    """`report` has the outcomes so far, also after an interruption. `settings` are a sidecar's defaults."""

    def __init__(self, config: Config, client: Client, request: Request, settings: Settings) -> None:
        self._config = config
        self._client = client
        self._request = request
        self._settings = settings
        self._resumed: list[Outcome] = []
        self._jobs: list[Job] = []
        self.has_begun = False

    def report(self, *, applied: bool) -> Report:
        groups = [*self._resumed, *(job.outcome for job in self._jobs)]
        for group in groups:
            if applied and group.status is Status.PLANNED:
                group.status = Status.POSTPONED
        stops_pods = any(group.pods and group.status is Status.PLANNED for group in groups)
        ok = all(group.status in SUCCESSES for group in groups)
        return Report(ok, applied, groups, [_NOT_JUDGED] if stops_pods else [])

    async def plan(self) -> None:
        records = await records_if_permitted(self._client)
        self._resumed = [outcome_of(record) for record in self._own(records)]
        await self._plan_beside(records, self._own(records))

    async def apply(self, limits: Limits, progress: Progress) -> None:
        """A run that has nothing to do, or only refuses, does not even take the Lease."""
        await self.plan()
        if not self._resumed and not self._planned():
            return
        async with exclusive_client(self._config, self._request.operation) as writer:
            replacer = Replacer(writer, Patience())
            runner = Runner(replacer, self._request.operation, self._request.source_for, limits, progress)
            records = await read_records(self._client)
            self.has_begun = True
            if records or self._resumed:
                await self._resume(runner, records)
            replaced = {member.volume.metadata.name for job in self._planned() for member in job.members}
            for record in records:  # Going back must not wait for the pod that it is meant to mend.
                if record.stage is Stage.WAITING and any(member.name in replaced for member in record.members):
                    await replacer.end(record)
            await runner.carry_out(self._planned())

    async def _resume(self, runner: Runner, records: list[Record]) -> None:
        """An undo that the earlier run had begun is no answer to this one, so those claims are planned anew."""
        begun = [(record, outcome_of(record)) for record in self._own(records)]
        undoing = [outcome for record, outcome in begun if record.stage is Stage.UNDOING]
        self._resumed, self._jobs = [outcome for _, outcome in begun], []
        await runner.resume(begun)
        for outcome in undoing:
            if outcome.status is Status.UNDONE:
                outcome.status = Status.UNCHANGED
                outcome.notes.append("It is now undone.")
        dealt_with = [record for record, outcome in begun if outcome.status is not Status.UNCHANGED]
        await self._plan_beside(await read_records(self._client), dealt_with)

    def _own(self, records: Sequence[Record]) -> list[Record]:
        request = self._request
        return [record for record in records if record.operation is request.operation and request.continues(record)]

    def _planned(self) -> list[Job]:
        return [job for job in self._jobs if job.outcome.status is Status.PLANNED]

    async def _plan_beside(self, records: Sequence[Record], dealt_with: Sequence[Record]) -> None:
        state = ClusterState(time.time())
        await read_cluster(self._config, state, map(Wanted, _KINDS))
        if state.unread:
            raise UsageError(f"{' '.join(state.notes)} deploy/repair has the permissions that this command needs.")
        placement = Placement(Cluster(state, self._settings), records, dealt_with)
        self._jobs = await self._request.plan(self._client, placement)
