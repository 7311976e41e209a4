"""The CreateVolume calls that may have made a disk for which there is no PV yet.

An entry is stored before its first call is sent, and removed when it ends. Its state changes only in `report`, by the
rules in entry.py, and is not stored: a recovered entry starts as UNVERIFIED, which assumes nothing.

The journal adds a guarantee, and must cost no availability. So an entry that cannot be stored, for lack of room or of
permission, is kept in memory and its call goes ahead unprotected, unless the operator has made the journal required.

A PV may lose its disk or its finalizer only when `cleared` has returned. Otherwise a later run could find the entry,
and bring back a volume that was deleted, or delete one that was kept.
"""

import asyncio
import time
from collections.abc import Callable

from msgspec import Struct

from provisioner import metrics
from provisioner.errors import Refusal
from provisioner.kube.client import Client
from provisioner.kube.election import Election
from provisioner.kube.events import Recorder
from provisioner.sidecar.journal.batching import Arrival
from provisioner.sidecar.journal.entry import Effect, Outcome, State, transition
from provisioner.sidecar.journal.format import Record
from provisioner.sidecar.journal.options import JournalOptions
from provisioner.sidecar.journal.records import Records, StoredRecord
from provisioner.sidecar.journal.trust import LeaseHistory, is_trusted
from provisioner.topology.requirement import Requirement
from provisioner.volumes.volume_request import Source, VolumeRequest

_CHECK_SECONDS = 5
_EPISODE_SECONDS = 600  # Unprotected calls that are closer together than this share one Warning.


class JournalUnavailable(Refusal):
    """The journal is required, and cannot store the entry."""


class Entry(Struct, eq=False):
    """Only the Journal changes these fields."""

    stored: StoredRecord
    state: State
    wanted_at: float  # On the loop's clock: when its claim was last known to wait.
    recovered: bool = False  # Another process wrote it.
    trusted: bool = True  # Nobody else can have put its disk to use.
    failed_calls: int = 0
    handle: str = ""  # The driver's id of the disk, once it has returned one.

    @property
    def request(self) -> VolumeRequest:
        return self.stored.record.request

    @property
    def requirement(self) -> Requirement | None:
        return self.stored.record.requirement

    @property
    def claim_gone(self) -> bool:
        return self.stored.record.claim_gone


