"""One client for every kind of object: generic verbs over a Resource, decoding only the fields of a given type.

A request waits for the rate limit and then for a connection, and both are shared fairly between kinds of work. A write
then passes the fence, and is sent. It is repeated only if the server refused it unseen or asked for a repeat, so after
a `Rejected` error nothing was stored, and after any other the caller must allow for both outcomes.
"""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Raw
from tenacity import AsyncRetrying, RetryCallState, retry, retry_if_exception_type, retry_if_result, stop_after_attempt

from provisioner.kube.api.resources import Resource
from provisioner.kube.config import Config
from provisioner.kube.credentials import CredentialError
from provisioner.kube.decoding import Change as Change
from provisioner.kube.decoding import ListPage, decode, decode_changes, decode_page, decode_refusal
from provisioner.kube.errors import ApiError, Conflict, Expired, NoAnswer, NotFound, Untrusted
from provisioner.kube.fairness import FairSemaphore
from provisioner.kube.ratelimit import RateLimiter
from provisioner.kube.transport import JSON, Reply, Request, TooLarge, Transport, UntrustedServer, lines_of

T = TypeVar("T")
Json = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
PAGE_SIZE = 500
PAGE_BYTES = 8 << 20
# A watch gets a bookmark each minute, but only where etcd sends progress notifications or the cluster is busy.
WATCH_SILENCE_SECONDS = 100.0
ACCESS_REVIEWS = Resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews")
_VERSION = Resource("v1", "Version", "/version")
# Opened only for shares that hold none, so that slow requests of a few classes or zones cannot hold up the others.
_SPARE_CONNECTIONS = 64
_TRIES = 5
_LONGEST_RETRY_AFTER = 60
_NO_FIELD_VALIDATION = "?fieldValidation=Ignore"  # Spares the server a search for warnings that nobody would read.


def _last_reply(state: RetryCallState) -> Reply:
    assert state.outcome is not None
    reply: Reply = state.outcome.result()
    return reply


def _asks_for_retry(reply: Reply) -> bool:
    return reply.status == 429 or (reply.status >= 500 and bool(reply.retry_after))


def _retry_after_seconds(reply: Reply) -> float:
    return min(int(reply.retry_after), _LONGEST_RETRY_AFTER) if reply.retry_after.isdecimal() else 1


def _write_options(dry_run: bool) -> str:
    return f"{_NO_FIELD_VALIDATION}&dryRun=All" if dry_run else _NO_FIELD_VALIDATION


def _accept_header(shape: type, suffix: str = "") -> str:
    """The server can leave out all but the metadata, and so most of a Node."""
    if getattr(shape, "__struct_fields__", ()) != ("metadata",):
        return JSON
    return f"{JSON};as=PartialObjectMetadata{suffix};g=meta.k8s.io;v=v1,{JSON}"


def _no_answer(verb: str, resource: Resource, cause: Exception, namespace: str) -> ApiError:
    kind = Untrusted if isinstance(cause, UntrustedServer) else NoAnswer
    return kind(verb, resource, 0, str(cause), namespace)


