"""The calls to CreateVolume that may have made a disk for which there is no PV yet."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from provisioner import metrics
from provisioner.errors import Refusal
from provisioner.kube.api.types import Reference
from provisioner.kube.election import Election
from provisioner.kube.errors import ApiError
from provisioner.kube.events import Recorder
from provisioner.sidecar.journal.format import ENTRY, Record, Unreadable, decode, encode
from provisioner.sidecar.journal.pacing import Pacer
from provisioner.sidecar.journal.pages import Full, Pages, size_of
from provisioner.topology.requirement import Requirement
from provisioner.volumes.volume_request import VolumeRequest

log = logging.getLogger(__name__)
MAX_ENTRY_BYTES = 100_000
OPEN_BYTES = 4_000_000
PARKED_BYTES = 2_000_000
PARKED_SECONDS = 7 * 24 * 3600
TRUSTED_SECONDS = 3600
_TICK_SECONDS = 5


class JournalFull(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "The journal is full of CreateVolume calls whose outcome is unknown, so new volumes wait. "
            "Check why the driver does not answer them."
        )


@dataclass(eq=False, slots=True)
class Entry:
    key: str
    order: VolumeRequest
    requirement: Requirement | None
    created: float
    size: int
    chunks: tuple[str, ...]
    recovered: bool = False  # Another process wrote it.
    untrusted: bool = False  # A sidecar that keeps no journal may have run since.
    outcome_unknown: bool = False  # A call may have made the disk.
    may_have_pv: bool = False  # Only a live read can tell.
    displaced: bool = False  # A PV of its name exists, but is not for this disk.
    parked: bool = False
    withdrawn: bool = False  # Someone else took it out of its page.


class Journal:
    """`found` is told the claim's UID when an entry appears or is withdrawn by someone else, `closed` when one ends."""

    def __init__(self, pages: Pages, events: Recorder, election: Election | None, refresh_seconds: float) -> None:
        self.found: Callable[[str], None] = lambda _: None
        self.closed: Callable[[Entry], None] = lambda _: None
        self._pages, self._events, self._election, self._refresh_seconds = pages, events, election, refresh_seconds
        self._pacer = Pacer(pages.flush)
        self.entries: dict[str, Entry] = {}
        self._by_claim: dict[str, list[Entry]] = {}
        self._by_volume: dict[str, list[Entry]] = {}  # Until their strike is stored.
        self._struck: list[Entry] = []
        self._hurried: set[str] = set()  # Volumes whose deletion waits for a strike.
        self._unreadable: set[str] = set()
        self._chunks: set[str] = set()
        self._bytes: Counter[bool] = Counter()  # By `parked`.
        self._parked_chunks: Counter[str] = Counter()  # How many parked entries name each.
        self._acted_blind = False  # A PV was let go before the pages could be read.
        pages.outside = self._outside
        self._export()

    def of_claim(self, uid: str) -> list[Entry]:
        return list(self._by_claim.get(uid, ()))

    def of_volume(self, name: str) -> list[Entry]:
        return [entry for entry in self._by_volume.get(name, ()) if entry.key in self.entries]

    async def add(
        self, order: VolumeRequest, requirement: Requirement | None, patient: bool, more_to_come: bool
    ) -> Entry:
        """Returns once the entry is stored. Raises Refusal."""
        record = Record(order, requirement, round(time.time(), 3), self._election.term if self._election else None)
        text, chunks = encode(record)
        key = f"{ENTRY}{order.claim.uid}.{os.urandom(4).hex()}"
        entry = Entry(key, order, requirement, record.created, size_of({key: text}), tuple(chunks))
        if entry.size > MAX_ENTRY_BYTES:
            raise Refusal(
                f"The request takes {entry.size:,} bytes without its topology; the limit is {MAX_ENTRY_BYTES:,}. "
                f"Shorten the parameters of class {order.class_name}."
            )
        if self._bytes[False] + entry.size > OPEN_BYTES:
            raise JournalFull
        self._enter(entry)
        try:
            self._pages.put({**await self._chunks_first(chunks), key: text})
            self._pacer.entry(patient, more_to_come)
            await self._pages.until(lambda: self._pages.safe(key))
        except BaseException as failure:
            self.remove(entry)
            if isinstance(failure, Full):
                raise JournalFull from None
            raise
        return entry

    def remove(self, entry: Entry) -> None:
        if self.entries.pop(entry.key, None) is None:
            return
        self._bytes[entry.parked] -= entry.size
        if entry.parked:
            self._parked_chunks -= Counter(entry.chunks)
        _unlist(self._by_claim, entry.order.claim.uid, entry)
        self._struck.append(entry)
        self._pages.remove(entry.key)
        if entry.order.name in self._hurried:
            self._pacer.now()
        else:
            self._pacer.remove()
        self.closed(entry)

    def park(self, entry: Entry) -> None:
        """Parked entries have a quota of their own, and the oldest gives way: they never hold up new claims."""
        if entry.key not in self.entries:
            return
        if not entry.parked:
            self._bytes.update({False: -entry.size, True: entry.size})
            self._parked_chunks.update(entry.chunks)
            entry.parked = True
        if time.time() - entry.created > PARKED_SECONDS:
            self.abandon(entry, f"it has had no outcome for {PARKED_SECONDS // 86400} days")
        while self._parked_bytes() > PARKED_BYTES:
            oldest = min((other for other in self.entries.values() if other.parked), key=lambda other: other.created)
            self.abandon(oldest, "too many calls are without an outcome")

    def displace(self, entry: Entry) -> None:
        """The PV in its way may now be deleted: that PV's disk is not this entry's."""
        entry.displaced = entry.may_have_pv = True
        self._pages.announce()

    def abandon(self, entry: Entry, because: str) -> None:
        self.remove(entry)
        metrics.ABANDONED.inc()
        self._events.warning(
            entry.order.claim,
            "VolumeAbandoned",
            f"The journal no longer follows volume {entry.order.name}, because {because}. It may exist without a PV: "
            "look for that name in the storage system.",
        )

    async def cleared(self, volume_name: str, hurry: bool) -> None:
        """Returns once no entry could bring this volume back, even after a crash."""

        def clear() -> bool:
            return not any(e.key in self._pages and not e.displaced for e in self._by_volume.get(volume_name, ()))

        self._acted_blind |= not self._pages.read
        if hurry and not clear():
            self._hurried.add(volume_name)
            self._pacer.now()
        try:
            await self._pages.until(clear)
        finally:
            self._hurried.discard(volume_name)

    async def flush(self) -> None:
        self._pacer.now()
        await self._pages.until(lambda: not any(entry.key in self._pages for entry in self._struck))

    async def run(self) -> None:
        """Call it once the pages are open."""
        refreshed = untroubled = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._tidy()
            self._tell_of_trouble()
            now = time.monotonic()
            if self._pages.durable and not self._bytes[True] and not self._unreadable:
                untroubled = now
            # Trouble that a person may mend is looked at often at first, and less so as it lasts.
            period = self._refresh_seconds if untroubled == now else (now - untroubled) / 4
            if now - refreshed > min(period, self._refresh_seconds):
                try:
                    await self._pages.refresh()
                    refreshed = time.monotonic()
                except ApiError as error:
                    log.warning("Cannot read the journal. %s", error)

    def _parked_bytes(self) -> int:
        size = self._bytes[True]
        for key in self._parked_chunks:
            with suppress(KeyError):
                size += len(self._pages.text_of(key))
        return size

    def _tell_of_trouble(self) -> None:
        trouble = self._pages.trouble
        for entry in self.entries.values() if trouble else ():
            if not entry.outcome_unknown and not self._pages.safe(entry.key):
                message = f"The volume is not asked for until the journal can be written. {trouble}"
                self._events.warning(entry.order.claim, "ProvisioningFailed", message)

    async def _chunks_first(self, chunks: Mapping[str, str]) -> Mapping[str, str]:
        """No entry is ever stored without its chunks. Returns the one that can share the entry's write, if any."""
        self._chunks.update(chunks)
        while not all(map(self._pages.safe, chunks)):
            missing = {key: text for key, text in chunks.items() if key not in self._pages}
            if missing and len(chunks) == 1:
                return missing
            for key, text in missing.items():
                self._pages.put({key: text})
            self._pacer.now()
            if self._pages.durable:
                await self._pages.progress()
        return {}

    def _enter(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self._bytes[False] += entry.size
        self._by_claim.setdefault(entry.order.claim.uid, []).append(entry)
        self._by_volume.setdefault(entry.order.name, []).append(entry)

    def _outside(self, key: str, text: str | None) -> None:
        if not key.startswith(ENTRY):
            self._chunks.add(key)
        elif text is not None:
            self._recover(key, text)
        elif entry := self.entries.get(key):
            entry.withdrawn = True
            self.found(entry.order.claim.uid)
        else:
            self._unreadable.discard(key)

    def _recover(self, key: str, text: str) -> None:
        try:
            record, chunks = decode(text, self._pages.text_of)
        except Unreadable as reason:
            self._unreadable.add(key)
            page = Reference("coordination.k8s.io/v1", "Lease", self._pages.namespace, self._pages.home_of(key))
            return self._events.warning(
                page,
                "JournalEntryUnreadable",
                f"The entry {key} is kept but cannot be recovered: {reason}. Run the release that wrote it, or look "
                "for its volume in the storage system and then remove the annotation.",
            )
        if key not in self.entries:
            entry = Entry(key, record.order, record.requirement, record.created, size_of({key: text}), chunks)
            entry.recovered = entry.outcome_unknown = entry.may_have_pv = True
            old = time.time() - record.created > TRUSTED_SECONDS
            entry.untrusted = old or self._acted_blind or self._others_led_since(record.term)
            self._enter(entry)
            self._by_claim[entry.order.claim.uid].sort(key=lambda other: other.created)
            self.found(entry.order.claim.uid)
        return None

    def _others_led_since(self, term: int | None) -> bool:
        election = self._election
        return election is not None and not election.unbroken_since <= (term or 0) <= election.term

    def _tidy(self) -> None:
        """A chunk goes only after every entry that names it has gone, and never while one cannot be read."""
        for entry in self._struck:
            if entry.key not in self._pages:
                _unlist(self._by_volume, entry.order.name, entry)
        in_use = {key for entry in (*self.entries.values(), *self._struck) for key in entry.chunks}
        self._struck = [entry for entry in self._struck if entry.key in self._pages]
        if not self._unreadable and (unused := self._chunks - in_use):
            self._chunks -= unused
            for key in unused:
                self._pages.remove(key)
            self._pacer.remove()

    def _export(self) -> None:
        def parked() -> int:
            return sum(entry.parked for entry in self.entries.values())

        def oldest() -> float:
            return max((time.time() - entry.created for entry in self.entries.values()), default=0)

        metrics.JOURNAL_ENTRIES.labels("open").set_function(lambda: len(self.entries) - parked())
        metrics.JOURNAL_ENTRIES.labels("parked").set_function(parked)
        metrics.JOURNAL_ENTRIES.labels("unreadable").set_function(lambda: len(self._unreadable))
        metrics.JOURNAL_OLDEST.set_function(oldest)
        metrics.JOURNAL_DURABLE.set_function(lambda: self._pages.durable)


def _unlist(table: dict[str, list[Entry]], key: str, entry: Entry) -> None:
    table[key].remove(entry)
    if not table[key]:
        del table[key]
