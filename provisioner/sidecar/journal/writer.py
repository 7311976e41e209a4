"""Keeps one page's Lease equal to what the page should hold, and finds out when the cluster refuses that.

One write is in flight at a time, and it carries every change that has waited. A write names the version that it
replaces. After a conflict the Lease is read again and leadership is confirmed before our changes are laid over it, so
a former leader can never overwrite its successor.

A page that the cluster refuses takes no additions. Its writer keeps trying, and so notices when the refusal ends.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from msgspec import Struct

from provisioner import metrics
from provisioner.kube.api.resources import LEASES
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError, Conflict, NotFound, WebhookFailed
from provisioner.kube.ratelimit import backoff
from provisioner.sidecar.journal.format import PAGE_UID, WRITER, page_labels
from provisioner.sidecar.journal.options import JournalOptions
from provisioner.sidecar.journal.page import Page, journal_annotations

log = logging.getLogger(__name__)
_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_WHILE_CLAIMS_WAIT = 2
_LONGEST_TURN_SECONDS = 2
_RECENT_REFUSAL_SECONDS = 600


class WriteHistory(Struct):
    """What the writers of one journal have learnt about the cluster."""

    updated: bool = False
    refused_at: float = float("-inf")


class PageWriter:
    """`turns` limits how many writers send at once. `reread` merges the live Lease into the page.

    `changed` is called after each write, whatever its outcome.
    """

    def __init__(
        self,
        page: Page,
        client: Client,
        options: JournalOptions,
        history: WriteHistory,
        turns: asyncio.Semaphore,
        reread: Callable[[Page], Awaitable[None]],
        changed: Callable[[], None],
    ) -> None:
        self.page = page
        self.busy = False
        self.error: ApiError | None = None  # Why the latest write failed.
        self.refused = False
        self.claimed = False  # Whether we have written the Lease, which makes a former leader's writes fail.
        self._client = client
        self._options = options
        self._history = history
        self._turns = turns
        self._reread = reread
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._timer_due = 0.0  # uvloop's handle of a timer that is already due cannot tell this.
        self._failing_since = 0.0
        self._writes = 0

    def write_now(self) -> None:
        self._due.set()

    def write_within(self, seconds: float) -> None:
        due = self._loop.time() + seconds
        if self._timer is None or due < self._timer_due:
            self._cancel_timer()
            self._timer = self._loop.call_at(due, self._due.set)
            self._timer_due = due

    async def run(self) -> None:
        while True:
            await self._due.wait()
            delays = backoff(_FIRST_DELAY_SECONDS, self._options.timing.refresh)
            while not await self._try_to_write():
                delay = next(delays)
                await asyncio.sleep(delay if self.refused else min(delay, _LONGEST_DELAY_WHILE_CLAIMS_WAIT))

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def _try_to_write(self) -> bool:
        self._due.clear()
        self._cancel_timer()
        if self.claimed and not self.page.differs and not self.error:
            return True
        self.busy = True
        began = self._loop.time()
        try:
            await self._write_in_turn()
        except ApiError as error:
            await self._note_failure(error, began)
            return False
        finally:
            self.busy = False
            self._changed()
        return True

    async def _write_in_turn(self) -> None:
        """A write that hangs loses its turn and goes on, or claims would wait for one page's timeout after another."""
        await self._turns.acquire()
        with ExitStack() as turn:
            turn.callback(self._turns.release)
            timer = self._loop.call_later(_LONGEST_TURN_SECONDS, turn.close)
            turn.callback(timer.cancel)
            await self._write()

    async def _write(self) -> None:
        page = self.page
        existed = page.lease is not None
        earlier_doubts = set(page.in_doubt)
        # A page is created empty, so that every write with entries in it can name the page's own UID.
        annotations = page.begin_write() if existed else {}
        try:
            lease = await self._send(annotations)
        except ApiError as error:
            if isinstance(error, Conflict) or (isinstance(error, NotFound) and existed):
                return await self._resolve_conflict(error)
            if not error.transient:
                page.in_doubt = earlier_doubts
            raise
        page.end_write(lease)
        self._check_intact(lease, annotations)
        self._history.updated |= existed
        if self.refused:
            log.info("The journal's page %s can be written again", page.name)
        if not existed and page.differs:
            return await self._write()
        self.claimed = True
        self.refused = False
        self.error = None
        return None

    def _check_intact(self, lease: Json, written: dict[str, str]) -> None:
        """A later run finds a page by its labels, so one that has lost them is of no more use than an empty one."""
        options, metadata = self._options, lease["metadata"]
        has_labels = page_labels(options.driver, options.node).items() <= metadata.get("labels", {}).items()
        annotations = metadata.get("annotations", {})
        if not has_labels or WRITER not in annotations or journal_annotations(annotations) != written:
            detail = f"an admission policy has changed the labels or annotations of {self.page.name}"
            raise ApiError("update", LEASES, 0, detail, options.namespace)

    async def _resolve_conflict(self, conflict: ApiError) -> None:
        version = self.page.version
        await self._reread(self.page)
        if self.page.version == version:
            raise conflict
        self.claimed = False
        self.write_now()

    async def _send(self, annotations: dict[str, str]) -> Json:
        page, options = self.page, self._options
        old = page.lease or {"metadata": {"name": page.name, "namespace": options.namespace}}
        others = old["metadata"].get("annotations", {})
        # The count makes each write a change. A write that changed nothing would keep the Lease's version, and an
        # earlier write that was never answered could then still be carried out.
        self._writes += 1
        metadata = old["metadata"] | {
            "labels": {
                **old["metadata"].get("labels", {}),
                **options.labels,
                **page_labels(options.driver, options.node),
            },
            "annotations": {**others, **annotations, WRITER: f"{options.identity}/{self._writes}"},
        }
        metrics.JOURNAL_WRITES.inc()
        if page.lease is None:
            return await self._client.create(LEASES, Json, old | {"metadata": metadata}, options.namespace)
        metadata["annotations"][PAGE_UID] = metadata["uid"]
        # One empty entry ends the server's tracking of who set which annotation, which would grow every write.
        return await self._client.update(LEASES, Json, old | {"metadata": metadata | {"managedFields": [{}]}})

    async def _note_failure(self, error: ApiError, began: float) -> None:
        if self.error is None:
            self._failing_since = began
        self.error = error
        if error.transient and not self.refused and not await self._server_answers():
            self._failing_since = self._loop.time()
        if not self.refused and self._is_lasting(error):
            self.refused = True
            self._history.refused_at = self._loop.time()
            log.warning("The cluster refuses the journal's page %s. %s", self.page.name, error)
        if self.refused:
            self.page.drop_additions()
        else:
            log.warning("Cannot write the journal's page %s, and will try again. %s", self.page.name, error)

    def _is_lasting(self, error: ApiError) -> bool:
        now = self._loop.time()
        timing = self._options.timing
        if error.transient and not isinstance(error, WebhookFailed):
            return now - self._failing_since >= timing.failure
        # Only the loss of a permission that has worked is doubted, and not again and again.
        surprising = self._history.updated and now - self._history.refused_at > _RECENT_REFUSAL_SECONDS
        return not (surprising and self.page.lease) or now - self._failing_since >= timing.refusal

    async def _server_answers(self) -> bool:
        """While the whole API server is down, no PV could be written either, so claims lose nothing by waiting."""
        try:
            await self._client.get(LEASES, Json, self.page.name, self._options.namespace)
        except ApiError as error:
            return not error.transient
        return True
