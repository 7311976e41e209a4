"""AdmissionReviews over HTTPS."""

import asyncio
import base64
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from provisioner.errors import Refusal, UsageError
from provisioner.kube.api.types import Slim, Volume
from provisioner.labelling.webhook.admission import Admission

log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 4 << 20  # The API server itself takes no object above 3 MiB.
_READ_SECONDS = 3
_SHARE_OF_TIMEOUT = 0.8


class _Kind(Slim, frozen=True):
    kind: str = "PersistentVolume"


class _Request(Slim, frozen=True):
    uid: Annotated[str, msgspec.Meta(min_length=1)]
    kind: _Kind = _Kind()
    operation: str = "CREATE"
    object: msgspec.Raw = msgspec.Raw(b"null")


class _Review(Slim, frozen=True):
    request: _Request
    kind: Literal["AdmissionReview"] = "AdmissionReview"
    api_version: str = "admission.k8s.io/v1"


async def _read(request: web.Request) -> tuple[_Review, Volume | None]:
    """The PV is None unless one is being created: affinity cannot change later."""
    if (length := request.content_length or 0) > MAX_REQUEST_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, length)
    try:
        async with asyncio.timeout(_READ_SECONDS):
            review = msgspec.json.decode(await request.read(), type=_Review)
        asked = review.request
        wanted = (asked.operation, asked.kind.kind) == ("CREATE", "PersistentVolume")
        return review, msgspec.json.decode(asked.object, type=Volume) if wanted else None
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body did not arrive within {_READ_SECONDS} s.") from None
    except (msgspec.DecodeError, ValueError, RecursionError, ConnectionError, web.RequestPayloadError) as error:
        raise web.HTTPBadRequest(text=f"This is not an AdmissionReview of a PersistentVolume: {error}") from None


def _time_for(request: web.Request, longest: float) -> float:
    """The API server says how long it waits. A refusal must reach it before then, or its reason is lost."""
    given = re.fullmatch(r"([1-9][0-9]?)s", request.query.get("timeout", ""))
    return min(longest, int(given[1]) * _SHARE_OF_TIMEOUT) if given else longest


async def _verdict(admission: Admission, volume: Volume, seconds: float) -> dict[str, Any]:
    name = volume.metadata.name
    try:
        patch, warnings = await admission.review(volume, seconds)
    except Refusal as refusal:
        log.warning("Refused PV %s: %s", name, refusal)
        return {"allowed": False, "status": {"code": 403, "message": f"PV {name} is refused. {refusal}"}}
    verdict: dict[str, Any] = {"allowed": True, **({"warnings": warnings} if warnings else {})}
    if patch:
        log.info("Gave PV %s its topology", name)
        verdict |= {"patchType": "JSONPatch", "patch": base64.b64encode(msgspec.json.encode(patch)).decode()}
    return verdict


def application(admission: Admission, timeout: float, ready: Callable[[], bool]) -> web.Application:
    async def mutate(request: web.Request) -> web.Response:
        review, volume = await _read(request)
        verdict = await _verdict(admission, volume, _time_for(request, timeout)) if volume else {"allowed": True}
        response = {"uid": review.request.uid, **verdict}
        return web.json_response({"apiVersion": review.api_version, "kind": review.kind, "response": response})

    async def health(request: web.Request) -> web.Response:
        if request.path == "/readyz" and not ready():
            raise web.HTTPServiceUnavailable(text="The nodes have not been read yet.")
        return web.Response(text="ok")

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.get("/healthz", health), web.get("/readyz", health), web.post("/{path:.*}", mutate)])
    return app


@asynccontextmanager
async def serving(app: web.Application, host: str, port: int, tls: ssl.SSLContext) -> AsyncIterator[None]:
    """Leaving it lets the reviews in hand finish."""
    runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=10)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=tls).start()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "that is no host name"
            raise UsageError(f"Cannot listen on {host}:{port}: {cause}. Give another --listen.") from None
        log.info("Serving on %s:%d", host, port)
        yield
    finally:
        await runner.cleanup()