class Client:
    """Has its own connections and rate limit, so work that must not queue behind other work takes its own client.

    A `shape` is a msgspec type, or `Json` for the whole object. `fence` is called just before each write, and stops it
    by raising.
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
        page_size: int = PAGE_SIZE,
        page_bytes: int = PAGE_BYTES,
        watch_silence: float = WATCH_SILENCE_SECONDS,
        transport: Transport | None = None,
    ) -> None:
        self._credentials = config.credentials
        self.fence = fence
        self._page_size = page_size
        self._page_bytes = page_bytes
        self._rate_limiter = RateLimiter(qps, burst)
        self._connections = FairSemaphore(connections + _SPARE_CONNECTIONS, reserved=_SPARE_CONNECTIONS)
        self._transport = transport or Transport(config, timeout, watch_silence)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()

    async def ping(self) -> None:
        """Asks for the server's version, which any user may read."""
        await self._call("get", _VERSION, "", Request("GET", "/version"))

    async def get(self, resource: Resource, shape: type[T], name: str, namespace: str = "") -> T | None:
        """Reads the live object. None if there is none, or if its kind is not installed."""
        if not name:
            return None
        try:
            body = await self._call("get", resource, namespace, Request("GET", resource.path(name, namespace)))
        except NotFound:
            return None
        return decode("get", resource, shape, body)

    async def create(
        self, resource: Resource, shape: type[T], body: object, namespace: str = "", *, dry_run: bool = False
    ) -> T:
        """With `dry_run`, the server judges the object and stores nothing."""
        target = resource.path("", namespace) + _write_options(dry_run)
        reply = await self._call("create", resource, namespace, Request("POST", target, msgspec.json.encode(body)))
        return decode("create", resource, shape, reply)

    async def update(self, resource: Resource, shape: type[T], body: Json, *, dry_run: bool = False) -> T:
        """`body` must be the whole object, with the resourceVersion at which it was read."""
        namespace = body["metadata"].get("namespace", "")
        target = resource.path(body["metadata"]["name"], namespace) + _write_options(dry_run)
        reply = await self._call("update", resource, namespace, Request("PUT", target, msgspec.json.encode(body)))
        return decode("update", resource, shape, reply)

    @retry(retry=retry_if_exception_type((Conflict, NotFound)), stop=stop_after_attempt(_TRIES), reraise=True)
    async def edit(self, resource: Resource, name: str, namespace: str, change: Callable[[Json], bool]) -> bool:
        """Reads the whole object and writes it back if `change` returns True, again after a conflict."""
        whole = await self.get(resource, Json, name, namespace)
        if whole is None or not change(whole):
            return False
        await self.update(resource, Raw, whole)
        return True

    async def patch(
        self, resource: Resource, name: str, body: object, namespace: str = "", kind: str = MERGE_PATCH
    ) -> None:
        target = resource.path(name, namespace) + _NO_FIELD_VALIDATION
        request = Request("PATCH", target, msgspec.json.encode(body), content_type=kind)
        await self._call("patch", resource, namespace, request)

    async def delete(
        self, resource: Resource, name: str, namespace: str = "", *, dry_run: bool = False, **preconditions: str
    ) -> None:
        """An object that is already gone is no error. Preconditions are `uid` and `resourceVersion`."""
        options = msgspec.json.encode({"preconditions": preconditions, "dryRun": ["All"] if dry_run else []})
        with suppress(NotFound):
            await self._call("delete", resource, namespace, Request("DELETE", resource.path(name, namespace), options))

    async def pages(
        self, resource: Resource, shape: type[T], namespace: str = "", query: Mapping[str, str] | None = None
    ) -> AsyncGenerator[tuple[list[T], str]]:
        """Yields each page with the list's version. `Expired` means that the list must be started again.

        A page that would take too much memory is asked for again with fewer objects.
        """
        parameters = dict(query or {})
        limit = int(parameters.pop("limit", self._page_size))
        while True:
            try:
                page = await self._page(resource, shape, namespace, parameters, limit)
            except TooLarge:
                limit = max(1, limit // 4)
                parameters.pop("resourceVersion", None)  # The watch cache may ignore the limit.
                parameters.pop("resourceVersionMatch", None)
                continue
            yield page.items or [], page.metadata.version
            if not page.metadata.token:
                return
            # The token stands for the version, and the server refuses to be given both.
            parameters = {name: value for name, value in parameters.items() if not name.startswith("resourceVersion")}
            parameters["continue"] = page.metadata.token

    async def _page(
        self, resource: Resource, shape: type[T], namespace: str, parameters: Mapping[str, str], limit: int
    ) -> ListPage[T]:
        target = f"{resource.path('', namespace)}?{urlencode({**parameters, 'limit': limit})}"
        most_bytes = self._page_bytes if limit > 1 else None
        request = Request("GET", target, accept=_accept_header(shape, "List"), most_bytes=most_bytes)
        return decode_page(resource, shape, await self._call("list", resource, namespace, request))

    async def list_all(
        self, resource: Resource, shape: type[T], namespace: str = "", query: Mapping[str, str] | None = None
    ) -> list[T]:
        @retry(retry=retry_if_exception_type(Expired), stop=stop_after_attempt(_TRIES), reraise=True)
        async def from_the_start() -> list[T]:
            return [item async for items, _ in self.pages(resource, shape, namespace, query) for item in items]

        return await from_the_start()

    async def watch(
        self,
        resource: Resource,
        shape: type[T],
        version: str,
        namespace: str = "",
        query: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[list[Change[T]]]:
        """Yields changes and bookmarks as they arrive, after an empty list that says the watch is open.

        An open watch that goes silent ends without an error: only opening another tells a dead one from an idle one.
        """
        parameters = {
            "timeoutSeconds": random.randint(300, 600),
            **(query or {}),
            "watch": 1,
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
        }
        request = Request(
            "GET", f"{resource.path('', namespace)}?{urlencode(parameters)}", accept=_accept_header(shape)
        )
        try:
            authorization = await self._credentials.authorization()
            async with self._transport.stream(request, authorization) as response:
                if response.status == 401:
                    self._credentials.rejected(authorization)
                if response.status != 200:
                    raise decode_refusal("watch", resource, response.status, await response.read(), namespace)
                yield []
                async for lines in lines_of(response):
                    yield decode_changes(resource, shape, lines, namespace)
        except (ConnectionError, CredentialError) as error:
            raise _no_answer("watch", resource, error, namespace) from None

    async def _call(self, verb: str, resource: Resource, namespace: str, request: Request) -> bytes:
        try:
            reply = await self._exchange(request)
            if reply.status == 401:  # The token is read again for this second try.
                reply = await self._exchange(request)
            if _asks_for_retry(reply):
                reply = await self._retry(request, reply)
        except (ConnectionError, CredentialError) as error:
            raise _no_answer(verb, resource, error, namespace) from None
        if reply.status >= 300:
            raise decode_refusal(verb, resource, reply.status, reply.body, namespace)
        return reply.body

    async def _retry(self, request: Request, first_reply: Reply) -> Reply:
        await asyncio.sleep(_retry_after_seconds(first_reply))
        retrying = AsyncRetrying(
            retry=retry_if_result(_asks_for_retry),
            wait=lambda state: _retry_after_seconds(_last_reply(state)),
            stop=stop_after_attempt(_TRIES - 1),
            retry_error_callback=_last_reply,
        )
        reply: Reply = await retrying(self._exchange, request)
        return reply

    async def _exchange(self, request: Request) -> Reply:
        await self._rate_limiter.spend()
        async with self._connections.slot():
            authorization = await self._credentials.authorization()
            if request.method != "GET":
                self._before_write(request)
            reply = await self._transport.exchange(request, authorization)
        if reply.status == 401:
            self._credentials.rejected(authorization)
        return reply

    def _before_write(self, request: Request) -> None:
        if self.fence:
            self.fence()


class ReadOnlyClient(Client):
    """A client that can read, and ask what it is allowed to do. Any other request raises before it is sent."""

    def _before_write(self, request: Request) -> None:
        # An access review is a question in the form of a POST. The server stores nothing of it.
        if request.target != ACCESS_REVIEWS.path() + _NO_FIELD_VALIDATION:
            raise RuntimeError(f"{request.method} {request.target} cannot be sent by a read-only client")
