"""Keeps the entries' records in the store: batched, with their tables, and out of the way once they linger.

A record is stored under one key. To move it, a copy is stored under a new key on another page, and only then is the
old key removed. After a crash between the two, both keys are found and taken for one record.

- A record is put on a page only when its tables are stored. A table is removed only when no key that needs it can
  still be found, and is written again if it vanishes before that.
- A record that finds no room is kept in memory, and is stored when there is room.
"""

import asyncio
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from provisioner.kube.client import Client
from provisioner.kube.election import Election
from provisioner.kube.events import Recorder
from provisioner.sharing import shared
from provisioner.sidecar.journal.batching import QUIET_SECONDS, Arrival, Batcher
from provisioner.sidecar.journal.format import ENTRY, EntryText, Record, Unreadable, decode, encode, entry_key, size_of
from provisioner.sidecar.journal.options import JournalOptions
from provisioner.sidecar.journal.page import OutsideChanges
from provisioner.sidecar.journal.store import Store

_PLACEMENTS = 3  # The first page may be refused, and then the start of a new one, before an existing one accepts.
_FIRST_PAGE_TABLE_BYTES = 2_000
_LARGE_PAGE_BYTES = 16_000
# A mark that comes early can make recovery keep an unused disk, so a few large entries get a write each.
_MANY_NEIGHBOURS = 8
_LEAST_MOVED_BYTES = 3_000
_MOST_LINGERING_BYTES = 32_000
_MOVE_OVERHEAD_BYTES = 8_000  # What the two extra requests of a move are taken to cost.


class StoredRecord(Struct, eq=False, gc=False):
    record: Record
    tables: Mapping[str, str]
    size: int
    added_at: float
    keys: tuple[str, ...] = ()  # All under which a later run could find it.
    removed: bool = False


