"""HTTP to the API server, on aiohttp. Every failure of the network is a ConnectionError that can be shown to users."""

import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import aiohttp
from yarl import URL

from provisioner import __version__
from provisioner.kube.config import Config

JSON = "application/json"
CONNECT_SECONDS = 10
# Load balancers drop an idle connection, often without a word, after a minute or more.
IDLE_SECONDS = 45
# Far above aiohttp's defaults. A proxy may set a long cookie, and each admission policy may add a Warning header.
_LONGEST_HEADER = 1 << 20
_MOST_HEADERS = 10_000


class Request(NamedTuple):
    """`target` is the path and the query, quoted already. With `most_bytes`, a longer reply raises TooLarge."""

    method: str
    target: str
    body: bytes | None = None
    content_type: str = JSON
    accept: str = JSON
    most_bytes: int | None = None


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: str = ""


class TooLarge(Exception):
    """The reply was abandoned, because it is longer than the request allows."""


class UntrustedServer(ConnectionError):
    """The server's certificate could not be verified."""


async def _send_only_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp repeats a PUT or DELETE whose connection breaks, unless the error is not one of its own.

    If the first had been stored, the second would be refused, and the caller would believe that nothing was written.
    """
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
        raise _BrokenWrite from None


class _BrokenWrite(aiohttp.ClientError):
    def __str__(self) -> str:
        return "the server closed the connection"


class Transport:
    """Build it inside the running event loop. It sets no limit on connections: the client shares those out."""

    def __init__(self, config: Config, timeout: float, watch_silence: float) -> None:
        self._config = config
        self._server = URL(config.server)
        self._prefix = str(self._server).rstrip("/")
        self._watch_timeout = aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS, sock_read=watch_silence)
        headers = [("User-Agent", f"csi-provisioner/{__version__}"), ("Accept-Encoding", "identity")]
        self._session = aiohttp.ClientSession(
            # What silenced one connection has likely silenced the idle ones, so none outlives a request's timeout.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=min(timeout, IDLE_SECONDS)),
            timeout=aiohttp.ClientTimeout(total=timeout, connect=CONNECT_SECONDS),
            headers=[*headers, *config.impersonation],
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=_LONGEST_HEADER,
            max_headers=_MOST_HEADERS,
        )

    async def close(self) -> None:
        await self._session.close()

    async def exchange(self, request: Request, authorization: str) -> Reply:
        with self._plain_errors():
            async with await self._send(request, authorization, self._session.timeout) as response:
                if request.most_bytes is None:
                    body = await response.read()
                else:
                    body = await _read_at_most(response, request.most_bytes)
                return Reply(response.status, body, response.headers.get("Retry-After", ""))

    @asynccontextmanager
    async def stream(self, request: Request, authorization: str) -> AsyncIterator[aiohttp.ClientResponse]:
        """The response, from the moment that its head has arrived. It may take the connection that a list has used."""
        with self._plain_errors():
            async with await self._send(request, authorization, self._watch_timeout) as response:
                yield response

    async def _send(
        self, request: Request, authorization: str, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        headers = {"Accept": request.accept}
        if authorization:
            headers["Authorization"] = authorization
        if request.body is not None:
            headers["Content-Type"] = request.content_type
        # aiohttp follows redirects, and leaves the Authorization header out of one to another origin.
        response = await self._session.request(
            request.method,
            URL(self._prefix + request.target, encoded=True),
            data=request.body,
            headers=headers,
            timeout=timeout,
            proxy=self._config.proxy,
            ssl=self._config.credentials.tls.context,
            server_hostname=self._config.server_name,
            middlewares=(_send_only_once,) if request.method in ("PUT", "DELETE") else (),
        )
        if response.history:
            self._check_redirected(request, response)
        return response

    def _check_redirected(self, request: Request, response: aiohttp.ClientResponse) -> None:
        """Some redirects turn a write into a GET, whose success must not pass for that of the write."""
        if response.method != request.method:
            reason = f"a redirect turned the {request.method} into a {response.method}"
        elif self._server.scheme == "https" and response.url.scheme != "https":
            reason = "a redirect led to an address without TLS"
        else:
            return
        response.close()
        raise ConnectionError(f"{reason}; check the server's address")

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """aiohttp's own messages may quote a proxy's URL with its password."""
        try:
            yield
        except aiohttp.ClientConnectorCertificateError as error:
            self._config.credentials.tls.reload()  # The cluster's CA may just have been rotated.
            cause = error.certificate_error
            reason = cause.verify_message if isinstance(cause, ssl.SSLCertVerificationError) else cause
            raise UntrustedServer(self._no_connection(f"its certificate cannot be verified: {reason}")) from None
        except aiohttp.ClientConnectorError as error:
            raise ConnectionError(self._no_connection(str(error.os_error) or "the connection was closed")) from None
        except aiohttp.ClientHttpProxyError as error:
            raise ConnectionError(self._no_connection(f"the proxy answered with HTTP {error.status}")) from None
        except aiohttp.ConnectionTimeoutError:
            raise ConnectionError(self._no_connection("no answer in time")) from None
        except TimeoutError:
            raise ConnectionError("no answer in time") from None
        except aiohttp.TooManyRedirects:
            raise ConnectionError("the server's redirects do not end; check the server's address") from None
        except aiohttp.ClientResponseError:
            raise ConnectionError("the answer is not HTTP; check the server's address") from None
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError):
            raise ConnectionError("the server closed the connection") from None
        except aiohttp.InvalidURL:
            raise ConnectionError(self._no_connection("the address is not valid")) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ConnectionError(str(error)) from None

    def _no_connection(self, reason: str) -> str:
        way = " through its proxy" if self._config.proxy else ""
        return f"no connection to {self._server.host_port_subcomponent}{way}: {reason}"


async def _read_at_most(response: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    pieces = []
    async for piece in response.content.iter_any():
        pieces.append(piece)
        if response.content.total_bytes > most_bytes:
            raise TooLarge
    return b"".join(pieces)


async def lines_of(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """The whole lines that have arrived, however long. They end when the stream does, or when it goes silent."""
    rest = b""
    try:
        async for piece in response.content.iter_any():
            *lines, rest = (rest + piece).split(b"\n")
            yield lines
    except aiohttp.SocketTimeoutError:
        return
