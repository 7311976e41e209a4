"""A small durable map from keys to texts, kept in the annotations of a few Leases, which are called pages.

Each write sends a whole page to etcd, so the store decides where a key goes and when a removal is written:

- New keys go to the first page, which records.py keeps small. Keys that are put aside, and those for which the first
  page has no room, go to the smallest other page.
- Additions are written at once. Removals wait for company, and wait longer on a page that is mostly unchanged.
- While the cluster refuses a page, that page takes no keys and no new page is started.

A key lives on one page. Nothing here ever waits for room: what cannot be placed is simply not wanted by any page.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping

from tenacity import AsyncRetrying, retry_if_not_result, wait_random_exponential

from provisioner.kube.api.resources import LEASES
from provisioner.kube.api.types import Reference
from provisioner.kube.client import Client, Json
from provisioner.kube.election import Election
from provisioner.kube.errors import ApiError
from provisioner.sidecar.journal.format import Content, page_labels, page_name, size_of
from provisioner.sidecar.journal.options import JournalOptions
from provisioner.sidecar.journal.page import OutsideChanges, Page
from provisioner.sidecar.journal.writer import PageWriter, WriteHistory

log = logging.getLogger(__name__)
_SMALL_PAGE_BYTES = 32_000  # A page that is larger than this is added to only when no new one can be started.
_CHEAP_WRITE_BYTES = 8_000
# A full page takes about 2 MiB while it is read or written, in its copies and in the buffers of its connection.
_PAGES_IN_A_REPLY = 2
_PAGES_WRITTEN_AT_ONCE = 2  # Beside the first page, which takes no turns, and writes that hang.


class Store:
    """`changed_outside` is told what others have done to the pages, and `changed` whenever a page may have changed."""

    def __init__(
        self,
        client: Client,
        options: JournalOptions,
        election: Election | None,
        changed_outside: Callable[[OutsideChanges], None],
        changed: Callable[[], None],
    ) -> None:
        self.listed = False  # What cannot be listed cannot be recovered, so nothing is written until then.
        self._list_error: ApiError | None = None
        self._client = client
        self._options = options
        self._election = election
        self._changed_outside = changed_outside
        self._changed = changed
        history = WriteHistory()
        pages = [Page(page_name(options.driver, options.node, number)) for number in range(options.limits.pages)]
        turns = asyncio.Semaphore(_PAGES_WRITTEN_AT_ONCE)
        self._first = PageWriter(pages[0], client, options, history, asyncio.Semaphore(), self._reread, changed)
        others = [PageWriter(page, client, options, history, turns, self._reread, changed) for page in pages[1:]]
        self._writers = [self._first, *others]
        self._homes: dict[str, PageWriter] = {}

    @property
    def first_page(self) -> Page:
        return self._first.page

    @property
    def error(self) -> ApiError | None:
        """Why the pages cannot be listed, or why one cannot be written."""
        return self._list_error or next((writer.error for writer in self._writers if writer.error), None)

    @property
    def usable(self) -> bool:
        """Whether a small key could be stored now, and found again after a restart."""
        return self._list_error is None and self.has_room(1)

    @property
    def written(self) -> bool:
        """Whether no change waits for a page that the cluster accepts."""
        return all(writer.refused or not writer.page.differs for writer in self._writers)

    def has_room(self, size: int) -> bool:
        if self.listed and self.first_page.in_use and self._accepts(self._first, size):
            return True
        return self._choose(size, size, aside=False) is not None

    def cost_of_putting_aside(self, size: int) -> int | None:
        """The bytes that would be written to put so many aside. None if there is no room."""
        writer = self._choose(1, size, aside=True)
        return writer.page.size + size if writer else None

    def wants(self, key: str) -> bool:
        """Whether the key is stored or on its way."""
        return key in self._homes and key in self._homes[key].page.wanted

    def holds(self, key: str) -> bool:
        return key in self._homes and self._homes[key].page.holds(key)

    def may_hold(self, key: str) -> bool:
        """Whether a later run could find the key."""
        return key in self._homes and self._homes[key].page.may_hold(key)

    def is_current(self, key: str) -> bool:
        return self._homes[key].page.is_current(key)

    def page_of(self, key: str) -> Page:
        return self._homes[key].page

    def is_refused(self, key: str) -> bool:
        return self._homes[key].refused

    def text_of(self, key: str) -> str:
        """Raises KeyError."""
        return str(self._homes[key].page.wanted[key])

    def reference(self, key: str = "") -> Reference:
        """The key's page, or the first page, as the subject of an event."""
        page = self._homes.get(key, self._first).page
        return Reference(LEASES.api_version, LEASES.kind, self._options.namespace, page.name)

    def put(self, texts: Mapping[str, Content], *, aside: bool = False) -> None:
        """Puts them on as few pages as possible. Afterwards `wants` is false for those that found no room."""
        sizes = {key: size_of(key, text) for key, text in texts.items()}
        remaining = sum(sizes.values())
        writer = None
        for key, size in sizes.items():
            if self._homes.get(key) and key in self._homes[key].page.stored:
                writer = self._homes[key]
            elif writer is None or not self._accepts(writer, size):
                writer = self._choose(size, remaining, aside=aside)
            remaining -= size
            if writer:
                self._homes[key] = writer
                self._put_on(writer, key, texts[key])
                writer.write_now()

    def replace(self, key: str, text: Content) -> None:
        """Changes a key's text, as lazily as a removal."""
        if self.wants(key):
            self._put_on(self._homes[key], key, text)
            if not self.is_current(key):
                self._write_lazily(self._homes[key])

    def remove(self, key: str) -> None:
        if self.wants(key):
            self._homes[key].page.remove(key)
            self._write_lazily(self._homes[key])

    def write_within(self, key: str, seconds: float) -> None:
        self._homes[key].write_within(seconds)

    def write_removal_soon(self, key: str, *, urgent: bool) -> None:
        """Somebody waits for it. Even an urgent removal waits for company if its page is costly to write."""
        writer = self._homes[key]
        writer.write_within(0 if urgent and _is_cheap(writer.page) else self._options.timing.removal)

    def flush(self) -> None:
        for writer in self._writers:
            if writer.page.differs:
                writer.write_now()

    def forget_removed_keys(self) -> None:
        self._homes = {key: writer for key, writer in self._homes.items() if writer.page.may_hold(key)}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for writer in self._writers:
                tasks.create_task(writer.run())

    async def open(self) -> None:
        """Waits for the pages. If the cluster refuses them, or fails for them alone, `listed` stays false."""
        patience_ends = asyncio.get_running_loop().time() + self._options.timing.first_read

        async def is_settled() -> bool:
            # While the whole API server is away no PV could be written either, so claims lose nothing by waiting.
            is_last_try = asyncio.get_running_loop().time() >= patience_ends and await self._server_answers()
            await self.refresh()
            return is_last_try or self._list_error is None or not self._list_error.transient

        await AsyncRetrying(retry=retry_if_not_result(bool), wait=wait_random_exponential(0.5, 5))(is_settled)

    async def refresh(self) -> None:
        """Finds what others have written or deleted."""
        try:
            await self._list()
        except ApiError as error:
            self._note_list_error(error)

    async def _server_answers(self) -> bool:
        try:
            await self._client.ping()
        except ApiError as error:
            return not error.transient
        return True

    async def _list(self) -> None:
        options = self._options
        before = {writer.page.name: writer.page.version for writer in self._writers}
        leases = await self._read_pages(before)
        await self._confirm_leadership()
        # A page that we have written meanwhile is newer than the list.
        idle = [each for each in self._writers if each.page.version == before[each.page.name] and not each.busy]
        self.listed = True
        self._list_error = None
        self._merge((writer, leases.get(writer.page.name)) for writer in idle)
        for writer in idle:
            # Writing the first page at once shows a missing permission early. Thousands of nodes would each leave a
            # Lease behind that way, so they wait for their first claim.
            probe = writer is self._first and not options.node
            if writer.page.differs or (not writer.claimed and (writer.page.lease or probe)):
                writer.write_now()

    async def _read_pages(self, known_versions: Mapping[str, str]) -> dict[str, Json]:
        """The Leases by name. Of one that has not changed only the version is kept, so no second journal is held."""
        leases = {}
        async for lease in self._each_lease():
            name, version = lease["metadata"]["name"], lease["metadata"]["resourceVersion"]
            if name in known_versions:
                leases[name] = {"metadata": {"resourceVersion": version}} if version == known_versions[name] else lease
        return leases

    async def _each_lease(self) -> AsyncIterator[Json]:
        """One Lease that the API server cannot decrypt fails every list of its namespace, but no read by name."""
        options = self._options
        selector = ",".join(f"{key}={value}" for key, value in page_labels(options.driver, options.node).items())
        query = {"labelSelector": selector, "limit": str(_PAGES_IN_A_REPLY)}
        try:
            async for leases, _ in self._client.pages(LEASES, Json, options.namespace, query):
                for lease in leases:
                    yield lease
        except ApiError as error:
            if not error.transient:
                raise
            for writer in self._writers:
                if found := await self._client.get(LEASES, Json, writer.page.name, options.namespace):
                    yield found

    def _note_list_error(self, error: ApiError) -> None:
        if self._list_error is None:
            log.warning("Cannot read the journal. %s", error)
        if not self.listed or not error.transient:
            self._list_error = error

    async def _reread(self, page: Page) -> None:
        lease = await self._client.get(LEASES, Json, page.name, self._options.namespace)
        await self._confirm_leadership()
        self._merge((writer, lease) for writer in self._writers if writer.page is page)

    async def _confirm_leadership(self) -> None:
        if self._election:
            await self._election.confirm()

    def _merge(self, leases: Iterable[tuple[PageWriter, Json | None]]) -> None:
        """Entries refer to tables on other pages, so changes are reported only when all pages are in."""
        changes = OutsideChanges([], [])
        for writer, lease in leases:
            added, removed = writer.page.merge(lease)
            self._homes.update(dict.fromkeys(added, writer))
            changes.added.extend(added)
            changes.removed.extend(removed)
        self._changed_outside(changes)
        self._changed()

    def _put_on(self, writer: PageWriter, key: str, content: Content) -> None:
        """The first page is small and is written all the time, so it keeps its texts ready."""
        writer.page.put(key, str(content) if writer is self._first else content)

    def _write_lazily(self, writer: PageWriter) -> None:
        timing = self._options.timing
        writer.write_within(timing.removal if _is_cheap(writer.page) else timing.costly_removal)

    def _accepts(self, writer: PageWriter, size: int) -> bool:
        return not writer.refused and writer.page.size + size <= self._options.limits.page_bytes

    def _choose(self, size: int, batch_size: int, *, aside: bool) -> PageWriter | None:
        """A page with room for one key of `size`, which begins a batch of `batch_size`."""
        if not self.listed:
            return None
        may_start_pages = not any(writer.refused for writer in self._writers)
        candidates = [w for w in self._writers if self._accepts(w, size) and (w.page.in_use or may_start_pages)]
        first = self._first if self._first in candidates and not aside else None
        if first and first.page.size + batch_size <= self._options.limits.first_page_bytes:
            return first
        others = [writer for writer in candidates if writer is not self._first]
        smallest = min((w for w in others if w.page.in_use), key=lambda writer: writer.page.size, default=None)
        if smallest and smallest.page.size <= _SMALL_PAGE_BYTES:
            return smallest
        unused = next((writer for writer in others if not writer.page.in_use), None)
        return unused or smallest or first


def _is_cheap(page: Page) -> bool:
    """Whether a write would carry little that is unchanged, in bytes or beside what it changes."""
    return page.size <= max(_CHEAP_WRITE_BYTES, page.stale_bytes)