class Records:
    """`found` is told of each copy of a record that another has stored, and `withdrawn` of each that is removed."""

    def __init__(
        self,
        client: Client,
        events: Recorder,
        options: JournalOptions,
        election: Election | None,
        found: Callable[[StoredRecord], None],
        withdrawn: Callable[[StoredRecord], None],
    ) -> None:
        self.store = Store(client, options, election, self._changed_outside, self.notify_waiters)
        self.unreadable: set[str] = set()
        self._events = events
        self._timing = options.timing
        self._found = found
        self._withdrawn = withdrawn
        self._clock = asyncio.get_running_loop().time
        self._batcher = Batcher(self._put_batch)
        self._batch: dict[StoredRecord, None] = {}
        self._arriving: dict[StoredRecord, None] = {}  # Their first call waits for `add`.
        self._by_volume: dict[str, tuple[StoredRecord, ...]] = {}
        self._by_key: dict[str, StoredRecord] = {}
        self._tables_used_at: dict[str, float] = {}
        self._inherited_tables: set[str] = set()
        self._waiters: dict[asyncio.Event, Callable[[], bool]] = {}
        self._waking: asyncio.Handle | None = None
        self._activity = asyncio.Event()
        self._last_awaited_rewrite = float("-inf")
        self._first_page_version = ""
        self._first_page_writes = 0
        self._wasted_bytes = 0  # Spent on writing lingering records again, since the last move.

    def new(self, record: Record) -> StoredRecord:
        text, tables = encode(record)
        size = shared(size_of(entry_key(record, 0), text))
        stored = StoredRecord(record, tables, size, self._clock())
        self._list(stored)
        return stored

    async def add(self, stored: StoredRecord, arrival: Arrival) -> bool:
        """Waits for the write, and returns whether the record is stored. It does not wait for room or permission."""
        self._arriving[stored] = None
        try:
            for _ in range(_PLACEMENTS):
                if not self.store.has_room(stored.size):
                    break
                self._put_tables(stored)
                await self._written(stored.tables)
                if self._has_tables(stored):
                    self._batch[stored] = None
                    self._batcher.add(arrival)
                    await self.until(lambda: stored not in self._batch and self._is_settled(stored.keys))
                if self.is_stored(stored):
                    return True
            return False
        finally:
            del self._arriving[stored]
            self._batch.pop(stored, None)
            self._activity.set()

    def rewrite(self, stored: StoredRecord, record: Record) -> None:
        """The change is written lazily, unless somebody calls `wait_for_rewrite`."""
        stored.record = record
        text = EntryText(record, stored.tables)
        for key in stored.keys:
            self.store.replace(key, text)

    async def wait_for_rewrite(self, records: Sequence[StoredRecord]) -> None:
        """Returns once their texts are stored, except on pages that the cluster refuses. A burst shares its writes."""
        in_burst = self._clock() - self._last_awaited_rewrite < QUIET_SECONDS
        self._last_awaited_rewrite = self._clock()

        def unwritten() -> list[str]:
            keys = (key for stored in records for key in stored.keys if self.store.wants(key))
            return [key for key in keys if not self.store.is_current(key) and not self.store.is_refused(key)]

        for key in unwritten():
            self.store.write_within(key, QUIET_SECONDS if in_burst else 0)
        await self.until(lambda: not unwritten())

    def neighbours_on_large_pages(self, stored: StoredRecord) -> list[StoredRecord]:
        """The records that share a page with this one, if that is a page of lingering records and costly to write."""
        pages = (self.store.page_of(key) for key in stored.keys if self.store.wants(key))
        large = [page for page in pages if page is not self.store.first_page and page.size > _LARGE_PAGE_BYTES]
        neighbours = [self._by_key[key] for page in large for key in page.wanted if key in self._by_key]
        return neighbours if len(neighbours) >= _MANY_NEIGHBOURS else []

    def remove(self, stored: StoredRecord) -> None:
        stored.removed = True
        for key in stored.keys:
            self.store.remove(key)
        self._activity.set()

    def is_stored(self, stored: StoredRecord) -> bool:
        return any(map(self.store.holds, stored.keys)) and self._has_tables(stored)

    def waiting_for_write(self) -> list[StoredRecord]:
        return [stored for stored in self._arriving if self._clock() - stored.added_at > self._timing.lingering]

    def count_unprotected(self) -> int:
        """The records whose calls may have been sent, and which a restart would lose."""
        return sum(not self.is_stored(stored) for stored in self._live() if stored not in self._arriving)

    def pending_removals(self, volume_name: str) -> list[tuple[str, Record]]:
        """The keys of this volume's removed records that a later run could still find."""
        return [
            (key, stored.record)
            for stored in self._by_volume.get(volume_name, ())
            if stored.removed
            for key in stored.keys
            if self.store.may_hold(key)
        ]

    def notify_waiters(self) -> None:
        """Has the conditions of all who wait in `until` checked, once the caller has finished its changes."""
        if self.store.first_page.version != self._first_page_version:
            self._first_page_version = self.store.first_page.version
            self._first_page_writes += 1
        self._activity.set()
        if self._waiters and self._waking is None:
            self._waking = asyncio.get_running_loop().call_soon(self._wake_waiters)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            met = asyncio.Event()
            self._waiters[met] = condition
            try:
                await met.wait()
            finally:
                del self._waiters[met]

    async def maintain(self) -> None:
        """Moves, stores and removes records in the background. Runs for ever, and sleeps while nothing changes."""
        while True:
            self._activity.clear()
            await asyncio.sleep(self._timing.maintenance)
            self._forget_removed_keys()
            self._finish_moves()
            self._store_what_is_missing()
            self._move_lingering()
            self._remove_unused_tables()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timing.unused_table):
                    await self._activity.wait()

    def _wake_waiters(self) -> None:
        """Checking a condition costs far less than waking its task to do so."""
        self._waking = None
        for met, condition in self._waiters.items():
            if condition():
                met.set()

    def _list(self, stored: StoredRecord) -> None:
        name = stored.record.request.name
        self._by_volume[name] = (*self._by_volume.get(name, ()), stored)

    def _all(self) -> list[StoredRecord]:
        return [stored for records in self._by_volume.values() for stored in records]

    def _live(self) -> list[StoredRecord]:
        return [stored for stored in self._all() if not stored.removed]

    def _has_tables(self, stored: StoredRecord) -> bool:
        return all(map(self.store.holds, stored.tables))

    def _is_settled(self, keys: Iterable[str]) -> bool:
        """Whether each key is either stored or given up."""
        return all(self.store.holds(key) or not self.store.wants(key) for key in keys)

    async def _written(self, keys: Iterable[str]) -> None:
        await self.until(lambda: self._is_settled(keys))

    def _put_tables(self, stored: StoredRecord) -> None:
        for key, text in stored.tables.items():
            self._tables_used_at[key] = self._clock()
            if not self.store.wants(key):
                # A small table saves a page by staying on the first one.
                first_page = self.store.first_page.wanted
                taken = sum(len(str(first_page.get(table, ""))) for table in self._tables_used_at)
                self.store.put({key: text}, aside=taken + len(text) > _FIRST_PAGE_TABLE_BYTES)

    def _put_batch(self) -> None:
        batch = [stored for stored in self._batch if not stored.removed]
        self._batch.clear()
        self._put(batch, aside=False)
        self.notify_waiters()

    def _put(self, records: Iterable[StoredRecord], *, aside: bool) -> None:
        texts = {}
        for stored in records:
            key = entry_key(stored.record, random.getrandbits(32))
            texts[key] = EntryText(stored.record, stored.tables)
            stored.keys += (key,)
            self._by_key[key] = stored
        self.store.put(texts, aside=aside)

    def _forget_removed_keys(self) -> None:
        for key in [key for key in self._by_key if not self.store.may_hold(key)]:
            stored = self._by_key.pop(key)
            stored.keys = tuple(other for other in stored.keys if other != key)
        for stored in self._all():
            if stored.removed and not stored.keys:
                name = stored.record.request.name
                if others := tuple(each for each in self._by_volume.pop(name) if each is not stored):
                    self._by_volume[name] = others
        self.store.forget_removed_keys()

    def _finish_moves(self) -> None:
        for stored in self._live():
            if len(stored.keys) < 2:
                continue
            held = [key for key in stored.keys if self.store.holds(key)]
            held.sort(key=lambda key: key in self.store.first_page.wanted)
            for key in held[1:]:
                self.store.remove(key)

    def _store_what_is_missing(self) -> None:
        missing = []
        smallest_without_room = float("inf")
        for stored in self._live():
            if stored in self._arriving or stored.size >= smallest_without_room:
                continue
            if any(map(self.store.wants, stored.keys)):
                self._put_tables(stored)
            elif self.store.has_room(stored.size):
                self._put_tables(stored)
                missing.append(stored)
            else:
                smallest_without_room = stored.size
        self._put(filter(self._has_tables, missing), aside=False)

    def _move_lingering(self) -> None:
        """A move is made once leaving the records where they are has cost as much as the move would."""
        on_first_page = [self._by_key[key] for key in self.store.first_page.wanted if key in self._by_key]
        staying = [stored for stored in on_first_page if len(stored.keys) == 1 and self.is_stored(stored)]
        lingering = [stored for stored in staying if self._clock() - stored.added_at >= self._timing.lingering]
        if len(lingering) < len(staying):
            self._activity.set()
        size = sum(stored.size for stored in lingering)
        self._wasted_bytes = self._wasted_bytes + size * self._first_page_writes if size >= _LEAST_MOVED_BYTES else 0
        self._first_page_writes = 0
        cost = self.store.cost_of_putting_aside(size)
        if cost is not None and (size >= _MOST_LINGERING_BYTES or self._wasted_bytes >= cost + _MOVE_OVERHEAD_BYTES):
            self._wasted_bytes = 0
            self._put(lingering, aside=True)

    def _remove_unused_tables(self) -> None:
        now = self._clock()
        in_use = {key for stored in self._all() for key in stored.tables}
        if self.unreadable:
            in_use |= self._inherited_tables
        for key, used_at in list(self._tables_used_at.items()):
            if key not in in_use and now - used_at >= self._timing.unused_table:
                self.store.remove(key)
                del self._tables_used_at[key]
                self._inherited_tables.discard(key)

    def _changed_outside(self, changes: OutsideChanges) -> None:
        for key in changes.added:
            if key.startswith(ENTRY):
                self._recover(key)
            else:
                self._tables_used_at[key] = self._clock()
                self._inherited_tables.add(key)
        for key in changes.removed:
            self.unreadable.discard(key)
            stored = self._by_key.get(key)
            if stored and not any(map(self.store.wants, stored.keys)):
                self._withdrawn(stored)

    def _recover(self, key: str) -> None:
        text = self.store.text_of(key)
        try:
            record, table_keys = decode(text, self.store.text_of)
        except Unreadable as reason:
            self.unreadable.add(key)
            self._events.warning(
                self.store.reference(key),
                "JournalEntryUnreadable",
                f"The entry {key} is kept but cannot be recovered: {reason}. Run the release that wrote it, or look "
                "for its volume in the storage system and then remove the annotation.",
            )
            return
        # The page is about to be written with its new UID, so only the record can go on saying that it was restored.
        record = replace(record, keep=record.keep or self.store.page_of(key).was_restored(record.created))
        siblings = self._by_volume.get(record.request.name, ())
        copy = next((other for other in siblings if other.record.is_copy_of(record)), None)
        if copy:
            copy.keys += (key,)
            self._by_key[key] = copy
            if copy.removed:
                self.store.remove(key)
            else:
                self.rewrite(copy, copy.record.with_warnings_of(record))
                self._found(copy)
            return
        tables = {table: self.store.text_of(table) for table in table_keys}
        stored = StoredRecord(record, tables, size_of(key, text), self._clock(), (key,))
        self._list(stored)
        self._by_key[key] = stored
        self.rewrite(stored, record)
        self._found(stored)
