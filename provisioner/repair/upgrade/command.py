"""The three things that `upgrade-volumes` does: upgrade labels, convert vendor keys, and print one replacement."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from provisioner.errors import Refusal, UsageError
from provisioner.kube.api.resources import NAMESPACES, VOLUMES
from provisioner.kube.api.selectors import all_hold
from provisioner.kube.api.types import Expression, Object, Volume
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError, Conflict, NotFound
from provisioner.labelling.indexes import Indexes
from provisioner.repair.upgrade import manifests
from provisioner.repair.upgrade.backups import Backups, locked_for_writing
from provisioner.repair.upgrade.batch import Batch
from provisioner.repair.upgrade.converter import Converter, InUse, Patience
from provisioner.repair.upgrade.results import Result, Status, UpgradeReport, report_of
from provisioner.repair.upgrade.usage import LiveUsage, Usage
from provisioner.repair.upgrade.vendor_keys import Replacement, replacement_for, vendor_keys
from provisioner.repair.upgrade.zonal import upgrade_for
from provisioner.topology.policy import Policy

_CONVERT = "--vendor-keys --apply --backup-dir DIR"


class Selection(NamedTuple):
    """Which PVs to look at, and at most how many to change."""

    selector: tuple[Expression, ...] = ()
    limit: int | None = None


class Progress(Protocol):
    def expect(self, count: int) -> None:
        """This many more PVs are about to be written."""

    def done(self, result: Result) -> None:
        """One of them has been dealt with."""


class UpgradeVolumes:
    """One run. It collects a result for each PV, and `report` has those so far, also after an interruption."""

    def __init__(self, client: Client, policy: Policy, selection: Selection, progress: Progress) -> None:
        self._client = client
        self._policy = policy
        self._selection = selection
        self._progress = progress
        self._indexes = Indexes()
        self._results: dict[str, Result] = {}
        self._selected: list[Volume] = []

    def report(self, goal: Status) -> UpgradeReport:
        nothing_to_do = sum(volume.metadata.name not in self._results for volume in self._selected)
        return report_of(self._results.values(), nothing_to_do, goal)

    async def plan_upgrades(self) -> list[Result]:
        """Returns the PVs that have only labels, and are to get affinity. Those with a vendor key are only listed."""
        await self._read()
        for volume in self._selected:
            self._note(self._plan_upgrade(volume) or self._list_vendor_key(volume))
        return self._within_limit(Status.TO_UPGRADE)

    async def upgrade(self) -> None:
        planned = await self.plan_upgrades()
        self._progress.expect(len(planned))
        for each in planned:
            try:
                self._finish(await self._upgrade(each.volume))
            except Refusal as refusal:
                self._finish(Result.refused(each.volume, Status.SKIPPED, refusal))
            except ApiError as error:
                self._finish(Result.failed(each.volume, Status.FAILED, error, "Mend that, and run this again."))

    async def plan_conversions(self, *, wait: bool) -> list[Result]:
        """Returns the PVs to convert. With `wait`, those that are in use follow those that are free."""
        await self._read()
        usage = Usage()
        await usage.read_pods(self._client)
        await usage.read_attachments(self._client)
        for volume in sorted(self._selected, key=lambda volume: bool(usage.users_of(volume))):
            earlier = self._results.get(volume.metadata.name)
            if earlier is None or earlier.status is Status.RESUMED:
                self._note(self._plan_conversion(volume, usage, wait=wait))
        return self._within_limit(Status.TO_CONVERT)

    def note_unfinished(self, backups: Backups) -> None:
        """Adds to a plan the PVs that only the backup folder knows."""
        for backup in backups.unfinished.values():
            self._note(self._unfinished(msgspec.convert(backup.old, Volume)))

    async def backups_in(self, folder: Path) -> Backups:
        """A cluster is known by the UID of its namespace kube-system."""
        namespace = await self._client.get(NAMESPACES, Object, "kube-system")
        return Backups(folder, namespace.metadata.uid if namespace else "")

    async def convert(self, folder: Path, patience: Patience, *, wait: bool) -> None:
        """First finishes what an earlier run has left, whatever the selection."""
        with locked_for_writing(folder):
            backups = await self.backups_in(folder)
            usage = Usage() if wait else None
            batch = Batch(Converter(self._client, backups, self._replacement, patience), usage, patience, self._finish)
            interrupted = await self._interrupted(backups)
            self._progress.expect(len(interrupted))
            await batch.resume(interrupted)
            if batch.stopped:
                return
            planned = await self.plan_conversions(wait=wait)
            self._progress.expect(len(planned))
            async with self._watching(usage):
                await batch.convert(planned)

    async def replacement_manifest(self, name: str) -> Json:
        await self._indexes.read(self._client)
        pv = await self._client.get(VOLUMES, Json, name)
        if pv is None:
            raise UsageError(f"There is no PV {name!r}. Run without --replacement to list those with a vendor key.")
        volume = msgspec.convert(pv, Volume)
        if self._is_marked(volume):
            raise UsageError(f"PV {name} is in the middle of a conversion. Finish that with {_CONVERT}.")
        if not vendor_keys(volume, self._policy):
            raise UsageError(f"PV {name} has no replacement: its affinity names no vendor key.")
        try:
            replacement = self._replacement(volume)
        except Refusal as refusal:
            raise UsageError(f"PV {name} has no replacement. {refusal}") from None
        if users := await LiveUsage(self._client).users_of(volume):
            raise UsageError(
                f"PV {name} is in use ({InUse(users).detail}), so it must not be re-created. "
                "Stop its pods, and wait until it is detached."
            )
        return manifests.changed(manifests.for_creation(pv), replacement.change)

    async def _read(self) -> None:
        await self._indexes.read(self._client)
        volumes = await self._client.list_all(VOLUMES, Volume)
        self._selected = [volume for volume in volumes if all_hold(self._selection.selector, volume.metadata.labels)]

    def _note(self, result: Result | None) -> None:
        if result:
            self._results[result.name] = result

    def _finish(self, result: Result) -> None:
        self._note(result)
        self._progress.done(result)

    def _within_limit(self, status: Status) -> list[Result]:
        planned = [result for result in self._results.values() if result.status is status]
        limit = len(planned) if self._selection.limit is None else self._selection.limit
        for result in planned[limit:]:
            self._note(Result(result.volume, Status.POSTPONED, "The PV is beyond --limit.", "Run this again."))
        return planned[:limit]

    def _plan_upgrade(self, volume: Volume) -> Result | None:
        try:
            upgrade = upgrade_for(volume, self._indexes.of(""))
        except Refusal as refusal:
            return Result.refused(volume, Status.SKIPPED, refusal)
        return Result(volume, Status.TO_UPGRADE, upgrade.summary) if upgrade else None

    async def _upgrade(self, planned: Volume) -> Result:
        """A PV that has changed since the plan is judged again."""

        @retry(retry=retry_if_exception_type((Conflict, NotFound)), stop=stop_after_attempt(5), reraise=True)
        async def attempt() -> Result:
            volume = await self._client.get(VOLUMES, Volume, planned.metadata.name)
            upgrade = upgrade_for(volume, self._indexes.of("")) if volume else None
            if volume is None or upgrade is None:
                raise Refusal("The PV was deleted or given affinity meanwhile.", "Nothing needs to be done.")
            await self._client.patch(VOLUMES, volume.metadata.name, upgrade.patch(volume))
            return Result(volume, Status.UPGRADED, upgrade.summary)

        return await attempt()

    def _replacement(self, volume: Volume) -> Replacement:
        return replacement_for(volume, self._indexes, self._policy, time.time())

    def _list_vendor_key(self, volume: Volume) -> Result | None:
        result = self._plan_conversion(volume, Usage(), wait=False)
        if result is None or result.status is Status.UNFINISHED:
            return result
        return result._replace(status=Status.VENDOR_KEY, remedy=result.remedy or "To convert, add --vendor-keys.")

    def _plan_conversion(self, volume: Volume, usage: Usage, *, wait: bool) -> Result | None:
        if self._is_marked(volume):
            return self._unfinished(volume)
        if not vendor_keys(volume, self._policy):
            return None
        try:
            replacement = self._replacement(volume)
        except Refusal as refusal:
            return Result.refused(volume, Status.SKIPPED, refusal)
        users = usage.users_of(volume)
        if not users:
            return Result(volume, Status.TO_CONVERT, replacement.summary)
        in_use = InUse(users)
        if wait:
            return Result(volume, Status.TO_CONVERT, replacement.summary, detail=in_use.detail)
        return Result(volume, Status.IN_USE, in_use.cause, in_use.remedy, in_use.detail)

    @staticmethod
    def _is_marked(volume: Volume) -> bool:
        return manifests.CONVERSION in volume.metadata.annotations

    @staticmethod
    def _unfinished(volume: Volume) -> Result:
        remedy = f"Unless that run is still going, run this with {_CONVERT}, and the folder that it had."
        return Result(volume, Status.UNFINISHED, "Another run has begun to convert the PV.", remedy)

    async def _interrupted(self, backups: Backups) -> list[Volume]:
        saved = {name: msgspec.convert(backup.old, Volume) for name, backup in backups.unfinished.items()}
        volumes = await self._client.list_all(VOLUMES, Volume)
        marked = {volume.metadata.name: volume for volume in volumes if self._is_marked(volume)}
        return list((saved | marked).values())

    @asynccontextmanager
    async def _watching(self, usage: Usage | None) -> AsyncIterator[None]:
        """Waiting can take hours, so it follows the nodes as well as the PVs' users."""
        informers = [*usage.informers(self._client), *self._indexes.informers(self._client)] if usage else []
        tasks = [asyncio.create_task(informer.run()) for informer in informers]
        try:
            for informer in informers:
                await informer.synced.wait()
            yield
        finally:
            for task in tasks:
                task.cancel()
