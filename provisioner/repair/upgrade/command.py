"""The three things that `upgrade-volumes` does: upgrade labels, convert PVs, and print one replacement."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from provisioner.errors import Refusal, UsageError
from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.selectors import all_hold
from provisioner.kube.api.types import Claim, Expression, Meta, NodeSelector, Reference, Volume, VolumeSpec
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError, Conflict, Forbidden, NotFound
from provisioner.labelling.indexes import Indexes
from provisioner.repair.replace import manifests
from provisioner.repair.replace.records import read_records, records_if_permitted
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.replace.waiting import to_the_end
from provisioner.repair.selection import ClaimSelection
from provisioner.repair.upgrade import backups, earlier_release
from provisioner.repair.upgrade.batch import Batch, failure
from provisioner.repair.upgrade.converter import Converter, InUse
from provisioner.repair.upgrade.results import Result, Status, UpgradeReport, report_of
from provisioner.repair.upgrade.usage import LiveUsage, Usage
from provisioner.repair.upgrade.vendor_keys import Replacement, guarded_replacement, replacement_for, vendor_keys
from provisioner.repair.upgrade.zonal import upgrade_for
from provisioner.topology.guard import guarded_affinity
from provisioner.topology.policy import Policy
from provisioner.volumes.drivers import driver_behind
from provisioner.volumes.repairs import OLD_CONVERSION, Operation, repair_of


class Selection(NamedTuple):
    """Which PVs to look at, and at most how many to change."""

    selector: tuple[Expression, ...] = ()
    limit: int | None = None
    claims: ClaimSelection | None = ClaimSelection()  # None if only PVs are named.
    volumes: tuple[str, ...] = ()
    vendor_keys: bool = True
    guard: bool = False

    def has(self, volume: Volume) -> bool:
        claim = volume.spec.claim_ref or Reference()
        by_claim = self.claims is not None and self.claims.has(claim.namespace, claim.name)
        return (by_claim or volume.metadata.name in self.volumes) and all_hold(self.selector, volume.metadata.labels)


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
        self._in_other_repairs: set[str] = set()

    def report(self, goal: Status) -> UpgradeReport:
        nothing_to_do = sum(volume.metadata.name not in self._results for volume in self._selected)
        return report_of(self._results.values(), nothing_to_do, goal)

    async def plan_upgrades(self) -> list[Result]:
        """Returns the PVs that have only labels, and are to get affinity. Those with a vendor key are only listed."""
        await self._read()
        for volume in self._selected:
            self._note(_in_repair(volume) or self._plan_upgrade(volume) or self._list_vendor_key(volume))
        return self._within_limit(Status.TO_UPGRADE)

    async def upgrade(self) -> None:
        planned = await self.plan_upgrades()
        self._progress.expect(len(planned))
        stopped = asyncio.Event()

        async def one_by_one() -> None:
            for each in takewhile(lambda _: not stopped.is_set(), planned):
                try:
                    self._finish(await self._upgrade(each.volume))
                except Refusal as refusal:
                    self._finish(Result.refused(each.volume, Status.SKIPPED, refusal))
                except ApiError as error:
                    self._finish(failure(each.volume, Status.FAILED, error))

        await to_the_end(one_by_one(), stopped.set)

    async def plan_conversions(self, *, wait: bool) -> list[Result]:
        """Returns the PVs to convert. With `wait`, those that are in use follow those that are free."""
        await self._read()
        await self._note_lost_claims()
        usage = Usage()
        await usage.read_pods(self._client)
        await usage.read_attachments(self._client)
        for volume in sorted(self._selected, key=lambda volume: bool(usage.users_of(volume))):
            earlier = self._results.get(volume.metadata.name)
            if earlier is None or earlier.status is Status.RESUMED:
                self._note(self._plan_conversion(volume, usage, wait=wait))
        return self._within_limit(Status.TO_CONVERT)

    async def note_unfinished(self, folder: Path | None) -> None:
        """Adds to a plan the PVs that an earlier run has left, whatever the selection. Some may be missing."""
        records = await records_if_permitted(self._client)
        saved = [record.members[0].original for record in records if record.operation is Operation.CONVERSION]
        saved += [backup.old for backup in await earlier_release.unfinished_backups(self._client, folder)]
        for pv in saved:
            self._note(_unfinished(manifests.slim(pv)))

    async def convert(self, replacer: Replacer, folder: Path | None, *, wait: bool) -> None:
        """First finishes what an earlier run has left, whatever the selection."""
        if folder:
            backups.prepare_folder(folder)
        usage = Usage() if wait else None
        batch = Batch(replacer, Converter(replacer, self._replacement, folder), usage, self._finish)
        await self._adopt_earlier_conversions(replacer, folder)
        records = await read_records(self._client)
        interrupted = [record for record in records if record.operation is Operation.CONVERSION]
        self._progress.expect(len(interrupted))
        await batch.resume(interrupted)
        if batch.stopped:
            return
        # A move that was killed at its very start has a record, and no marks yet.
        self._in_other_repairs = {member.name for each in records if each not in interrupted for member in each.members}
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
        if repair := repair_of(volume):
            raise UsageError(
                f"PV {name} is in the middle of a {repair.operation}. Finish that with `{repair.command}`."
            )
        if not self._needs_conversion(volume):
            raise UsageError(f"PV {name} has no replacement: its affinity needs no conversion.")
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
        self._selected = list(filter(self._selection.has, volumes))
        known = {volume.metadata.name for volume in volumes} | self._results.keys()
        for name in self._selection.volumes:
            if name not in known:
                raise UsageError(f"There is no PV {name[:300]!r}. Check its name.")

    async def _note_lost_claims(self) -> None:
        """Release 0.1.0 kept a missing PV only in its backup folder, which this run may not have been given."""
        selection, claims = self._selection.claims, []
        with suppress(Forbidden):
            claims = await self._client.list_all(CLAIMS, Claim, selection.namespace) if selection else []
        for claim in claims:
            owner, name = claim.reference, claim.spec.volume_name
            is_selected = selection and selection.has(owner.namespace, owner.name) and name not in self._results
            if claim.status.phase == "Lost" and is_selected and not await self._client.get(VOLUMES, Volume, name):
                remedy = "If release 0.1.0 was converting it, run this again with that run's --backup-dir."
                missing = Volume(Meta(name), VolumeSpec(claim_ref=owner))
                self._note(Result(missing, Status.SKIPPED, "The PV is missing, and its claim is Lost.", remedy))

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
        if guarded := self._guarded(volume):
            return guarded_replacement(volume, guarded)
        return replacement_for(volume, self._indexes, self._policy, time.time())

    def _guarded(self, volume: Volume) -> NodeSelector | None:
        """The affinity with the guard, if the PV is to get that. One with a vendor key gets it by its translation."""
        if not self._selection.guard or vendor_keys(volume, self._policy):
            return None
        return guarded_affinity(volume, self._indexes.of(driver_behind(volume)), self._policy)

    def _needs_conversion(self, volume: Volume) -> bool:
        return bool(self._guarded(volume) or (self._selection.vendor_keys and vendor_keys(volume, self._policy)))

    def _list_vendor_key(self, volume: Volume) -> Result | None:
        result = self._plan_conversion(volume, Usage(), wait=False)
        if result is None:
            return None
        return result._replace(status=Status.VENDOR_KEY, remedy=result.remedy or "To convert, add --vendor-keys.")

    def _plan_conversion(self, volume: Volume, usage: Usage, *, wait: bool) -> Result | None:
        if in_repair := _in_repair(volume):
            return in_repair
        if volume.metadata.name in self._in_other_repairs:
            return Result(volume, Status.SKIPPED, "A move or a rebind has begun with the PV.", "Finish that first.")
        if not self._needs_conversion(volume):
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

    async def _adopt_earlier_conversions(self, replacer: Replacer, folder: Path | None) -> None:
        saved = {backup.name: backup for backup in await earlier_release.unfinished_backups(self._client, folder)}
        volumes = {name: manifests.slim(backup.old) for name, backup in saved.items()}
        for volume in await self._client.list_all(VOLUMES, Volume):
            if OLD_CONVERSION in volume.metadata.annotations:
                volumes[volume.metadata.name] = volume
        for name, volume in volumes.items():
            try:
                await replacer.persist(earlier_release.adopt, replacer, name, saved.get(name))
            except (Refusal, ApiError) as error:
                self._note(failure(volume, Status.UNFINISHED, error))
                continue
            if folder and name in saved:
                backups.mark_finished(folder, saved[name])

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


def _in_repair(volume: Volume) -> Result | None:
    repair = repair_of(volume)
    if repair is None:
        return None
    if repair.operation is Operation.CONVERSION:
        return _unfinished(volume)
    return Result(volume, Status.SKIPPED, f"The PV is in a {repair.operation}.", "Finish that first.", repair.command)


def _unfinished(volume: Volume) -> Result:
    remedy = "Unless that run is still going, run this with --vendor-keys --apply."
    return Result(volume, Status.UNFINISHED, "Another run has begun to convert the PV.", remedy)
