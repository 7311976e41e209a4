"""HTTP to the API server."""

import asyncio
from collections.abc import AsyncGenerator
from typing import NamedTuple

import aiohttp
from yarl import URL

from provisioner.kube.config import Config

CONNECT_SECONDS = 10


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: str = ""


class Transport:
    """A pool of connections. Every failure of the network is an OSError."""

    def __init__(self, config: Config, connections: int) -> None:
        self._config = config
        self._slots = asyncio.Semaphore(connections)
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _open(
        self, method: str, target: str, headers: dict[str, str], body: bytes | None, silence: float | None
    ) -> aiohttp.ClientResponse:
        config = self._config
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        return await self._session.request(
            method,
            URL(config.server + target, encoded=True),
            data=body,
            headers=headers,
            ssl=config.credentials.tls or True,
            server_hostname=config.server_name,
            proxy=config.proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=silence),
        )

    async def exchange(
        self, method: str, target: str, headers: dict[str, str], body: bytes | None, seconds: float
    ) -> Reply:
        try:
            async with (
                self._slots,
                asyncio.timeout(seconds),
                await self._open(method, target, headers, body, None) as r,
            ):
                return Reply(r.status, await r.read(), r.headers.get("Retry-After", ""))
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error)) from None

    async def stream(self, target: str, headers: dict[str, str], silence: float) -> AsyncGenerator[Reply]:
        """Yields a refusal whole, or else the body piece by piece, beginning with an empty one."""
        try:
            async with await self._open("GET", target, headers, None, silence) as reply:
                if reply.status != 200:
                    yield Reply(reply.status, await reply.read(), reply.headers.get("Retry-After", ""))
                    return
                yield Reply(200, b"")
                async for piece in reply.content.iter_any():
                    yield Reply(200, piece)
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error)) from None
