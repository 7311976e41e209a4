"""The CreateVolume calls that may have made a disk for which there is no PV yet.

An entry is stored before its first call is sent, and removed when it ends. Its state changes only in `report`, by the
rules in entry.py, and is not stored: a recovered entry starts as UNVERIFIED, which assumes nothing.

The journal adds a guarantee, and must cost no availability. So an entry that cannot be stored, for lack of room or of
permission, is kept in memory and its call goes ahead unprotected, unless the operator has made the journal required.

A PV may lose its disk or its finalizer only when `wait_until_removed` has returned. Otherwise a later run could find
the entry, and bring back a volume that was deleted.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from provisioner import metrics
from provisioner.errors import Refusal
from provisioner.kube.client import Client
from provisioner.kube.election import Election
from provisioner.kube.errors import Rejected
from provisioner.kube.events import Recorder
from provisioner.sidecar.journal.batching import Arrival
from provisioner.sidecar.journal.entry import Effect, Outcome, State, transition
from provisioner.sidecar.journal.format import Record
from provisioner.sidecar.journal.options import JournalOptions
from provisioner.sidecar.journal.records import Records, StoredRecord
from provisioner.topology.requirement import Requirement
from provisioner.topology.segments import position_of, union_of
from provisioner.volumes.volume_request import Source, VolumeRequest

_CHECK_SECONDS = 5
_MOST_ENTRIES_FOR_ONE_REQUEST = 3
_EPISODE_SECONDS = 600  # Unprotected calls that are closer together than this share one Warning.


class JournalUnavailable(Refusal):
    """The journal is required, and cannot store the entry."""


class Entry(Struct, eq=False, gc=False):
    """Only the Journal changes these fields."""

    stored: StoredRecord
    state: State
    wanted_at: float  # On the loop's clock: when its claim was last known to wait.
    unbound_at: float  # The same in Unix time, which goes on while a machine is suspended.
    volumes_version: str  # The PVs' resourceVersion at that moment.
    recovered: bool = False  # Another process wrote it.
    appeared_late: bool = False  # It was put on a page after this process had read the pages, perhaps from a backup.
    confirmed: bool = True  # This process has built its request from the claim and the class.
    may_have_had_volume: bool = False  # The stored mark errs towards True, and this is what it stands for.
    failed_calls: int = 0
    final_errors_without_claim: int = 0
    handle: str = ""  # The driver's id of the disk, once it has returned one.
    being_deleted: bool = False  # DeleteVolume was sent, so CreateVolume could return a disk that is about to go.

    @property
    def record(self) -> Record:
        return self.stored.record

    @property
    def is_judged(self) -> bool:
        """Whether it is settled that the disk is to be deleted, or to be kept."""
        return self.stored.record.claim_gone or self.stored.record.keep

    @property
    def request(self) -> VolumeRequest:
        return self.stored.record.request

    @property
    def requirement(self) -> Requirement | None:
        return self.stored.record.requirement


class Journal:
    def __init__(self, client: Client, events: Recorder, options: JournalOptions, election: Election | None) -> None:
        self.claim_listeners: list[Callable[[str], None]] = []  # Given the UID of a claim that needs a reconcile.
        self.source_listeners: list[Callable[[Source], None]] = []  # Given a source that an entry no longer needs.
        self.election = election
        self._events = events
        self._options = options
        self._clock = asyncio.get_running_loop().time
        self._records = Records(client, events, options, election, self._found, self._withdrawn)
        self._store = self._records.store
        self._by_claim: dict[str, tuple[Entry, ...]] = {}
        self._by_volume: dict[str, tuple[Entry, ...]] = {}
        self._opened = False
        self._last_unprotected_call = float("-inf")
        self._export_metrics()

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self._by_claim.values() for entry in entries]

    @property
    def durable(self) -> bool:
        """Whether a restart at this moment would lose no entry, and the next one could be stored."""
        return self._store.usable and not self._records.count_unprotected()

    def of_claim(self, uid: str) -> list[Entry]:
        """The oldest comes first."""
        return list(self._by_claim.get(uid, ()))

    def of_volume(self, name: str) -> list[Entry]:
        return list(self._by_volume.get(name, ()))

    async def open(self) -> None:
        """Reads the entries of earlier runs. Nothing may be made or deleted before it returns."""
        await self._store.open()
        self._opened = True

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run())
            tasks.create_task(self._records.maintain())
            tasks.create_task(self._refresh_forever())
            tasks.create_task(self._check_forever())

    async def store_call(
        self, request: VolumeRequest, requirement: Requirement | None, volumes_version: str, arrival: Arrival
    ) -> Entry:
        """The entry of this very call, or a new one. Raises JournalUnavailable.

        Returns once the entry is stored, or is known not to fit or to be refused.
        """
        earlier = [entry for entry in self.of_claim(request.claim.uid) if entry.confirmed and entry.request == request]
        if same := next((entry for entry in earlier if entry.requirement == requirement), None):
            return same
        if len(earlier) >= _MOST_ENTRIES_FOR_ONE_REQUEST:
            await self._merge(earlier[0], earlier[1])
        term = self.election.term if self.election else None
        record = Record(request, requirement, round(time.time(), 3), term, volumes_version=volumes_version)
        return await self._add(record, volumes_version, arrival)

    def report(self, entry: Entry, outcome: Outcome, because: str = "its entry was removed by hand") -> None:
        """Moves the entry on. `because` completes the Warning, should the entry end with a disk left behind."""
        before = entry.state
        entry.state, effects = transition(before, outcome)
        if entry.state is State.ENDED and before is not State.ENDED:
            self._leave(entry)
        for effect in effects:
            self._carry_out(effect, entry, because)

    def siblings_of(self, entry: Entry) -> list[Entry]:
        """The entries of the same claim and volume, and so of the same disk. The entry itself is among them."""
        return [each for each in self.of_claim(entry.request.claim.uid) if each.request.name == entry.request.name]

    def report_to_siblings(self, entry: Entry, outcome: Outcome) -> None:
        """For news of the disk or its PV."""
        for sibling in self.siblings_of(entry):
            self.report(sibling, outcome)

    def call_begins(self, entry: Entry) -> None:
        if self._records.is_stored(entry.stored):
            return
        metrics.UNPROTECTED_CALLS.inc()
        if self._clock() - self._last_unprotected_call > _EPISODE_SECONDS:
            cause, remedy = self._why_not_stored(entry)
            message = (
                "Volumes are being made without a stored journal entry, so a restart during CreateVolume can leak a "
                f"disk. {cause} {remedy}"
            )
            self._events.warning(self._store.reference(), "JournalUnavailable", message)
        self._last_unprotected_call = self._clock()

    def call_failed(self, entry: Entry, outcome: Outcome) -> None:
        self.report(entry, outcome)
        if outcome is not Outcome.NOT_SENT:
            entry.failed_calls += 1
        if entry.failed_calls >= self._options.limits.calls_before_stalling:
            self.report(entry, Outcome.STALLED)
        if not any(sibling.may_have_had_volume for sibling in self.siblings_of(entry)):
            self._amend(entry, marked=False)

    def disk_made(self, entry: Entry, handle: str) -> None:
        entry.handle = handle
        self.report(entry, Outcome.DISK_MADE)

    def deletion_begins(self, entry: Entry) -> None:
        entry.being_deleted = True

    def confirm(self, entry: Entry, request: VolumeRequest) -> None:
        """The claim and its class give this request, which is the stored one with what is never stored."""
        entry.confirmed = True
        self._amend(entry, request=request)

    def note_claim_unbound(self, uid: str, volumes_version: str) -> None:
        """The claim is known to wait, so nobody has used its disk. Its entries' time to expire starts again."""
        for entry in self._by_claim.get(uid, ()):
            entry.wanted_at = self._clock()
            entry.unbound_at = time.time()
            entry.volumes_version = volumes_version
            self._amend(entry, claim_gone=False, keep=False)

    def note_disk_unused(self, entry: Entry) -> None:
        """No claim has had the disk, and none will. That stays true, so it is stored for later runs."""
        entry.may_have_had_volume = False
        self._amend(entry, claim_gone=True, marked=False)

    def note_disk_kept(self, entry: Entry) -> None:
        for sibling in self.siblings_of(entry):
            self._amend(sibling, keep=True)

    async def mark(self, entry: Entry) -> None:
        """Stores that the disk's PV is about to be written. Call `writing_volume` next.

        After an outage thousands of entries lie on large pages, and a write for each would swamp etcd. So such a page
        gets all of its marks at once, and an entry whose call then fails loses its mark again.
        """
        siblings = self.siblings_of(entry)
        unmarked = [sibling.stored for sibling in siblings if not sibling.record.marked]
        neighbours = [each for stored in unmarked for each in self._records.neighbours_on_large_pages(stored)]
        for stored in (*unmarked, *(each for each in neighbours if not each.record.claim_gone)):
            if not stored.record.marked and (marked := self._entry_of(stored)):
                self._amend(marked, marked=True, claim_gone=False, volumes_version=marked.volumes_version)
        await self._records.wait_for_rewrite([sibling.stored for sibling in siblings])

    @contextmanager
    def writing_volume(self, entry: Entry) -> Iterator[None]:
        """Around the request that creates the PV. Only the API server's refusal shows that it had no effect."""
        had_volume = entry.may_have_had_volume
        entry.may_have_had_volume = True
        try:
            yield
        except Rejected:
            entry.may_have_had_volume = had_volume
            raise

    def expire_if_due(self, entry: Entry) -> None:
        """Call it after a try that failed, so that no entry expires without one."""
        timing = self._options.timing
        unwanted_seconds = self._clock() - entry.wanted_at
        if entry.is_judged and entry.state is State.PARKED:
            entry.final_errors_without_claim += 1
        keeps_failing = entry.final_errors_without_claim >= self._options.limits.tries_before_dormant
        patience = timing.failed_copy if entry.state is State.PARKED else timing.copy
        if keeps_failing or unwanted_seconds > patience:
            self.report(entry, Outcome.OVERDUE)
        if unwanted_seconds > timing.lifetime:
            self.report(entry, Outcome.EXPIRED, f"no claim has waited for it in {timing.lifetime / 86400:g} days")

    async def wait_until_removed(self, volume_name: str, *, deleting: bool) -> None:
        """Returns once no entry could undo what happens to this PV: its deletion, or the loss of its finalizer."""

        def is_removed() -> bool:
            pending = [
                key
                for key, record in self._records.pending_removals(volume_name)
                # Waiting for a page that the cluster refuses would last for ever, and is done only to protect data.
                if not self._store.is_refused(key) or (not deleting and record.request.reclaim_policy == "Delete")
            ]
            for key in pending:
                self._store.write_removal_soon(key, urgent=deleting)
            return not pending and all(entry.state is State.DISPLACED for entry in self.of_volume(volume_name))

        await self._records.until(is_removed)

    async def flush(self) -> None:
        """Returns once every change is stored, where the cluster allows that."""
        self._store.flush()
        await self._records.until(lambda: self._store.written)

    async def _add(self, record: Record, volumes_version: str, arrival: Arrival) -> Entry:
        entry = self._enter(Entry(self._records.new(record), State.NEW, self._clock(), time.time(), volumes_version))
        # A claim that has stalled once is not pinned again by each request that follows the nodes.
        entry.failed_calls = max(each.failed_calls for each in self.of_claim(record.request.claim.uid))
        try:
            if not await self._records.add(entry.stored, arrival) and self._options.required:
                cause, remedy = self._why_not_stored(entry)
                raise JournalUnavailable(f"The volume is not asked for, because of --journal=required. {cause}", remedy)
        except BaseException:
            self.report(entry, Outcome.NOT_SENT)
            raise
        return entry

    async def _merge(self, older: Entry, newer: Entry) -> None:
        """A failing claim's segments change as nodes come and go. One call that names them all finds its disk too."""
        first, second = older.requirement, newer.requirement
        if first is None or second is None:
            return
        requisite = union_of(first.requisite, second.requisite)
        requirement = Requirement(requisite, position_of(first.requisite[first.start], requisite))
        record = replace(older.record.with_warnings_of(newer.record), requirement=requirement)
        merged = await self._add(record, newer.volumes_version, Arrival.RETRY)
        merged.may_have_had_volume = older.may_have_had_volume or newer.may_have_had_volume
        self.report(merged, Outcome.INTERNAL_ERROR)
        self.report(older, Outcome.MERGED)
        self.report(newer, Outcome.MERGED)

    def _amend(self, entry: Entry, **changes: Any) -> None:
        record = replace(entry.record, **changes)
        if record != entry.record:
            self._records.rewrite(entry.stored, record)

    def _carry_out(self, effect: Effect, entry: Entry, because: str) -> None:
        request = entry.request
        match effect:
            case Effect.REMOVE:
                self._records.remove(entry.stored)
            case Effect.UNBLOCK_DELETION:
                self._records.notify_waiters()
            case Effect.RELEASE_SOURCE if request.source:
                for release in self.source_listeners:
                    release(request.source)
            case Effect.RECONCILE:
                self._reconcile(entry)
            case Effect.WARN_ABANDONED:
                metrics.ABANDONED.inc()
                self._events.warning(
                    request.claim,
                    "VolumeAbandoned",
                    f"The journal no longer follows volume {request.name}, because {because}. It may exist without a "
                    "PV: look for that name in the storage system.",
                )

    def _reconcile(self, entry: Entry) -> None:
        for listener in self.claim_listeners:
            listener(entry.request.claim.uid)

    def _enter(self, entry: Entry) -> Entry:
        uid, name = entry.request.claim.uid, entry.request.name
        of_volume = self._by_volume[name] = (*self.of_volume(name), entry)
        of_claim = tuple(sorted([*self.of_claim(uid), entry], key=lambda each: each.record.created))
        self._by_claim[uid] = of_volume if of_volume == of_claim else of_claim  # One copy nearly always serves both.
        return entry

    def _leave(self, entry: Entry) -> None:
        _unlist(self._by_claim, entry.request.claim.uid, entry)
        _unlist(self._by_volume, entry.request.name, entry)

    def _entry_of(self, stored: StoredRecord) -> Entry | None:
        return next((entry for entry in self.of_claim(stored.record.request.claim.uid) if entry.stored is stored), None)

    def _found(self, stored: StoredRecord) -> None:
        record = stored.record
        if known := self._entry_of(stored):
            known.may_have_had_volume |= record.marked
            return
        entry = Entry(
            stored,
            State.UNVERIFIED,
            wanted_at=self._clock() - max(0, time.time() - record.created),
            unbound_at=record.created,
            volumes_version=record.volumes_version or self._store.page_of(stored.keys[0]).version_before_marks,
            recovered=True,
            appeared_late=self._opened,
            confirmed=False,
            may_have_had_volume=record.marked,
        )
        self._reconcile(self._enter(entry))

    def _withdrawn(self, stored: StoredRecord) -> None:
        if entry := self._entry_of(stored):
            self.report(entry, Outcome.REMOVED_BY_HAND)

    def _why_not_stored(self, entry: Entry) -> tuple[str, str]:
        """A cause and its remedy."""
        if entry.stored.size > self._options.limits.page_bytes:
            return (
                f"The request for {entry.request.name} takes {entry.stored.size:,} bytes, which is more than a page.",
                f"Shorten the parameters of class {entry.request.class_name}.",
            )
        if error := self._store.error:
            return (
                f"{str(error).rstrip('.')}.",
                f"Let the sidecar get, list, create and update Leases in namespace {self._options.namespace}.",
            )
        return (
            "The journal is full of calls that have failed.",
            "Find out why they fail: `csi-provisioner doctor` lists them.",
        )

    async def _refresh_forever(self) -> None:
        timing = self._options.timing
        started = refreshed = self._clock()
        while True:
            # A missing permission is often granted soon after the start, so it is asked for often at first.
            wait = timing.refresh if self._store.listed else min(timing.refresh, 1 + (self._clock() - started) / 4)
            await asyncio.sleep(wait)
            if self._by_claim or not self._store.listed or self._clock() - refreshed >= timing.idle_refresh:
                await self._store.refresh()
                refreshed = self._clock()

    async def _check_forever(self) -> None:
        while True:
            await self._records.until(lambda: bool(self._by_claim) or self._store.error is not None)
            await asyncio.sleep(_CHECK_SECONDS)
            self._tell_waiting_claims()
            self._limit_orphans()

    def _tell_waiting_claims(self) -> None:
        if error := self._store.error:
            for stored in self._records.waiting_for_write():
                message = f"The volume is not asked for until the journal can be written. {error}"
                self._events.warning(stored.record.request.claim, "ProvisioningFailed", message)

    def _limit_orphans(self) -> None:
        """Parked entries of deleted claims must leave room for others, so the oldest give way."""
        orphans = [entry for entry in self.entries if entry.state.is_parked and entry.is_judged]
        tables: set[str] = set()
        size = 0
        for entry in sorted(orphans, key=lambda entry: entry.record.created, reverse=True):
            size += entry.stored.size + sum(len(text) for key, text in entry.stored.tables.items() if key not in tables)
            tables.update(entry.stored.tables)
            if size > self._options.limits.orphan_bytes:
                self.report(entry, Outcome.GIVEN_UP, "too many calls of deleted claims are without an outcome")

    def _export_metrics(self) -> None:
        def parked() -> int:
            return sum(entry.state.is_parked for entry in self.entries)

        def oldest() -> float:
            return max((time.time() - entry.record.created for entry in self.entries), default=0)

        metrics.JOURNAL_ENTRIES.labels("open").set_function(lambda: len(self.entries) - parked())
        metrics.JOURNAL_ENTRIES.labels("parked").set_function(parked)
        metrics.JOURNAL_ENTRIES.labels("unreadable").set_function(lambda: len(self._records.unreadable))
        metrics.JOURNAL_UNPROTECTED.set_function(self._records.count_unprotected)
        metrics.JOURNAL_OLDEST.set_function(oldest)
        metrics.JOURNAL_DURABLE.set_function(lambda: self.durable)


def _unlist(index: dict[str, tuple[Entry, ...]], key: str, entry: Entry) -> None:
    if others := tuple(each for each in index.pop(key, ()) if each is not entry):
        index[key] = others
