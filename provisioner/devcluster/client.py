"""A synchronous client over plain dicts, on the `kubernetes` package's DynamicClient.

The demo and the tests use it, so they judge the product through a client that is not the product's own.
"""

import builtins
import json
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from kubernetes.client import ApiClient, Configuration
from kubernetes.dynamic import DynamicClient, EagerDiscoverer, Resource, ResourceList
from kubernetes.dynamic.exceptions import DynamicApiError
from tenacity import retry, retry_if_exception, stop_after_delay, wait_fixed
from urllib3.exceptions import HTTPError

from provisioner.devcluster.objects import Object
from provisioner.devcluster.waiting import eventually

_TIMEOUT_SECONDS = 120
_CONNECTIONS = 32
_MERGE_PATCH = "application/merge-patch+json"
_JSON_PATCH = "application/json-patch+json"


class RequestFailed(Exception):
    """`status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status

    @property
    def not_found(self) -> bool:
        return self.status == HTTPStatus.NOT_FOUND


def identity(obj: Object) -> tuple[str, str, str | None]:
    """Kind, name and namespace, as the verbs take them: `api.delete(*identity(obj))`."""
    return obj["kind"], obj["metadata"]["name"], obj["metadata"].get("namespace")


def _is_not_found(error: BaseException) -> bool:
    return isinstance(error, RequestFailed) and error.not_found


class ClusterClient:
    """Safe to share between threads. A namespace left out is `self.namespace`, except in `list`, where it is all."""

    def __init__(self, port: int, authority: Path, token: str, namespace: str) -> None:
        self.namespace = namespace
        configuration = Configuration(
            host=f"https://127.0.0.1:{port}",
            api_key={"BearerToken": f"Bearer {token}"},
            ssl_ca_cert=str(authority),
            retries=False,
            connection_pool_maxsize=_CONNECTIONS,
        )
        configuration.proxy = None  # The server is on this machine, whatever the environment says.
        self._connections = ApiClient(configuration)
        # Beside the certificate, so that it goes with the control plane's folder.
        self._discovery_cache = Path(authority).with_name(f"discovery-{secrets.token_hex(4)}.json")
        self._kinds: dict[str, Resource] = {}
        self._discovering = threading.Lock()

    @cached_property
    def _dynamic(self) -> DynamicClient:
        """Made when it is first used, because it starts by asking the server."""
        return DynamicClient(self._connections, str(self._discovery_cache), EagerDiscoverer)

    def close(self) -> None:
        self._connections.close()

    def create(self, obj: Object) -> Object:
        """Store the object, with its `status` if it has one. `apiVersion` may be left out."""
        kind, metadata = obj["kind"], obj["metadata"]
        resource = self.resource(kind)
        path = self.path(kind, None, metadata.get("namespace"))
        made = self.request("POST", f"{path}?fieldValidation=Strict", {"apiVersion": resource.group_version, **obj})
        if (
            obj.get("status") and "status" in resource.subresources and kind != "Node"
        ):  # Only a Node keeps the status it comes with.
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
        body = {"apiVersion": self.resource(obj["kind"]).group_version, **obj}
        return self.request("PATCH", path, body, {"Content-Type": "application/apply-patch+yaml"})

    def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None:
        """None if it does not exist."""
        return self._unless_gone("GET", self.path(kind, name, namespace))

    def list(self, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = "") -> list[Object]:
        resource = self.resource(kind)
        path = resource.path(namespace=namespace)
        items = self.request("GET", path, label_selector=labels, field_selector=fields)["items"]
        return [{"apiVersion": resource.group_version, "kind": kind, **item} for item in items]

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
        content_type = _MERGE_PATCH if isinstance(change, dict) else _JSON_PATCH
        path = self.path(kind, name, namespace) + (subresource and f"/{subresource}")
        return self.request("PATCH", path, change, {"Content-Type": content_type})

    def delete(self, kind: str, name: str, namespace: str | None = None, *, force: bool = False) -> None:
        """Delete it if it exists, with no grace period. `force` also takes its finalizers off."""
        path = self.path(kind, name, namespace)
        left = self._unless_gone("DELETE", path, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})
        if force and left and left["metadata"].get("finalizers"):
            self._unless_gone("PATCH", path, {"metadata": {"finalizers": None}}, {"Content-Type": _MERGE_PATCH})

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
        if kind not in self._kinds and kind not in self.discover():
            raise RequestFailed(404, f"the API server has no kind {kind}")
        return self._kinds[kind]

    def kinds(self) -> dict[str, Resource]:
        """The kinds that were served at the last discovery, which includes every kind that this client has used."""
        return self._kinds or self.discover()

    def served(self, group_version: str) -> set[str]:
        """The kinds of one API group, in one request. This is the one to poll, because `discover` asks every group."""
        found = self._unless_gone("GET", f"/apis/{group_version}")
        return {resource["kind"] for resource in found["resources"]} if found else set()

    # A group whose last kind is being removed is still listed for a moment after it has stopped answering.
    @retry(retry=retry_if_exception(_is_not_found), wait=wait_fixed(0.1), stop=stop_after_delay(10), reraise=True)
    def discover(self) -> dict[str, Resource]:
        """The kinds served now. Where two groups or versions share a kind, the server's first choice counts."""
        with self._discovering, _errors_of("discovery"):
            self._dynamic.resources.invalidate_cache()
            served = self._dynamic.resources.search()
        kinds: dict[str, Resource] = {}
        for resource in served:
            if not isinstance(resource, ResourceList):
                kinds.setdefault(resource.kind, resource)
        self._kinds = kinds
        return kinds

    def path(self, kind: str, name: str | None = None, namespace: str | None = None) -> str:
        return str(self.resource(kind).path(name and quote(name, safe=""), namespace or self.namespace))

    def request(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None, **query: str
    ) -> Object:
        """Any call. `query` takes DynamicClient's keywords. A reply that is not JSON comes under the key `text`."""
        with _errors_of(f"{method} {path}"):
            answer: Object | str = self._dynamic.request(
                method,
                path,
                body,
                header_params=dict(headers or {}),
                content_type=(headers or {}).get("Content-Type"),
                serializer=lambda _, plain: plain,
                _request_timeout=_TIMEOUT_SECONDS,
                **query,
            )
        return {"text": answer} if isinstance(answer, str) else answer

    def _unless_gone(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Object | None:
        try:
            return self.request(method, path, body, headers)
        except RequestFailed as error:
            if error.not_found:
                return None
            raise


@contextmanager
def _errors_of(request: str) -> Iterator[None]:
    try:
        yield
    except DynamicApiError as error:
        raise RequestFailed(error.status or 0, f"{request}: {error.summary()}") from None
    except HTTPError as error:
        raise RequestFailed(0, f"{request}: {error}") from None
