"""The HTTP endpoint: metrics and health checks, on the sidecar's own event loop so that a stuck loop fails them."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping

from provisioner.errors import UsageError

Route = Callable[[], tuple[int, bytes]]
_CONTENT_TYPE = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


def listen(address: tuple[str, int], flag: str = "--http-endpoint") -> socket.socket:
    """From here on a probe waits for its answer, and is not refused."""
    host, port = address
    both = not host and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        raise UsageError(f"Cannot listen on {flag}={host}:{port}: {error.strerror}. Choose another.") from None


def _is_our_fault(record: logging.LogRecord) -> bool:
    """What a port scanner sends is not worth a traceback in the log."""
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def serve(listener: socket.socket, routes: Mapping[str, Route]) -> None:
    # Imported here, so that `listen` can open the port before the slow imports begin.
    from aiohttp import web

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path not in routes:
            return web.Response(status=404, text=f"The paths are {', '.join(routes)}\n")
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="Use GET\n", headers={"Allow": "GET, HEAD"})
        status, body = routes[request.path]()
        return web.Response(status=status, body=body, headers=_CONTENT_TYPE)

    log = logging.getLogger(__name__)
    log.addFilter(_is_our_fault)
    runner = web.ServerRunner(web.Server(answer, access_log=None, logger=log), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.Future()
    finally:
        await runner.cleanup()
