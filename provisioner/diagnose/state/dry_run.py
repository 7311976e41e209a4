"""Asks the API server whether it would take each manifest. Every write is a dry run, so nothing is stored."""

import asyncio
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from provisioner.diagnose.state.cluster_state import Manifest, ServerAnswer
from provisioner.diagnose.state.kinds import KINDS
from provisioner.errors import UsageError
from provisioner.kube.api.resources import Resource
from provisioner.kube.client import MERGE_PATCH, STRATEGIC_PATCH, Client, Json
from provisioner.kube.config import Config
from provisioner.kube.errors import ApiError, Conflict, Forbidden, NotFound, Unauthorized
from provisioner.kube.transport import JSON, Request

PatchMaker = Callable[[Manifest], Json]

_DRY_RUN = "?dryRun=All&fieldValidation=Strict"
_API_VERSION = re.compile(r"([a-z0-9][-a-z0-9.]*/)?v\w+")
# These refusals are about the account that asks, or about dry runs, and say nothing of the object.
_NO_VERDICT = re.compile(r'User ".*" cannot |attempting to grant RBAC permissions|does not support dry run')
# The server may repeat the whole object, mount options and all, or follow its first line with a diff of it.
_ECHO = re.compile(r'patch: Invalid value: ".*": |\n.*', re.DOTALL)
_LONGEST_MESSAGE = 500


class _Served(msgspec.Struct):
    name: str
    kind: str
    namespaced: bool


class _Discovery(msgspec.Struct):
    resources: list[_Served] = []


class _DryRunClient(Client):
    """Any write that is not a dry run raises before it is sent."""

    def _before_write(self, request: Request) -> None:
        if not request.target.endswith(_DRY_RUN):
            raise RuntimeError(f"{request.method} {request.target} is not a dry run")

    async def served(self, api_version: str) -> list[_Served]:
        """The kinds of this version, without subresources such as pods/status."""
        if not _API_VERSION.fullmatch(api_version):
            return []
        group = Resource(api_version, "APIResourceList", "")
        try:
            body = await self._call("get", group, "", Request("GET", group.path().rstrip("/")))
        except NotFound:
            return []
        return [one for one in msgspec.json.decode(body, type=_Discovery).resources if "/" not in one.name]

    async def try_create(self, resource: Resource, namespace: str, body: Json) -> None:
        request = Request("POST", resource.path("", namespace) + _DRY_RUN, msgspec.json.encode(body), JSON)
        await self._call("create", resource, namespace, request)

    async def try_patch(self, resource: Resource, namespace: str, name: str, body: Json) -> None:
        # Admission adds to a pod's lists, which a merge patch would replace.
        form = STRATEGIC_PATCH if resource.qualified == "pods" else MERGE_PATCH
        request = Request("PATCH", resource.path(name, namespace) + _DRY_RUN, msgspec.json.encode(body), form)
        await self._call("patch", resource, namespace, request)


async def ask_server(
    config: Config, manifests: Sequence[Manifest], namespace: str, compared: Collection[str], patch_for: PatchMaker
) -> list[Manifest]:
    """The manifests with the server's answers, and with what it has stored for those of the `compared` kinds."""
    async with _DryRunClient(config, timeout=30) as client:
        asker = _Asker(client, namespace, compared, patch_for)
        outcomes = await asyncio.gather(*map(asker.ask, manifests), return_exceptions=True)
    answered = []
    for outcome in outcomes:
        if isinstance(outcome, ApiError):
            raise UsageError(f"{outcome}. Check the kubeconfig for {config.server}, or give a dump with -f.")
        if isinstance(outcome, BaseException):
            raise outcome
        answered.append(outcome)
    return answered


class _Asker:
    def __init__(self, client: _DryRunClient, namespace: str, compared: Collection[str], patch_for: PatchMaker) -> None:
        self._client = client
        self._namespace = namespace
        self._compared = compared
        self._patch_for = patch_for
        self._discoveries: dict[str, asyncio.Task[list[_Served]]] = {}

    async def ask(self, manifest: Manifest) -> Manifest:
        if manifest.obj and manifest.existing and manifest.kind in self._compared:
            manifest = manifest._replace(stored=await self._stored(manifest))
        try:
            answer = await self._try(manifest)
        except Unauthorized:
            raise
        except ApiError as error:
            message = _ECHO.sub("", error.detail)[:_LONGEST_MESSAGE]
            if _NO_VERDICT.search(error.detail):
                answer = ServerAnswer("forbidden", message)
            else:
                answer = ServerAnswer("failed" if error.transient else "refused", message)
        return manifest._replace(answer=answer)

    async def _stored(self, manifest: Manifest) -> Json | None:
        """By `list`, which is the one verb that the read-only commands need."""
        query = {"fieldSelector": f"metadata.name={manifest.name}"}
        resource, _, namespaced = KINDS[manifest.kind]
        namespace = manifest.obj.metadata.namespace if namespaced else ""
        with suppress(Forbidden):
            return next(iter(await self._client.list_all(resource, Json, namespace, query)), None)
        return None

    async def _try(self, manifest: Manifest) -> ServerAnswer:
        usual_version = KINDS[manifest.kind].resource.api_version if manifest.obj else ""
        version = manifest.document.get("apiVersion") or usual_version
        if version not in self._discoveries:
            self._discoveries[version] = asyncio.create_task(self._client.served(version))
        served = next((one for one in await self._discoveries[version] if one.kind == manifest.kind), None)
        if served is None:
            return ServerAnswer("refused", f'it serves no kind "{manifest.kind}" in version {version!r:.100}')
        resource = Resource(version, manifest.kind, served.name)
        namespace = (manifest.namespace or self._namespace) if served.namespaced else ""
        identity: dict[str, Any] = {"apiVersion": version, "kind": manifest.kind}
        if manifest.name and (manifest.existing or not manifest.obj) and not manifest.is_hook:
            with suppress(NotFound):
                await self._client.try_patch(resource, namespace, manifest.name, self._patch_for(manifest) | identity)
                return ServerAnswer("accepted")
        body = self._patch_for(manifest._replace(stored=None)) | identity
        try:
            await self._client.try_create(resource, namespace, body)
        except Conflict:
            if not manifest.is_hook:  # We could not list its kind, and so did not know that it exists.
                await self._client.try_patch(resource, namespace, manifest.name, body)
        return ServerAnswer("accepted")
