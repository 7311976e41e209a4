"""The store behind the API server's URLs, in the place of the client's HTTP transport. The client itself is real."""

import asyncio
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec

from provisioner.kube.client import STRATEGIC_PATCH, Client
from provisioner.kube.config import Config
from provisioner.kube.transport import Reply
from tests.simulation.store import Refused

encode = msgspec.json.encode
_SHORT_WATCH_SECONDS = 10  # Only such a watch ends by itself, with a bookmark two seconds before.


class Address(NamedTuple):
    plural: str
    name: str
    namespace: str
    query: dict


@lru_cache(maxsize=1024)
def address_of(target):
    path, _, query = target.partition("?")
    steps = [unquote(step) for step in path.split("/")]
    steps = steps[3:] if steps[1] == "api" else steps[4:]
    namespace = ""
    if steps[0] == "namespaces" and len(steps) > 2:
        _, namespace, *steps = steps
    return Address(steps[0], "".join(steps[1:]), namespace, dict(parse_qsl(query)))


def selected(obj, address):
    """Label selectors may have only `key=value` and `key`, and field selectors only `path=value`."""
    if obj is None:
        return False
    meta = obj["metadata"]
    labels = meta.get("labels", {})
    return (
        address.namespace in ("", meta.get("namespace"))
        and all(
            labels.get(key) == value if equals else key in labels for key, equals, value in _terms(address, "label")
        )
        and all(_field(obj, path) == value for path, _, value in _terms(address, "field"))
    )


def _terms(address, kind):
    return [term.partition("=") for term in address.query.get(f"{kind}Selector", "").split(",") if term]


def _field(obj, path):
    for step in path.split("."):
        obj = obj.get(step, {})
    return obj or ""


def answer(store, request):
    try:
        return Reply(200, encode(_serve(store, request)))
    except Refused as refusal:
        return Reply(refusal.code, encode(refusal.status))


def _serve(store, request):
    if request.target == "/version":
        return {}
    address = address_of(request.target)
    plural, name, namespace, query = address
    body = msgspec.json.decode(request.body) if request.body else None
    match request.method:
        case "GET" if name:
            return store.get(plural, name, namespace)
        case "GET":
            return _page(store, address)
        case "POST":
            return store.create(plural, body, namespace, dry_run="dryRun" in query)
        case "PUT":
            return store.update(plural, body, namespace, dry_run="dryRun" in query)
        case "PATCH":
            return store.patch(plural, name, body, namespace, strategic=request.content_type == STRATEGIC_PATCH)
        case "DELETE":
            return store.delete(plural, name, namespace, body.get("preconditions"))
    raise NotImplementedError(request.method)


def _page(store, address):
    """Each page shows the objects as they were when the first was asked for."""
    if token := address.query.get("continue"):
        version, items = store.unfinished_lists[int(token)]
    else:
        version, items = store.version, [obj for obj in store.all(address.plural) if selected(obj, address)]
    limit = int(address.query.get("limit", len(items)))
    metadata = {"resourceVersion": str(version)}
    if items[limit:]:
        metadata["continue"] = str(len(store.unfinished_lists))
        store.unfinished_lists.append((version, items[limit:]))
    return {"metadata": metadata, "items": items[:limit]}


class Watch:
    """Has the parts of aiohttp's response that the client reads. `lag` is awaited before each delivery."""

    status = 200

    def __init__(self, store, address, lag):
        self.content = self
        self._store = store
        self._address = address
        self._lag = lag
        self._lines = []
        self._wake = asyncio.Event()
        self._ended = False
        since = int(address.query["resourceVersion"])
        if since < store.compacted:
            self._send("ERROR", Refused(410, "too old resource version").status)
        for change in store.history[address.plural]:
            if change.version > since:
                self._changed(change)
        store.watchers[address.plural].append(self._changed)
        if (seconds := int(address.query["timeoutSeconds"])) <= _SHORT_WATCH_SECONDS:
            asyncio.get_running_loop().call_later(seconds - 2, self._send_bookmark)
            asyncio.get_running_loop().call_later(seconds, self.close)

    def close(self):
        """What was not yet delivered is lost."""
        if not self._ended:
            self._ended = True
            self._store.watchers[self._address.plural].remove(self._changed)
            self._wake.set()

    async def iter_any(self):
        while True:
            await self._wake.wait()
            await self._lag(self._address.plural)
            if self._ended:
                return
            self._wake.clear()
            lines, self._lines = self._lines, []
            yield b"".join(lines)

    def _changed(self, change):
        was_selected = selected(change.old, self._address)
        if selected(change.new, self._address):
            self._send("MODIFIED" if was_selected else "ADDED", change.new)
        elif was_selected:
            meta = {**change.old["metadata"], "resourceVersion": str(change.version)}
            self._send("DELETED", {**change.old, "metadata": meta})

    def _send_bookmark(self):
        self._send("BOOKMARK", {"metadata": {"resourceVersion": str(self._store.version)}})

    def _send(self, kind, obj):
        self._lines.append(encode({"type": kind, "object": obj}) + b"\n")
        self._wake.set()


class StoreTransport:
    """A perfect network. The simulation's own adds delays and faults."""

    def __init__(self, store):
        self.store = store
        self.watches = []

    async def exchange(self, request, authorization):
        return answer(self.store, request)

    @asynccontextmanager
    async def stream(self, request, authorization):
        watch = Watch(self.store, address_of(request.target), self.lag)
        self.watches.append(watch)
        try:
            yield watch
        finally:
            self.watches.remove(watch)
            watch.close()

    async def lag(self, plural):
        pass

    async def close(self):
        pass


class _NoCredentials:
    async def authorization(self):
        return ""


CONFIG = Config("https://simulated.invalid", _NoCredentials())


def client_of(transport, qps=0, burst=1, fence=None):
    return Client(CONFIG, qps, burst, connections=16, fence=fence, transport=transport)
