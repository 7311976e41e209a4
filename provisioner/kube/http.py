"""One HTTP/1.1 connection, parsed by llhttp.

With a general client such as aiohttp a claim costs two thirds more CPU, and the process 10 MiB more. The API server
needs little of one: no redirects, cookies, forms or compression.
"""

import asyncio
from typing import NamedTuple, cast

import httptools

_HELD_BYTES = 1 << 20  # Of a stream that nobody is reading just now.
_LENGTH_HEADERS = frozenset({b"content-length", b"transfer-encoding"})


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: str = ""


class Connection(asyncio.Protocol):
    """`send`, and then either `answered` or, again and again, `piece`. Every failure is an OSError."""

    def __init__(self) -> None:
        self.reusable = True
        self.owed = 0  # Replies that have yet to end.
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._replies: list[Reply] = []
        self._streaming = False
        self._held = 0
        self._failure: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._pieces: list[bytes] = []
        self._status, self._retry_after, self._delimited = 0, "", False

    def send(self, requests: list[bytes], replies: list[Reply], streaming: bool = False) -> None:
        """Each reply is added to `replies` when it ends."""
        self.owed, self._replies, self._streaming = len(requests), replies, streaming
        if self._failure is None:
            self.transport.write(b"".join(requests))

    async def answered(self, seconds: float) -> None:
        """Returns when all replies are in, or when one says that the server will read no more requests here."""
        if self.owed and self._failure is None:
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(seconds, self._time_out)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if self.owed and self._failure and not (self._streaming and self._pieces):
            raise self._failure

    async def piece(self, silence: float) -> Reply:
        """What has come of the body, which may be nothing when the head has just come."""
        if not self._pieces:
            await self.answered(silence)
        if not self.owed:
            return self._replies[-1]
        if self._held > _HELD_BYTES and self._failure is None:
            self.transport.resume_reading()
        self._held = 0
        return self._take()

    def close(self, reason: OSError | None = None) -> None:
        if self._failure is None:
            self._failure, self.reusable, self._parser = reason or ConnectionError("closed"), False, None
            self.transport.abort()
        self._wake()

    def restart(self, transport: asyncio.BaseTransport | None) -> None:
        """For a new conversation inside a tunnel."""
        self.connection_made(transport)
        self._parser, self.reusable = httptools.HttpResponseParser(self), True
        self.owed, self._status, self._delimited = 0, 0, False

    def _take(self) -> Reply:
        body = b"".join(self._pieces)
        self._pieces.clear()
        return Reply(self._status, body, self._retry_after)

    def _time_out(self) -> None:
        self.close(TimeoutError())

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport | None) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self.owed or self._parser is None:
            return self.close(ConnectionError("the server spoke without being asked"))
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.close(ConnectionError("the answer is not HTTP; check the server's address"))
        if not self.owed or (self._streaming and self._status):
            self._wake()
        if self._streaming and self._held <= _HELD_BYTES:
            self._held += len(data)
            if self._held > _HELD_BYTES:
                self.transport.pause_reading()
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        if self._status and not self._delimited and exc is None:  # Such a reply ends with its connection.
            self.on_message_complete()
        self.close(exc if isinstance(exc, OSError) else ConnectionError("the server closed the connection"))

    # What the parser calls.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _LENGTH_HEADERS:
            self._delimited = True
        elif name == b"retry-after":
            self._retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if not self.owed:
            raise ConnectionError  # A reply too many must not pass for the next request's.
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self._status, self.reusable = status, self._parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self._parser and self._status:
            self._replies.append(self._take())
            self.owed = self.owed - 1 if self.reusable else 0
            self._status, self._retry_after, self._delimited = 0, "", False
