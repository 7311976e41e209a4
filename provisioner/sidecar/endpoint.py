"""The HTTP endpoint: metrics and health checks, on the sidecar's own event loop so that a stuck loop fails them."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus

from provisioner.errors import UsageError

Route = Callable[[], tuple[int, bytes]]
_REQUEST_BYTES = 16_384
_REQUEST_SECONDS = 10


def listen(address: tuple[str, int]) -> socket.socket:
    """From here on a probe waits for its answer, and is not refused."""
    host, port = address
    both = not host and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        raise UsageError(f"Cannot listen on --http-endpoint={host}:{port}: {error.strerror}. Choose another.") from None


async def serve(listener: socket.socket, routes: Mapping[str, Route]) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                writer.write(_response(await reader.readuntil(b"\r\n\r\n"), routes))
                await writer.drain()
        writer.close()

    server = await asyncio.start_server(answer, sock=listener, limit=_REQUEST_BYTES)
    try:
        await asyncio.Future()
    finally:
        server.close()


def _response(request: bytes, routes: Mapping[str, Route]) -> bytes:
    method, _, rest = request.decode("latin-1").partition(" ")
    route = routes.get(rest.partition(" ")[0].partition("?")[0])
    if route is None:
        status, body = 404, f"The paths are {', '.join(routes)}\n".encode()
    else:
        status, body = route() if method in ("GET", "HEAD") else (405, b"Use GET\n")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == "HEAD" else body)
