"""A client that costs little CPU, since it shares the machine with what it measures, and two ways to drive it."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Self, TypeVar

import aiohttp
import msgspec

from hack.bench import BenchError
from provisioner.devcluster.plane import ControlPlane

T = TypeVar("T")
JSON = "application/json"
PROTOBUF = "application/vnd.kubernetes.protobuf"
MERGE_PATCH = "application/merge-patch+json"
_LANES = 16


class Api:
    """The admin's client. Replies are protobuf unless JSON is asked for: the server encodes that far faster."""

    def __init__(self, plane: ControlPlane) -> None:
        tls = ssl.create_default_context(cafile=plane.authority.certificate)
        self._session = aiohttp.ClientSession(
            plane.url,
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),
            headers={"Authorization": f"Bearer {plane.tokens['admin']}"},
            skip_auto_headers=["Accept-Encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(
        self, method: str, path: str, body: object = None, kind: str = JSON, accept: str = PROTOBUF
    ) -> bytes:
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        headers = {"Content-Type": kind, "Accept": accept}
        async with self._session.request(method, path, data=data, headers=headers) as reply:
            content = await reply.read()
        if reply.status >= 300 and not (reply.status == 404 and method == "DELETE"):
            raise BenchError(f"{method} {path} was refused with {reply.status}: {content[:400]!r}")
        return content

    async def read(self, path: str, shape: type[T]) -> T:
        return msgspec.json.decode(await self.send("GET", path, accept=JSON), type=shape)

    async def merge(self, path: str, change: object) -> None:
        await self.send("PATCH", path, change, MERGE_PATCH)

    async def lines(self, path: str) -> AsyncIterator[bytes]:
        async with self._session.get(path, headers={"Accept": JSON}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                yield line


async def at_full_speed(action: Callable[[T], Awaitable[object]], items: Iterable[T], lanes: int = _LANES) -> None:
    waiting = iter(items)

    async def lane() -> None:
        for item in waiting:
            await action(item)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(lanes):
            tasks.create_task(lane())


async def at_pace(action: Callable[[int], Awaitable[object]], rate: float, seconds: float, lanes: int = _LANES) -> int:
    """Starts `action(n)` at n / rate seconds, or when a lane is free, until time is up. Returns how many were done."""
    began, done = time.monotonic(), 0

    async def when_due(number: int) -> None:
        nonlocal done
        elapsed = time.monotonic() - began
        if elapsed < seconds:
            await asyncio.sleep(number / rate - elapsed)
            await action(number)
            done += 1

    await at_full_speed(when_due, range(round(rate * seconds)), lanes)
    return done
