"""Proof of who we are: tokens that rotate, client certificates, and exec plugins that give either."""

import asyncio
import logging
import math
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from pathlib import Path
from typing import Any

from provisioner.kube.tls import ClientTls

log = logging.getLogger(__name__)
FILE_SECONDS = 60
PLUGIN_SECONDS = 60
_FAILURE_STANDS_SECONDS = 2


class CredentialError(Exception):
    """Never quotes a token or a key."""


def bearer(token: str) -> str:
    """Raises ValueError for what cannot go into a header, before an HTTP library can quote it in its own error."""
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("its token holds a line break or another character that no token has")
    return f"Bearer {token}" if token else ""


class Credentials:
    """An Authorization header that never changes, and TLS files that are read again each minute."""

    def __init__(self, tls: ClientTls, authorization: str = "") -> None:
        self.tls = tls
        self._authorization = authorization
        self._good_until = -math.inf
        self._renewing = asyncio.Lock()

    async def authorization(self) -> str:
        """The header's value, or nothing. Raises CredentialError."""
        if time.monotonic() >= self._good_until:
            async with self._renewing:
                if time.monotonic() >= self._good_until:
                    self.tls.reload()
                    seconds = await self._renew()
                    self._good_until = time.monotonic() + min(seconds, FILE_SECONDS)
        return self._authorization

    def rejected(self, authorization: str) -> None:
        """Many requests may fail on one token; it is renewed once."""
        if authorization == self._authorization:
            self._forget()

    def _forget(self) -> None:
        self._good_until = -math.inf

    async def _renew(self) -> float:
        """Returns the seconds for which the result is good."""
        return math.inf


class TokenFile(Credentials):
    """The constructor raises OSError or ValueError. Later, a file that cannot be read leaves the last token in use."""

    def __init__(self, tls: ClientTls, path: Path, authorization: str = "") -> None:
        self._path = path
        super().__init__(tls, authorization or self._read())

    def _read(self) -> str:
        return bearer(self._path.read_text("utf-8-sig", "replace"))

    async def _renew(self) -> float:
        try:
            self._authorization = self._read() or self._authorization
        except (OSError, ValueError):
            log.warning("Cannot read the token file %s again; keeping the last token", self._path)
        return FILE_SECONDS


class ExecPlugin(Credentials):
    """`run` blocks until the plugin has ended. It returns the ExecCredential's status, or raises CredentialError."""

    def __init__(
        self, tls: ClientTls, command: str, run: Callable[[], dict[str, Any]], timeout: float = PLUGIN_SECONDS
    ) -> None:
        super().__init__(tls)
        self._command = command
        self._run = run
        self._timeout = timeout
        self._running: Future[dict[str, Any]] | None = None
        self._expires = -math.inf
        self._failure = ""
        self._failure_stands_until = -math.inf

    def _forget(self) -> None:
        super()._forget()
        self._expires = -math.inf

    async def _renew(self) -> float:
        if time.monotonic() >= self._expires:
            status = await self._status()
            try:
                self._expires = time.monotonic() + self._adopt(status)
            except (ValueError, LookupError, TypeError, AttributeError, ssl.SSLError):
                raise CredentialError(
                    f"the credential plugin {self._command} gave neither a usable token nor a client certificate"
                ) from None
        return self._expires - time.monotonic()

    async def _status(self) -> dict[str, Any]:
        """A plugin that is slow is not started a second time: the next request waits for the same run.

        One that has failed is not started again for each request that waited, since it may ask for a login each time.
        """
        if time.monotonic() < self._failure_stands_until:
            raise CredentialError(self._failure)
        running = self._running = self._running or _in_background(self._run)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(running), self._timeout)
        except CredentialError as error:
            self._failure = str(error)
            self._failure_stands_until = time.monotonic() + _FAILURE_STANDS_SECONDS
            raise
        except TimeoutError:
            raise CredentialError(
                f"the credential plugin {self._command} has not ended after {self._timeout:g} s. "
                "If it waits for a login, log in with kubectl first"
            ) from None
        finally:
            if running.done():
                self._running = None

    def _adopt(self, status: dict[str, Any]) -> float:
        """Returns the seconds after which the plugin must run again, which is a little before the expiry."""
        if status.get("clientCertificateData"):
            self.tls.use_certificate(status["clientCertificateData"].encode(), status["clientKeyData"].encode())
            self._authorization = bearer(status.get("token") or "")
        else:
            self._authorization = bearer(status["token"])
        if not status.get("expirationTimestamp"):
            return math.inf
        left = datetime.fromisoformat(status["expirationTimestamp"]).timestamp() - time.time()
        return max(1.0, left - min(30, left / 5))


def _in_background(run: Callable[[], dict[str, Any]]) -> Future[dict[str, Any]]:
    """Unlike asyncio.to_thread, a plugin that hangs does not keep the process from ending."""
    future: Future[dict[str, Any]] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(run())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
