"""A pool of connections to the API server, direct or through a proxy."""

import asyncio
import base64
import ssl
import time
from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from provisioner.kube.config import Config
from provisioner.kube.http import Connection, Reply

JSON = "application/json"
CONNECT_SECONDS = 10
# Load balancers drop an idle connection, often without a word, after a minute or more.
IDLE_SECONDS = 45


class _Idle(NamedTuple):
    connection: Connection
    tls: ssl.SSLContext | None
    since: float


class Transport:
    """Every failure of the network is an OSError. A `target` must be quoted already."""

    def __init__(self, config: Config, headers: Mapping[str, str], connections: int) -> None:
        self._config, self._server = config, urlsplit(config.server)
        self._prefix = quote(self._server.path, safe="/%:@")
        self._headers = _lines({"Host": _authority(self._server), **headers})
        self._slots = asyncio.Semaphore(connections)
        self._idle: list[_Idle] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().connection.close()

    async def exchange(self, requests: list[bytes], replies: list[Reply], seconds: float) -> None:
        """Sends the requests in one piece, and the server serves them in turn. After a failure `replies` is short."""
        async with self._slots:
            while len(replies) < len(requests):
                tls, reused = self._config.credentials.tls, self._reusable()
                connection = reused or await self._connect()
                try:
                    connection.send(requests[len(replies) :], replies)
                    await connection.answered(seconds)
                except BaseException as failure:
                    connection.close()
                    if isinstance(failure, TimeoutError):
                        self.close()  # Whatever silenced this connection has likely silenced the others.
                    # The server may close an idle connection just as it is used. Only a read is safe to repeat.
                    elif isinstance(failure, OSError) and reused and all(r.startswith(b"GET ") for r in requests):
                        continue
                    raise
                if connection.reusable:
                    self._idle.append(_Idle(connection, tls, time.monotonic()))
                else:
                    connection.close()

    async def stream(self, request: bytes, silence: float) -> AsyncGenerator[Reply]:
        """Yields a refusal whole, or else the body piece by piece, from the moment that the head is in."""
        connection, refused = await self._connect(), b""
        try:
            connection.send([request], [], streaming=True)
            while True:
                piece = await connection.piece(silence)
                ended = not connection.owed
                if piece.status == 200:
                    yield piece
                else:
                    refused += piece.body
                    if ended:
                        yield piece._replace(body=refused)
                if ended:
                    return
        finally:
            connection.close()

    def request(self, method: str, target: str, token: str, body: bytes = b"", media_type: str = JSON) -> bytes:
        """`media_type` is the body's, or without one, what is asked for."""
        if " " in target or not (target.isascii() and target.isprintable()):
            raise ValueError("a request's target is not quoted")
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\n{self._headers}"
        if token:
            head += f"Authorization: Bearer {token}\r\n"
        if body:
            head += f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\n"
        return f"{head}Accept: {JSON if body else media_type}\r\n\r\n".encode() + body

    def _reusable(self) -> Connection | None:
        while self._idle:
            connection, tls, since = self._idle.pop()
            if connection.reusable and tls is self._config.credentials.tls and time.monotonic() < since + IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        config, server = self._config, self._server
        tls = (config.credentials.tls or ssl.create_default_context()) if server.scheme == "https" else None
        name = (config.server_name or server.hostname) if tls else None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if config.proxy:
                    return await _tunnel(urlsplit(config.proxy), server, tls, name)
                return await _dial(server, tls, name)
        except (OSError, ValueError) as error:
            way = " through its proxy" if config.proxy else ""
            reason = str(error) or "no answer in time"
            raise ConnectionError(f"no connection to {_authority(server)}{way}: {reason}") from None


def _lines(headers: Mapping[str, str]) -> str:
    """A value cannot start a header of its own."""
    return "".join(f"{name}: {' '.join(value.splitlines())}\r\n" for name, value in headers.items())


def _authority(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


async def _dial(url: SplitResult, tls: ssl.SSLContext | None, name: str | None) -> Connection:
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(Connection, url.hostname or "", _port(url), ssl=tls, server_hostname=name))[1]


async def _tunnel(proxy: SplitResult, server: SplitResult, tls: ssl.SSLContext | None, name: str | None) -> Connection:
    if proxy.scheme not in ("http", "https"):
        raise ValueError("proxy-url must begin with http:// or https://")
    host = server.hostname or ""
    goal = f"[{host}]:{_port(server)}" if ":" in host else f"{host}:{_port(server)}"
    headers = {"Host": goal}
    if proxy.username:
        pair = unquote(f"{proxy.username}:{proxy.password or ''}")
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    secure = proxy.scheme == "https"
    connection = await _dial(
        proxy, ssl.create_default_context() if secure else None, proxy.hostname if secure else None
    )
    try:
        connection.send([f"CONNECT {goal} HTTP/1.1\r\n{_lines(headers)}\r\n".encode()], [], streaming=True)
        if (status := (await connection.piece(CONNECT_SECONDS)).status) >= 300:
            raise ConnectionError(f"the proxy answered with HTTP {status}")
        inner, loop = connection.transport, asyncio.get_running_loop()
        connection.restart(await loop.start_tls(inner, connection, tls, server_hostname=name) if tls else inner)
    except BaseException:
        connection.close()
        raise
    return connection
