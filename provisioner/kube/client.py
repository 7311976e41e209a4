"""One client for every kind of object: generic verbs over a Resource, decoding only the fields of a given type."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import cache
from typing import Any, Generic, NamedTuple, Self, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Raw, Struct

from provisioner import __version__
from provisioner.kube.api.resources import Resource
from provisioner.kube.config import Config
from provisioner.kube.credentials import CredentialError
from provisioner.kube.errors import ApiError, api_error
from provisioner.kube.http import Reply
from provisioner.kube.ratelimit import RateLimiter
from provisioner.kube.transport import JSON, Transport

T = TypeVar("T")
Json = dict[str, Any]
log = logging.getLogger(__name__)

PAGE_SIZE = 500
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_METHODS = {"get": "GET", "list": "GET", "create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE"}
_TRIES = 5
_LENIENT = "?fieldValidation=Ignore"  # Spares the server a search for warnings that nobody would read.
# A healthy watch gets a bookmark each minute.
WATCH_SILENCE_SECONDS = 100.0


class _Status(Struct):
    code: int = 0
    message: str = ""


class _ListMeta(Struct, rename={"version": "resourceVersion", "token": "continue"}):
    version: str = ""
    token: str = ""


class ListPage(Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None


class Write(NamedTuple):
    """A merge patch of the named object, or without a name, an object to create."""

    body: object
    namespace: str
    name: str = ""


class Change(Struct, Generic[T], gc=False):
    type: str
    object: T


def _new_decoder(shape: Any, within: Any = None) -> Callable[[bytes | Raw], Any]:
    return msgspec.json.Decoder(within[shape] if within else shape).decode


_decoder: Callable[..., Callable[[bytes | Raw], Any]] = cache(_new_decoder)


def _enough_for(shape: type, suffix: str) -> str:
    """The server can leave out all but the metadata, and so most of a Node."""
    if getattr(shape, "__struct_fields__", ()) != ("metadata",):
        return JSON
    return f"{JSON};as=PartialObjectMetadata{suffix};g=meta.k8s.io;v=v1,{JSON}"


def _refused(verb: str, resource: Resource, reply: Reply, namespace: str) -> ApiError:
    try:
        detail = _decoder(_Status)(reply.body).message
    except msgspec.DecodeError:
        detail = reply.body[:200].decode(errors="replace").strip()
    return api_error(verb, resource, reply.status, detail, namespace)


def _readable(resource: Resource, raw: Raw, shape: type[T]) -> list[T]:
    try:
        return [_decoder(shape)(raw)]
    except msgspec.ValidationError as error:
        name = _decoder(Json)(raw).get("metadata", {}).get("name")
        log.warning("Skipping %s %s, which cannot be read: %s", resource.kind, name, error)
        return []


class Client:
    """Has its own connections and budget, so work that must not queue behind other work takes its own client.

    A `shape` is a msgspec type, or `Json` for the whole object. `fence` is called just before each write, and
    stops it by raising. A process that takes part in no leader election gives None.
    """

    def __init__(
        self,
        config: Config,
        qps: float = 0,
        burst: int = 1,
        connections: int = 8,
        timeout: float = 65,
        *,
        fence: Callable[[], None] | None = None,
    ) -> None:
        self._fence = fence or (lambda: None)
        self._credentials, self._timeout = config.credentials, timeout
        self._rate_limiter = RateLimiter(qps, burst)
        headers = {"User-Agent": f"csi-provisioner/{__version__}", **config.headers}
        self._transport = Transport(config, headers, connections)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._transport.close()

    async def get(self, resource: Resource, shape: type[T], name: str, namespace: str = "") -> T | None:
        """Reads the live object. None if there is none, or if its kind is not installed."""
        try:
            body = await self._call("get", resource, resource.path(name, namespace), namespace) if name else None
        except ApiError as error:
            if error.status != 404:
                raise
            return None
        return None if body is None else self._decode("get", resource, shape, body)

    async def create(self, resource: Resource, shape: type[T], body: object, namespace: str = "") -> T:
        reply = await self._call("create", resource, resource.path("", namespace) + _LENIENT, namespace, body)
        return self._decode("create", resource, shape, reply)

    async def update(self, resource: Resource, shape: type[T], body: Json) -> T:
        """`body` must be the whole object, with the resourceVersion at which it was read."""
        name, namespace = body["metadata"]["name"], body["metadata"].get("namespace", "")
        reply = await self._call("update", resource, resource.path(name, namespace) + _LENIENT, namespace, body)
        return self._decode("update", resource, shape, reply)

    async def edit(self, resource: Resource, name: str, namespace: str, change: Callable[[Json], bool]) -> bool:
        """Reads the whole object and writes it back if `change` returns True, again after a conflict."""
        for tries_left in reversed(range(_TRIES)):
            whole = await self.get(resource, Json, name, namespace)
            if whole is None or not change(whole):
                break
            try:
                await self.update(resource, Raw, whole)
                return True
            except ApiError as error:
                if error.status not in (404, 409) or not tries_left:
                    raise
        return False

    async def patch(
        self, resource: Resource, name: str, body: object, namespace: str = "", kind: str = MERGE_PATCH
    ) -> None:
        await self._call("patch", resource, resource.path(name, namespace), namespace, body, kind)

    async def delete(self, resource: Resource, name: str, namespace: str = "", **preconditions: str) -> None:
        """An object that is already gone is no error. Preconditions are `uid` and `resourceVersion`."""
        try:
            path = resource.path(name, namespace)
            await self._call("delete", resource, path, namespace, {"preconditions": preconditions})
        except ApiError as error:
            if error.status != 404:
                raise

    async def write_some(
        self, resource: Resource, take: Callable[[int], list[Write]], most: int
    ) -> list[ApiError | None]:
        """Pipelines as many writes as the budget allows just now, at a fraction of the CPU of one call each.

        `take` is told how many that is. Returns what went wrong with each, and repeats none.
        """
        await self._rate_limiter.spend()
        writes = take(1 + self._rate_limiter.spare(most - 1))
        self._rate_limiter.charge(len(writes) - 1)
        replies: list[Reply] = []
        token = silence = ""
        try:
            token = await self._token()
            self._fence()
            requests = [
                self._transport.request(
                    "PATCH" if name else "POST",
                    resource.path(name, namespace),
                    token,
                    msgspec.json.encode(body),
                    MERGE_PATCH if name else JSON,
                )
                for body, namespace, name in writes
            ]
            await self._transport.exchange(requests, replies, self._timeout)
        except (OSError, CredentialError) as error:
            silence = str(error) or "no answer in time"
        if any(reply.status == 401 for reply in replies):
            self._credentials.rejected(token)
        replies += [Reply(0, silence.encode())] * (len(writes) - len(replies))
        return [
            None if 0 < reply.status < 300 else _refused("patch" if name else "create", resource, reply, namespace)
            for (_, namespace, name), reply in zip(writes, replies, strict=True)
        ]

    async def pages(
        self, resource: Resource, shape: type[T], namespace: str = "", query: Mapping[str, str] | None = None
    ) -> AsyncGenerator[tuple[list[T], str]]:
        """Yields each page with the list's version. Status 410 means that the list must be started again."""
        token = ""
        while True:
            asked = urlencode({**(query or {}), "limit": PAGE_SIZE, **({"continue": token} if token else {})})
            target = f"{resource.path('', namespace)}?{asked}"
            body = await self._call("list", resource, target, namespace, media_type=_enough_for(shape, "List"))
            try:
                page = _decoder(shape, ListPage)(body)
                items = page.items or []
            except msgspec.DecodeError:
                page = self._decode("list", resource, ListPage[Raw], body)
                items = [item for raw in page.items or () for item in _readable(resource, raw, shape)]
            version, token = page.metadata.version, page.metadata.token
            del body, page
            yield items, version
            if not token:
                return

    async def list_all(
        self, resource: Resource, shape: type[T], namespace: str = "", query: Mapping[str, str] | None = None
    ) -> list[T]:
        tries = 0
        while True:
            try:
                return [item async for items, _ in self.pages(resource, shape, namespace, query) for item in items]
            except ApiError as error:
                tries += 1
                if error.status != 410 or tries == _TRIES:
                    raise

    async def watch(
        self,
        resource: Resource,
        shape: type[T],
        version: str,
        namespace: str = "",
        query: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[list[Change[T]]]:
        """Yields changes and bookmarks as they arrive, after an empty list that says the watch is open."""
        asked = {"watch": 1, "allowWatchBookmarks": "true", "timeoutSeconds": random.randint(300, 600)}
        target = f"{resource.path('', namespace)}?{urlencode({**(query or {}), **asked, 'resourceVersion': version})}"
        decode, rest = _decoder(shape, Change), b""
        try:
            token = await self._token()
            request = self._transport.request("GET", target, token, media_type=_enough_for(shape, ""))
            async with aclosing(self._transport.stream(request, WATCH_SILENCE_SECONDS)) as pieces:
                async for piece in pieces:
                    if piece.status != 200:
                        if piece.status == 401:
                            self._credentials.rejected(token)
                        raise _refused("watch", resource, piece, namespace)
                    *lines, rest = (rest + piece.body).split(b"\n")
                    changes: list[Change[T]] = []
                    for line in lines:
                        try:
                            change = decode(line)
                        except msgspec.DecodeError:
                            change = None
                        if change and change.type != "ERROR":
                            changes.append(change)
                            continue
                        odd = self._decode("watch", resource, Change[Raw], line)
                        if odd.type == "ERROR":
                            status = self._decode("watch", resource, _Status, bytes(odd.object))
                            raise api_error("watch", resource, status.code, status.message, namespace)
                        changes += [Change(odd.type, item) for item in _readable(resource, odd.object, shape)]
                    yield changes
        except (OSError, CredentialError) as error:
            raise api_error("watch", resource, 0, str(error) or "the connection went silent", namespace) from None

    @staticmethod
    def _decode(verb: str, resource: Resource, shape: type[T], body: bytes) -> T:
        try:
            decoded: T = _decoder(shape)(body)
        except msgspec.DecodeError as error:
            raise api_error(verb, resource, 0, f"the answer cannot be read: {error}") from None
        return decoded

    async def _token(self) -> str:
        await self._credentials.refresh()
        return self._credentials.token

    async def _call(
        self,
        verb: str,
        resource: Resource,
        target: str,
        namespace: str,
        body: object = None,
        media_type: str = JSON,
    ) -> bytes:
        """Repeats only what the server refused unseen or asked to have repeated. Reconciles retry all else."""
        method, data = _METHODS[verb], b"" if body is None else msgspec.json.encode(body)
        for attempt in range(_TRIES):
            await self._rate_limiter.spend()
            replies: list[Reply] = []
            try:
                token = await self._token()
                if data:
                    self._fence()
                request = self._transport.request(method, target, token, data, media_type)
                await self._transport.exchange([request], replies, self._timeout)
            except (OSError, CredentialError) as error:
                raise api_error(verb, resource, 0, str(error) or "no answer in time", namespace) from None
            [reply] = replies
            if reply.status < 300:
                return reply.body
            if reply.status == 401 and not attempt:
                self._credentials.rejected(token)
            elif attempt < _TRIES - 1 and (reply.status == 429 or (reply.status >= 500 and reply.retry_after)):
                await asyncio.sleep(min(int(reply.retry_after), 60) if reply.retry_after.isdecimal() else 1)
            else:
                break
        raise _refused(verb, resource, reply, namespace)