class Journal:
    def __init__(self, client: Client, events: Recorder, options: JournalOptions, election: Election | None) -> None:
        self.claim_listeners: list[Callable[[str], None]] = []  # Given the UID of a claim that needs a reconcile.
        self.source_listeners: list[Callable[[Source], None]] = []  # Given a source that an entry no longer needs.
        self._events = events
        self._options = options
        self._election = election
        self._clock = asyncio.get_running_loop().time
        self._records = Records(client, events, options, election, self._found, self._withdrawn)
        self._store = self._records.store
        self._entries: dict[StoredRecord, Entry] = {}
        self._by_claim: dict[str, list[Entry]] = {}
        self._by_volume: dict[str, list[Entry]] = {}
        self._acted_blind = False  # A PV was let go before the pages could be read.
        self._last_unprotected_call = float("-inf")
        self._export_metrics()

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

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

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run())
            tasks.create_task(self._records.keep_house())
            tasks.create_task(self._refresh_forever())
            tasks.create_task(self._check_forever())

    async def add(self, request: VolumeRequest, requirement: Requirement | None, arrival: Arrival) -> Entry:
        """Returns once the entry is stored, or is known not to fit or to be refused. Raises JournalUnavailable."""
        term = self._election.term if self._election else None
        stored = self._records.new(Record(request, requirement, round(time.time(), 3), term))
        entry = self._enter(Entry(stored, State.NEW, self._clock()))
        try:
            if not await self._records.add(stored, arrival) and self._options.required:
                cause, remedy = self._why_not_stored(entry)
                raise JournalUnavailable(f"The volume is not asked for, because of --journal=required. {cause}", remedy)
        except BaseException:
            self.report(entry, Outcome.NOT_SENT)
            raise
        return entry

    def report(self, entry: Entry, outcome: Outcome, because: str = "its entry was removed by hand") -> None:
        """Moves the entry on. `because` completes the Warning, should the entry end with a disk left behind."""
        before = entry.state
        entry.state, effects = transition(before, outcome)
        if entry.state is State.ENDED and before is not State.ENDED:
            del self._entries[entry.stored]
            _unlist(self._by_claim, entry.request.claim.uid, entry)
            _unlist(self._by_volume, entry.request.name, entry)
        for effect in effects:
            self._carry_out(effect, entry, because)

    def report_to_all(self, entry: Entry, outcome: Outcome) -> None:
        """For news about a PV, which concerns each of the claim's entries for that volume."""
        for sibling in self.of_volume(entry.request.name):
            if sibling.request.claim.uid == entry.request.claim.uid:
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
        if entry.failed_calls >= self._options.limits.calls_before_parking:
            self.report(entry, Outcome.STALLED)

    def disk_made(self, entry: Entry, handle: str) -> None:
        entry.handle = handle
        self.report(entry, Outcome.DISK_MADE)

    def claim_waits(self, uid: str) -> None:
        """The claim is known to have waited until now. Its entries' time to expire starts again."""
        for entry in self._by_claim.get(uid, ()):
            entry.wanted_at = self._clock()

    def set_trusted(self, entry: Entry, *, trusted: bool) -> None:
        entry.trusted = trusted

    def claim_went_without_volume(self, entry: Entry) -> None:
        """Nobody can serve a claim that is gone, so an entry that is trusted now stays so. That is stored with it."""
        if entry.trusted and not entry.claim_gone:
            self._records.rewrite(entry.stored, entry.stored.record._replace(claim_gone=True))

    def expire_if_due(self, entry: Entry) -> None:
        """Call it after a try that failed, so that no entry expires without one."""
        timing = self._options.timing
        lifetime = timing.failed_entry if entry.state is State.FAILED else timing.other_entry
        if self._clock() - entry.wanted_at > lifetime:
            self.report(entry, Outcome.EXPIRED, f"no claim has waited for it in {lifetime / 86400:g} days")

    async def cleared(self, volume_name: str, *, deleting: bool) -> None:
        """Returns once no entry could undo what happens to this PV: its deletion, or the loss of its finalizer."""

        def is_clear() -> bool:
            pending = [
                key
                for key, record in self._records.pending_removals(volume_name)
                # Waiting for a page that the cluster refuses would last for ever, and is done only to protect data.
                if not self._store.is_refused(key) or (not deleting and record.request.reclaim_policy == "Delete")
            ]
            for key in pending:
                self._store.hurry(key, urgent=deleting)
            return not pending and all(entry.state is State.DISPLACED for entry in self.of_volume(volume_name))

        self._acted_blind |= not self._store.listed
        await self._records.until(is_clear)

    async def flush(self) -> None:
        """Returns once every change is stored, where the cluster allows that."""
        self._store.flush()
        await self._records.until(lambda: self._store.written)

    def _carry_out(self, effect: Effect, entry: Entry, because: str) -> None:
        request = entry.request
        match effect:
            case Effect.REMOVE:
                self._records.remove(entry.stored)
            case Effect.UNBLOCK_DELETION:
                self._records.announce()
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
        self._entries[entry.stored] = entry
        self._by_volume.setdefault(entry.request.name, []).append(entry)
        siblings = self._by_claim.setdefault(entry.request.claim.uid, [])
        siblings.append(entry)
        if entry.recovered:
            siblings.sort(key=lambda sibling: sibling.stored.record.created)
        return entry

    def _found(self, stored: StoredRecord) -> None:
        age = max(0, time.time() - stored.record.created)
        trusted = is_trusted(
            stored.record, age, self._leadership(), self._options.timing.trusted, acted_blind=self._acted_blind
        )
        entry = Entry(stored, State.UNVERIFIED, self._clock() - age, recovered=True, trusted=trusted)
        self._reconcile(self._enter(entry))

    def _leadership(self) -> LeaseHistory | None:
        election = self._election
        return LeaseHistory(election.unbroken_since, election.term, election.lease_created) if election else None

    def _withdrawn(self, stored: StoredRecord) -> None:
        self.report(self._entries[stored], Outcome.REMOVED_BY_HAND)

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
            if self._entries or not self._store.listed or self._clock() - refreshed >= timing.idle_refresh:
                await self._store.refresh()
                refreshed = self._clock()

    async def _check_forever(self) -> None:
        while True:
            await self._records.until(lambda: bool(self._entries) or self._store.error is not None)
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
        orphans = [entry for entry in self._entries.values() if entry.state.is_parked and entry.claim_gone]
        tables: set[str] = set()
        size = 0
        for entry in sorted(orphans, key=lambda entry: entry.stored.record.created, reverse=True):
            size += entry.stored.size + sum(len(text) for key, text in entry.stored.tables.items() if key not in tables)
            tables.update(entry.stored.tables)
            if size > self._options.limits.orphan_bytes:
                self.report(entry, Outcome.GIVEN_UP, "too many calls of deleted claims are without an outcome")

    def _export_metrics(self) -> None:
        def parked() -> int:
            return sum(entry.state.is_parked for entry in self.entries)

        def oldest() -> float:
            return max((time.time() - entry.stored.record.created for entry in self.entries), default=0)

        metrics.JOURNAL_ENTRIES.labels("open").set_function(lambda: len(self._entries) - parked())
        metrics.JOURNAL_ENTRIES.labels("parked").set_function(parked)
        metrics.JOURNAL_ENTRIES.labels("unreadable").set_function(lambda: len(self._records.unreadable))
        metrics.JOURNAL_UNPROTECTED.set_function(self._records.count_unprotected)
        metrics.JOURNAL_OLDEST.set_function(oldest)
        metrics.JOURNAL_DURABLE.set_function(lambda: self.durable)


def _unlist(index: dict[str, list[Entry]], key: str, entry: Entry) -> None:
    index[key].remove(entry)
    if not index[key]:
        del index[key]
