"""A local copy of one kind of object, kept current by list and watch.

The copy may lag, but it never goes back in time. A list is never older than the request for it, so once `synced` is
set, the copy shows everything that happened before the informer started.
Recovery and deletion rest on that. A copy on which they do not rest can give it up with `may_start_stale`.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing
from http import HTTPStatus
from typing import Generic, Protocol, TypeVar

from provisioner.kube.api.resources import Resource
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError, Expired, NoAnswer, ServerError, TooManyRequests, Unauthorized
from provisioner.kube.ratelimit import backoff

log = logging.getLogger(__name__)


class _Meta(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def resource_version(self) -> str: ...


class _Object(Protocol):
    @property
    def metadata(self) -> _Meta: ...


T = TypeVar("T", bound=_Object)
S = TypeVar("S")
_STEP = 500  # Changes applied between two turns of the event loop.
_HEALTHY_SECONDS = 30  # A watch that lasts this long resets the back-off.
_SHORTEST_WATCH_SECONDS = 1
_SERVER_DOWN_SECONDS = 5  # A server that is down costs nothing to ask, and claims wait for as long as we stay away.
# Any version will do. The usual "0" would make the cache ignore the limit, and send all objects in one reply.
_FROM_THE_CACHE = {"resourceVersion": "1", "resourceVersionMatch": "NotOlderThan"}


def key_of(name: str, namespace: str = "") -> str:
    return f"{namespace}/{name}" if namespace else name


def _incarnation(meta: _Meta) -> int:
    """Stands for the UID, in a third of its size."""
    return hash(meta.uid) % 2**60


def _can_resume(error: ApiError) -> bool:
    """A server whose cache is behind our version, as after a restore of etcd, answers with a gateway timeout."""
    if isinstance(error, ServerError):
        return error.status < HTTPStatus.GATEWAY_TIMEOUT
    return isinstance(error, NoAnswer | Unauthorized | TooManyRequests)


class Informer(Generic[T, S]):
    """Objects are decoded as `shape` and trimmed on entry: `items` holds what `trim` returns, unless that is None.

    Listeners get (key, old, new) only when the trimmed value changes. The same name with a new UID is a deletion
    and then an addition.

    With `may_start_stale`, the first list comes from the API server's cache, which may lag as any watch does. Where the
    server would otherwise read 5,000 nodes from etcd, that saves a tenth of the sidecar's start.
    """

    def __init__(
        self,
        client: Client,
        resource: Resource,
        shape: type[T],
        trim: Callable[[T], S | None],
        namespace: str = "",
        query: Mapping[str, str] | None = None,
        *,
        may_start_stale: bool = False,
    ) -> None:
        self.resource = resource
        self.items: dict[str, S] = {}
        self.listeners: list[Callable[[str, S | None, S | None], None]] = []
        self.synced = asyncio.Event()
        self.whole = asyncio.Event()  # Clear while a list is applied, when the copy is part old and part new.
        self.trouble: ApiError | None = None
        self._client = client
        self._shape = shape
        self._trim = trim
        self._namespace = namespace
        self._query = query or {}
        self._first_list_query = _FROM_THE_CACHE if may_start_stale else {}
        self._incarnations: dict[str, int] = {}
        self.version = ""  # The last resourceVersion that was seen. Empty while the next step is a list.

    async def run(self) -> None:
        clock = asyncio.get_running_loop().time
        delays = backoff()
        while True:
            began = clock()
            await self._list_and_watch()
            lasted = clock() - began
            if lasted > _HEALTHY_SECONDS:
                delays = backoff()
            if isinstance(self.trouble, NoAnswer):
                await asyncio.sleep(min(next(delays), _SERVER_DOWN_SECONDS))
            elif self.trouble or lasted < _SHORTEST_WATCH_SECONDS:
                await asyncio.sleep(next(delays))

    async def _list_and_watch(self) -> None:
        """A watch that ends without an error, after its time or after a silence, is opened again without a word."""
        try:
            if not self.version:
                await self._list()
            await self._watch()
        except ApiError as error:
            if not _can_resume(error):
                self.version = ""
            self.trouble = error
            log.log(logging.INFO if isinstance(error, Expired) else logging.WARNING, "%s", error)

    async def _list(self) -> None:
        """Builds the new list aside, so that a failure half-way changes nothing."""
        listed: dict[str, tuple[int, S | None]] = {}
        version = ""
        query = {**self._query, **self._first_list_query}
        self._first_list_query = {}
        async for objects, page_version in self._client.pages(self.resource, self._shape, self._namespace, query):
            version = page_version
            listed.update(self._kept(objects))
            objects.clear()
        gone: list[tuple[str, tuple[int, S | None]]] = [(key, (0, None)) for key in self.items if key not in listed]
        self.whole.clear()
        for count, (key, (incarnation, value)) in enumerate((*gone, *listed.items()), 1):
            self._put(key, incarnation, value)
            if count % _STEP == 0:
                await asyncio.sleep(0)
        self.version = version
        self.trouble = None
        self.whole.set()
        self.synced.set()

    def _kept(self, objects: list[T]) -> Iterator[tuple[str, tuple[int, S]]]:
        for found in objects:
            value = self._trimmed(found)
            if value is not None:
                key = key_of(found.metadata.name, found.metadata.namespace)
                known = self.items.get(key)
                # The copy that we already have is used again, so that a second list does not double the memory.
                yield key, (_incarnation(found.metadata), known if known is not None and known == value else value)

    async def _watch(self) -> None:
        watch = self._client.watch(self.resource, self._shape, self.version, self._namespace, self._query)
        async with aclosing(watch):
            async for changes in watch:
                self.trouble = None
                for change in changes:
                    meta = change.object.metadata
                    if change.type != "BOOKMARK":
                        value = None if change.type == "DELETED" else self._trimmed(change.object)
                        self._put(key_of(meta.name, meta.namespace), _incarnation(meta), value)
                    self.version = meta.resource_version

    def _trimmed(self, found: T) -> S | None:
        try:
            return self._trim(found)
        except Exception:
            log.exception("Skipping %s %s", self.resource.kind, found.metadata.name)
            return None

    def _put(self, key: str, incarnation: int, new: S | None) -> None:
        if new is not None and self._incarnations.get(key, incarnation) != incarnation:
            self._put(key, 0, None)
        old = self.items.get(key)
        if old == new:
            return
        if new is None:
            del self.items[key], self._incarnations[key]
        else:
            self.items[key] = new
            self._incarnations[key] = incarnation
        for listener in self.listeners:
            try:
                listener(key, old, new)
            except Exception:
                log.exception("Cannot follow a change of %s %s", self.resource.kind, key)
