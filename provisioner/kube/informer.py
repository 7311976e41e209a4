"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Generic, Protocol, TypeVar

from provisioner.kube.api.resources import Resource
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError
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


def key_of(name: str, namespace: str = "") -> str:
    return f"{namespace}/{name}" if namespace else name


class Informer(Generic[T, S]):
    """Objects are decoded as `shape` and trimmed on entry: `items` holds what `trim` returns, unless that is None.

    Listeners get (key, old, new) only when the trimmed value changes. The same name with a new UID is a deletion
    and then an addition.
    """

    def __init__(
        self,
        client: Client,
        resource: Resource,
        shape: type[T],
        trim: Callable[[T], S | None],
        namespace: str = "",
        query: Mapping[str, str] | None = None,
    ) -> None:
        self.resource = resource
        self.items: dict[str, S] = {}
        self.listeners: list[Callable[[str, S | None, S | None], None]] = []
        self.synced = asyncio.Event()
        self.trouble: ApiError | None = None
        self._client, self._shape, self._trim, self._namespace, self._query = client, shape, trim, namespace, query
        self._incarnations: dict[str, int] = {}  # Hashes of UIDs: a third of their size.
        self._version = ""

    async def run(self) -> None:
        delays = backoff()
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._watch()
            except ApiError as error:
                # A watch resumes where it stopped, unless the server cannot or will not serve it from there.
                if error.status not in (0, 401, 429, 500, 502, 503):
                    self._version = ""
                self.trouble = error
                log.log(logging.INFO if error.status == 410 else logging.WARNING, "%s", error)
            lasted = time.monotonic() - began
            if lasted > 30:
                delays = backoff()
            if self.trouble or lasted < 1:
                delay = next(delays)
                # A server that is down costs nothing to ask, and claims wait for as long as we stay away.
                await asyncio.sleep(min(delay, 5) if self.trouble and self.trouble.status == 0 else delay)

    async def _list(self) -> None:
        """Builds the new list aside, so that a failure half-way changes nothing."""
        listed: dict[str, tuple[int, S]] = {}
        version = ""
        async for objects, version in self._client.pages(self.resource, self._shape, self._namespace, self._query):  # noqa: B007
            for found in objects:
                meta = found.metadata
                if (value := self._trimmed(found)) is not None:
                    key = key_of(meta.name, meta.namespace)
                    known = self.items.get(key)
                    listed[key] = hash(meta.uid), known if known is not None and known == value else value
            objects.clear()
        gone: list[tuple[str, tuple[int, S | None]]] = [(key, (0, None)) for key in self.items.keys() - listed.keys()]
        for count, (key, (incarnation, kept)) in enumerate((*gone, *listed.items()), 1):
            self._put(key, incarnation, kept)
            if count % _STEP == 0:
                await asyncio.sleep(0)
        self._version, self.trouble = version, None
        self.synced.set()

    async def _watch(self) -> None:
        watch = self._client.watch(self.resource, self._shape, self._version, self._namespace, self._query)
        async with aclosing(watch):
            async for changes in watch:
                self.trouble = None
                for change in changes:
                    meta = change.object.metadata
                    if change.type != "BOOKMARK":
                        value = None if change.type == "DELETED" else self._trimmed(change.object)
                        self._put(key_of(meta.name, meta.namespace), hash(meta.uid), value)
                    self._version = meta.resource_version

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
            self.items[key], self._incarnations[key] = new, incarnation
        for listener in self.listeners:
            try:
                listener(key, old, new)
            except Exception:
                log.exception("Cannot follow a change of %s %s", self.resource.kind, key)
