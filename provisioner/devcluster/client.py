"""A small synchronous Kubernetes client over plain dicts. It finds every kind, custom ones too, by discovery."""

import builtins
import http.client
import json
import select
import ssl
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from provisioner.devcluster.waiting import eventually

Object = dict[str, Any]

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Resource(NamedTuple):
    group: str
    version: str
    plural: str
    namespaced: bool
    verbs: tuple[str, ...]
    has_status: bool

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version


def identity(obj: Object) -> tuple[str, str, str | None]:
    """Kind, name and namespace, as the verbs take them: `api.delete(*identity(obj))`."""
    return obj["kind"], obj["metadata"]["name"], obj["metadata"].get("namespace")


class Client:
    """Safe to share between threads. A namespace left out is `self.namespace`, except in `list`, where it is all."""

    def __init__(self, port: int, authority: Path, token: str, namespace: str) -> None:
        self.namespace = namespace
        self._port = port
        self._tls = ssl.create_default_context(cafile=authority)
        self._token = token
        self._idle: list[http.client.HTTPSConnection] = []
        self._resources: dict[str, Resource] = {}

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def create(self, obj: Object) -> Object:
        """Store the object, with its `status` if it has one. `apiVersion` may be left out."""
        kind, metadata = obj["kind"], obj["metadata"]
        resource = self.resource(kind)
        path = self.path(kind, None, metadata.get("namespace"))
        made = self.request("POST", f"{path}?fieldValidation=Strict", {"apiVersion": resource.api_version, **obj})
        if obj.get("status") and resource.has_status and kind != "Node":  # Only a Node keeps the status it comes with.
            kind, name, namespace = identity(made)
            return self.patch(kind, name, {"status": obj["status"]}, namespace, subresource="status")
        return made

    def create_all(self, objects: Iterable[Object]) -> list[Object]:
        """Several at once, so in no certain order."""
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self.create, objects))

    def apply(self, obj: Object) -> Object:
        """Server-side apply: create the object, or take over the fields that it gives."""
        path = f"{self.path(*identity(obj))}?fieldManager=devcluster&force=true&fieldValidation=Strict"
        body = {"apiVersion": self.resource(obj["kind"]).api_version, **obj}
        return self.request("PATCH", path, body, {"Content-Type": "application/apply-patch+yaml"})

    def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None:
        """None if it does not exist."""
        return self._unless_gone("GET", self.path(kind, name, namespace))

    def list(self, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = "") -> list[Object]:
        resource = self.resource(kind)
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        items = self.request("GET", f"{_collection(resource, namespace)}?{query}")["items"]
        return [{"apiVersion": resource.api_version, "kind": kind, **item} for item in items]

    def replace(self, obj: Object) -> Object:
        return self.request("PUT", self.path(*identity(obj)), obj)

    def patch(
        self,
        kind: str,
        name: str,
        change: Object | builtins.list[Object],
        namespace: str | None = None,
        *,
        subresource: str = "",
    ) -> Object:
        """A dict is a merge patch, in which None removes a field. A list is a JSON patch."""
        style = "merge" if isinstance(change, dict) else "json"
        path = self.path(kind, name, namespace) + (subresource and f"/{subresource}")
        return self.request("PATCH", path, change, {"Content-Type": f"application/{style}-patch+json"})

    def delete(self, kind: str, name: str, namespace: str | None = None, *, force: bool = False) -> None:
        """Delete it if it exists, with no grace period. `force` also takes its finalizers off."""
        path = self.path(kind, name, namespace)
        left = self._unless_gone("DELETE", path, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})
        if force and left and left["metadata"].get("finalizers"):
            headers = {"Content-Type": "application/merge-patch+json"}
            self._unless_gone("PATCH", path, {"metadata": {"finalizers": None}}, headers)

    def wait(
        self,
        kind: str,
        name: str,
        until: Callable[[Object], object] = bool,
        namespace: str | None = None,
        *,
        timeout: float = 30,
    ) -> Object:
        """The object, once it exists and `until` holds for it. A KeyError from `until` counts as "not yet"."""

        def check() -> Object:
            obj = self.get(kind, name, namespace)
            if obj is None:
                raise AssertionError("it does not exist")
            with suppress(KeyError):
                if until(obj):
                    return obj
            obj["metadata"].pop("managedFields", None)
            raise AssertionError(f"it is {json.dumps(obj)}")

        return eventually(check, timeout, f"{kind} {name}")

    def wait_gone(self, kind: str, name: str, namespace: str | None = None, *, timeout: float = 30) -> None:
        eventually(lambda: self.get(kind, name, namespace) is None, timeout, f"{kind} {name} to go")

    def events(self, obj: Object, reason: str | None = None) -> builtins.list[Object]:
        """The events about this object, least recently written first. It is matched by UID if it has one."""
        kind, name, _ = identity(obj)
        uid = obj["metadata"].get("uid")
        fields = f"involvedObject.uid={uid}" if uid else f"involvedObject.kind={kind},involvedObject.name={name}"
        found = [event for event in self.list("Event", fields=fields) if reason in (None, event.get("reason"))]
        return sorted(found, key=lambda event: int(event["metadata"]["resourceVersion"]))

    def resource(self, kind: str) -> Resource:
        if kind not in self._resources and kind not in self.discover():
            raise ApiError(404, f"the API server has no kind {kind}")
        return self._resources[kind]

    def discover(self) -> dict[str, Resource]:
        """The kinds served now. Where two groups or versions share a kind, the server's first choice counts."""
        found: dict[str, Resource] = {}
        for root in ("/api", "/apis"):
            for group in self.request("GET", root, headers={"Accept": _DISCOVERY})["items"]:
                for version in group["versions"]:
                    for entry in version.get("resources", ()):
                        resource = Resource(
                            group["metadata"].get("name", ""),
                            version["version"],
                            entry["resource"],
                            entry["scope"] == "Namespaced",
                            tuple(entry["verbs"]),
                            any(part["subresource"] == "status" for part in entry.get("subresources", ())),
                        )
                        found.setdefault(entry["responseKind"]["kind"], resource)
        self._resources = found
        return found

    def path(self, kind: str, name: str | None = None, namespace: str | None = None) -> str:
        collection = _collection(self.resource(kind), namespace or self.namespace)
        return f"{collection}/{quote(name, safe='')}" if name else collection

    def request(self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None) -> Object:
        """Any call. A reply that is not JSON comes back under the key `text`."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json", **(headers or {})}
        connection = self._connection()
        try:
            connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            reply = connection.getresponse()
            content = reply.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        is_json = reply.getheader("Content-Type", "").startswith("application/json")
        answer: Object = json.loads(content) if is_json else {"text": content.decode(errors="replace")}
        if reply.status >= 300:
            raise ApiError(reply.status, f"{method} {path}: {answer.get('message') or answer.get('text')}")
        return answer

    def _unless_gone(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Object | None:
        try:
            return self.request(method, path, body, headers)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def _connection(self) -> http.client.HTTPSConnection:
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                # An idle connection is readable only when the server has closed it.
                if connection.sock and not select.select([connection.sock], [], [], 0)[0]:
                    return connection
                connection.close()
        return http.client.HTTPSConnection("127.0.0.1", self._port, timeout=120, context=self._tls)


def _collection(resource: Resource, namespace: str | None) -> str:
    scope = f"/namespaces/{quote(namespace, safe='')}" if resource.namespaced and namespace else ""
    return f"/{'apis' if resource.group else 'api'}/{resource.api_version}{scope}/{resource.plural}"
