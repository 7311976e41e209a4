"""What is true of PVs and VolumeAttachments now. A watch can be minutes late without a sign, so a cache is no evidence.

Versions cannot show that a cache is current: a list carries the version of the whole cluster, which the watch of a
quiet kind never reaches. But a watch delivers changes in order. So we write a nonce on the PV that is to be
deleted, and once the cache shows that nonce, it shows every PV that was written before. If the nonce cannot be written,
or does not arrive soon, the PVs are listed. We may not write VolumeAttachments, so those are always listed.

Each nonce and each list serves all the deletions that were due when it began, and their rate is limited.
"""

import asyncio
import logging
import math
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from provisioner.kube.api.resources import ATTACHMENTS, VOLUMES, Resource
from provisioner.kube.api.types import Attachment, Volume
from provisioner.kube.client import PAGE_SIZE, Client
from provisioner.kube.errors import ApiError
from provisioner.kube.informer import Informer
from provisioner.kube.ratelimit import RateLimiter
from provisioner.shared_listing import SharedListing
from provisioner.volumes.index import AttachmentIndex, Blocker, VolumeIndex, attached
from provisioner.volumes.records import WATCH_NONCE, VolumeRecord, record_of

log = logging.getLogger(__name__)
T = TypeVar("T", Volume, Attachment)
S = TypeVar("S")
_NONCE_WRITTEN_SECONDS = 10  # Every deletion waits for this write, which a webhook may hold up for one PV.
_NONCE_ARRIVES_SECONDS = 2
_VOLUMES_LIFETIME_SECONDS = 1
# No pod can use a Released PV, so a VolumeAttachment that is newer than its release is all but impossible.
_ATTACHMENTS_LIFETIME_SECONDS = 10
_REQUESTS_PER_SECOND = 2
_BURST = 20


class _Pace:
    """Each page of a list counts as a request, so a large cluster is listed less often."""

    def __init__(self) -> None:
        self._limiter = RateLimiter(_REQUESTS_PER_SECOND, _BURST)
        self.objects_listed = 0

    async def pause(self) -> None:
        requests = 1 + self.objects_listed // PAGE_SIZE
        self.objects_listed = 0
        for _ in range(requests):
            await self._limiter.spend()


class _RecentAnswer(Generic[S]):
    """An answer shows all that happened before it was asked for. It is of use for `lifetime` seconds from then."""

    def __init__(self, lifetime: float, pace: _Pace) -> None:
        self._lifetime = lifetime
        self._pace = pace
        self._asking = SharedListing[S](lambda _: self._ask_now())
        self._ask: Callable[[], Awaitable[S]]
        self._asked_at = -math.inf
        self._answer: S | None = None

    async def after(self, moment: float, ask: Callable[[], Awaitable[S]]) -> S:
        """An answer that was asked for at `moment` or later. One `ask` serves all who wait together."""
        moment = max(moment, asyncio.get_running_loop().time() - self._lifetime)
        while self._answer is None or self._asked_at < moment:
            self._ask = ask
            await self._asking.find(lambda _: True, needs_all_pages=True)
        return self._answer

    async def _ask_now(self) -> S:
        await self._pace.pause()
        loop = asyncio.get_running_loop()
        asked_at = loop.time()
        self._answer = answer = await self._ask()
        self._asked_at = asked_at
        loop.call_later(self._lifetime, self._forget, asked_at)
        return answer

    def _forget(self, asked_at: float) -> None:
        """An answer can be as large as a cache."""
        if self._asked_at == asked_at:
            self._answer = None


class Evidence:
    """Both methods raise ApiError. `trim` is the one with which the cache `volumes` is filled."""

    def __init__(
        self,
        client: Client,
        driver: str,
        volumes: Informer[Volume, VolumeRecord],
        trim: Callable[[Volume], VolumeRecord | None],
        cached: VolumeIndex,
        *,
        driver_attaches: bool,
    ) -> None:
        self._client = client
        self._driver = driver
        self._volumes = volumes
        self._trim = trim
        self._cached = cached
        self._driver_attaches = driver_attaches
        self._volumes_pace = _Pace()
        self._attachments_pace = _Pace()
        self._our_volumes = _RecentAnswer[VolumeIndex](_VOLUMES_LIFETIME_SECONDS, self._volumes_pace)
        self._all_volumes = _RecentAnswer[VolumeIndex](_VOLUMES_LIFETIME_SECONDS, self._volumes_pace)
        self._attachments = _RecentAnswer[AttachmentIndex](_ATTACHMENTS_LIFETIME_SECONDS, self._attachments_pace)

    async def deletion_blocker(self, name: str, handle: str, since: float) -> Blocker | None:
        """Knows of all that happened before `since`, on the loop's clock. The cache alone is enough to say no."""
        if blocker := self._cached.deletion_blocker(name, handle):
            return blocker
        attachments = await self._attachments.after(since, self._list_attachments) if self._driver_attaches else None
        volumes = await self._our_volumes.after(since, partial(self._current_volumes, name))
        return volumes.deletion_blocker(name, handle, attachments)

    async def volumes_of_disk(self, handle: str) -> dict[str, VolumeRecord]:
        """For a disk that has no PV to carry a nonce. It lists the PVs, in per-node mode those of all nodes."""
        now = asyncio.get_running_loop().time()
        list_all = partial(self._list_volumes, partial(record_of, driver=self._driver))
        volumes = await self._all_volumes.after(now, list_all)
        return {name: volumes.records[name] for name in volumes.volumes_of_disk(handle)}

    async def _current_volumes(self, name: str) -> VolumeIndex:
        try:
            await self._send_nonce_through_watch(name)
        except TimeoutError:
            log.info("Listing the PVs before a deletion, because a write to one did not show in their watch in time")
        except ApiError as error:
            log.info("Listing the PVs before a deletion, because %s cannot be annotated. %s", name, error)
        else:
            return self._cached
        return await self._list_volumes(self._trim)

    async def _send_nonce_through_watch(self, name: str) -> None:
        nonce = str(uuid.uuid4())
        arrived = asyncio.Event()

        def look_for_nonce(_name: str, _old: VolumeRecord | None, new: VolumeRecord | None) -> None:
            if new and new.watch_nonce == nonce:
                arrived.set()

        self._volumes.listeners.append(look_for_nonce)
        try:
            async with asyncio.timeout(_NONCE_WRITTEN_SECONDS):
                await self._client.patch(VOLUMES, name, {"metadata": {"annotations": {WATCH_NONCE: nonce}}})
            async with asyncio.timeout(_NONCE_ARRIVES_SECONDS):
                await arrived.wait()
                await self._volumes.whole.wait()  # The nonce may have come with a list that is only half applied.
        finally:
            self._volumes.listeners.remove(look_for_nonce)

    async def _list_volumes(self, trim: Callable[[Volume], VolumeRecord | None]) -> VolumeIndex:
        records = await self._list(VOLUMES, Volume, trim, self._volumes_pace)
        return VolumeIndex(self._driver, records, self._cached.attachments)

    async def _list_attachments(self) -> AttachmentIndex:
        return AttachmentIndex(await self._list(ATTACHMENTS, Attachment, attached, self._attachments_pace))

    async def _list(
        self, resource: Resource, shape: type[T], trim: Callable[[T], S | None], pace: _Pace
    ) -> dict[str, S]:
        kept: dict[str, S] = {}
        async for objects, _ in self._client.pages(resource, shape):
            pace.objects_listed += len(objects)
            kept |= {found.metadata.name: value for found in objects if (value := trim(found))}
        return kept
