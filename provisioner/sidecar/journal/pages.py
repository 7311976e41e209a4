"""A small durable map from keys to texts, kept in the annotations of a few Leases."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from provisioner import metrics
from provisioner.kube.api.resources import LEASES
from provisioner.kube.client import Client, Json
from provisioner.kube.election import Election
from provisioner.kube.errors import ApiError
from provisioner.kube.ratelimit import backoff
from provisioner.sidecar.journal.format import ENTRY, TABLE, page_labels, page_name

log = logging.getLogger(__name__)
MAX_PAGES = 40
PAGE_BYTES = 240_000  # All of an object's annotations together may have 256 KiB.
SMALL_PAGE_BYTES = 64_000  # Each write sends a whole page, so pages stay small while there are spare ones.
WRITER = "csi-provisioner/writer"
# An API server that is starting refuses everyone until it has read its RBAC rules.
REFUSAL_SECONDS = 10.0


class Full(Exception):
    """No page has room."""


@dataclass(eq=False)
class Page:
    name: str
    lease: Json | None = None
    stored: dict[str, str] = field(default_factory=dict)
    changes: dict[str, str | None] = field(default_factory=dict)  # None removes.
    sent: set[str] = field(default_factory=set)  # Keys of writes whose outcome is not known.
    size: int = 0  # Once the changes are made.
    claimed: bool = False
    due: asyncio.Event = field(default_factory=asyncio.Event)
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)

    def wanted(self) -> dict[str, str]:
        return {key: text for key, text in (self.stored | self.changes).items() if text is not None}


def size_of(records: Mapping[str, str]) -> int:
    return sum(len(key) + (len(text) if text.isascii() else len(text.encode())) for key, text in records.items())


class Pages:
    """Changes wait until `flush`. Each page has one write in flight, which carries all that waited.

    A write names the version that it replaces. After a conflict the page is read again and leadership is confirmed
    before our changes are laid over it, so a former leader can never overwrite its successor.
    `outside` is told of each key that someone else added, or removed (None).
    """

    def __init__(
        self, client: Client, namespace: str, driver: str, node: str, identity: str, election: Election | None
    ) -> None:
        self.durable = True
        self.read = False  # Whether the pages have been listed.
        self.trouble: ApiError | None = None  # Why the latest write failed.
        self._permitted = False  # Whether an update has succeeded.
        self._refused_at: float | None = None
        self.outside: Callable[[str, str | None], None] = lambda *_: None
        self._client, self._identity, self._election = client, identity, election
        self.namespace, self._labels = namespace, page_labels(driver, node)
        self._pages = [Page(page_name(driver, node, number)) for number in range(MAX_PAGES)]
        self._homes: dict[str, Page] = {}
        self._progress = asyncio.Event()

    def __contains__(self, key: str) -> bool:
        """Whether the key is stored, or may be, or is about to be."""
        return key in self._homes

    def text_of(self, key: str) -> str:
        """Raises KeyError."""
        page = self._homes[key]
        return page.changes.get(key) or page.stored[key]

    def home_of(self, key: str) -> str:
        return self._homes[key].name if key in self._homes else ""

    def put(self, records: Mapping[str, str]) -> None:
        """All on one page, and so in one write. Raises Full."""
        size = size_of(records)
        page = next((page for page in self._pages if not page.size or page.size + size <= SMALL_PAGE_BYTES), None)
        page = page or min(self._pages, key=lambda page: page.size)
        if page.size + size > PAGE_BYTES:
            raise Full
        page.changes.update(records)
        page.size += size
        self._homes.update(dict.fromkeys(records, page))

    def remove(self, key: str) -> None:
        page = self._homes.get(key)
        if page is None or (text := page.changes.get(key, page.stored.get(key))) is None:
            return
        page.size -= size_of({key: text})
        if key in page.stored or key in page.sent:
            page.changes[key] = None
        else:
            del page.changes[key], self._homes[key]
            self.announce()

    def flush(self) -> None:
        for page in self._pages:
            if page.changes:
                page.due.set()

    def safe(self, key: str) -> bool:
        """Whether the key is stored, or as stored as it can be without permission."""
        page = self._homes.get(key)
        return page is not None and (not self.durable or (key in page.stored and key not in page.changes))

    async def progress(self) -> None:
        """Returns at the next change."""
        await self._progress.wait()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.progress()

    async def open(self, probe: bool) -> None:
        """With `probe`, a first page is written even if empty, so that a missing permission shows at once."""
        for delay in backoff():
            try:
                await self.refresh()
                break
            except ApiError as error:
                log.warning("Cannot read the journal. %s", error)
                await asyncio.sleep(min(delay, 5))
        if probe and self.durable:
            self._pages[0].due.set()

    async def refresh(self) -> None:
        """Finds what others wrote, and claims each page: a write that was prepared before then fails."""
        selector = ",".join(f"{key}={value}" for key, value in self._labels.items())
        before = [page.lease for page in self._pages]
        try:
            listed = await self._client.list_all(LEASES, Json, self.namespace, {"labelSelector": selector})
        except ApiError as error:
            if error.transient or (self.read and self.durable):
                raise
            return self._fall_back(error)
        if self._election:
            await self._election.confirm()
        leases = {lease["metadata"]["name"]: lease for lease in listed}
        # A page that we wrote meanwhile is newer than the list.
        idle = [
            page for page, old in zip(self._pages, before, strict=True) if page.lease is old and not page.busy.locked()
        ]
        self._adopt([(page, leases.get(page.name)) for page in idle])
        self.read = True
        for page in idle:
            if page.lease and not page.claimed:
                page.due.set()
        if not self.durable:
            self._pages[0].due.set()
        return None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for page in self._pages:
                tasks.create_task(self._write_forever(page))

    async def _write_forever(self, page: Page) -> None:
        delays = backoff(0.1, 5)
        while True:
            await page.due.wait()
            page.due.clear()
            try:
                async with page.busy:
                    await self._write(page)
                delays = backoff(0.1, 5)
                continue
            except ApiError as error:
                self.trouble = error
                if self._lacks_permission(error):
                    self._fall_back(error)
                elif self.durable:
                    log.warning("Cannot write the journal, so new volumes wait. %s", error)
            await asyncio.sleep(next(delays) if self.durable else 1)
            # Without permission, the next change or refresh asks again.
            if self.durable or page.sent:
                page.due.set()

    def _lacks_permission(self, error: ApiError) -> bool:
        """A permission that we have used is believed gone only when the refusals last."""
        if error.status not in (403, 404):
            self._refused_at = None
            return False
        self._refused_at = self._refused_at or time.monotonic()
        return not self._permitted or time.monotonic() - self._refused_at > REFUSAL_SECONDS

    async def _write(self, page: Page) -> None:
        if page.claimed and not page.changes and self.durable:
            return
        changes, wanted, doubted = dict(page.changes), page.wanted(), set(page.sent)
        page.sent.update(changes)
        try:
            lease = await self._send(page, wanted)
        except ApiError as error:
            if 400 <= error.status < 500:
                page.sent = doubted
                self._drop_needless_removals(page)
            if error.status != 409 and not (error.status == 404 and page.lease):
                raise
            found = await self._client.get(LEASES, Json, page.name, self.namespace)
            if self._election:
                await self._election.confirm()
            page.claimed = False
            self._adopt([(page, found)])
            page.due.set()
            return
        self._permitted |= page.lease is not None
        self.trouble = self._refused_at = None
        page.lease, page.stored, page.claimed = lease, wanted, True
        page.sent.clear()
        for key, text in changes.items():
            if page.changes.get(key, "") is text:
                del page.changes[key]
                if text is None:
                    self._homes.pop(key, None)
        # What cannot be listed cannot be recovered, however well it is written.
        if self.read and not self.durable:
            log.info("The journal is stored in Leases now")
            self.durable = True
            self.flush()
        self.announce()

    async def _send(self, page: Page, wanted: Mapping[str, str]) -> Json:
        old = page.lease or {"metadata": {"name": page.name, "namespace": self.namespace}}
        others = {key: text for key, text in old["metadata"].get("annotations", {}).items() if key not in page.stored}
        meta = old["metadata"] | {
            "labels": old["metadata"].get("labels", {}) | self._labels,
            "annotations": {**others, **wanted, WRITER: self._identity},
        }
        metrics.JOURNAL_WRITES.inc()
        if page.lease is None:
            return await self._client.create(LEASES, Json, old | {"metadata": meta}, self.namespace)
        # One empty entry ends the server's tracking of who set which annotation, which would grow every write.
        return await self._client.update(LEASES, Json, old | {"metadata": meta | {"managedFields": [{}]}})

    def _drop_needless_removals(self, page: Page) -> None:
        for key in [key for key, text in page.changes.items() if text is None]:
            if key not in page.stored and key not in page.sent:
                del page.changes[key]
                self._homes.pop(key, None)
        self.announce()

    def _adopt(self, found: list[tuple[Page, Json | None]]) -> None:
        """Entries refer to chunks on other pages, so `outside` is told only when all pages are in."""
        news: dict[str, str | None] = {}
        for page, lease in found:
            annotations = lease["metadata"].get("annotations", {}) if lease else {}
            stored = {key: text for key, text in annotations.items() if key.startswith((ENTRY, TABLE))}
            for key in (page.stored.keys() ^ stored.keys()) - page.changes.keys():
                news[key] = stored.get(key)
                if key in stored:
                    self._homes[key] = page
                else:
                    self._homes.pop(key, None)
            page.lease, page.stored = lease, stored
            page.size = size_of(page.wanted())
        for key, text in news.items():
            self.outside(key, text)
        self.announce()

    def _fall_back(self, error: ApiError) -> None:
        if self.durable:
            self.durable = False
            log.warning(
                "The journal is kept in memory only, so a restart during CreateVolume can leak a disk. It needs get, "
                "list, create and update on leases in namespace %s. %s",
                self.namespace,
                error,
            )
            self.announce()

    def announce(self) -> None:
        self._progress.set()
        self._progress.clear()
