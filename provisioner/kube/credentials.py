"""Proof of who we are: tokens that rotate, client certificates, and exec plugins that give either."""

import asyncio
import json
import logging
import os
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)
TOKEN_FILE_SECONDS = 60
PLUGIN_SECONDS = 60


class CredentialError(Exception):
    """Never quotes what it read: that may be a secret."""


def checked_token(text: str) -> str:
    """Raises ValueError for what cannot go into a header, before an HTTP library can quote it in its own error."""
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("its token holds a line break or another character that no token has")
    return token


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """OpenSSL loads keys only from paths, and a container may have no writable folder."""
    if hasattr(os, "memfd_create"):  # Portable builds of Python lack it, even on Linux.
        with open(os.memfd_create("pem"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name


def load_certificate(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    with _as_file(certificate + b"\n" + key) as path:
        context.load_cert_chain(path, password=b"")


@dataclass
class Credentials:
    """A token and a TLS context that never change. Subclasses renew them."""

    tls: ssl.SSLContext | None
    token: str = field(default="", repr=False)
    _good_until: float = field(default=0, init=False)
    _renewing: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    async def refresh(self) -> None:
        if time.monotonic() >= self._good_until:
            async with self._renewing:
                if time.monotonic() >= self._good_until:
                    self._good_until = await self._renew() + time.monotonic()

    def rejected(self, token: str) -> None:
        """Many requests may fail on one token; it is renewed once."""
        if token == self.token:
            self._good_until = 0

    async def _renew(self) -> float:
        """Returns the seconds for which the result is good."""
        return float("inf")


@dataclass
class TokenFile(Credentials):
    path: Path = field(kw_only=True)

    async def _renew(self) -> float:
        try:
            self.token = checked_token(self.path.read_text(encoding="utf-8-sig")) or self.token
        except (OSError, ValueError) as error:
            if not self.token:
                raise CredentialError(f"cannot read the token file {self.path}: {type(error).__name__}") from None
            log.warning("Cannot read the token file %s again; keeping the last token", self.path)
        return TOKEN_FILE_SECONDS


@dataclass
class ExecPlugin(Credentials):
    argv: list[str] = field(kw_only=True, repr=False)
    env: dict[str, str] = field(kw_only=True, repr=False)
    new_tls: Callable[[], ssl.SSLContext | None] = field(kw_only=True)

    async def _renew(self) -> float:
        output = await self._run()
        try:
            return self._adopt(json.loads(output)["status"])
        except (ValueError, LookupError, TypeError, AttributeError, ssl.SSLError):
            raise CredentialError(
                f"the credential plugin {self.argv[0]} printed no ExecCredential with a token or a client certificate"
            ) from None

    def _adopt(self, status: dict[str, Any]) -> float:
        if status.get("clientCertificateData") and (tls := self.new_tls()):
            load_certificate(tls, status["clientCertificateData"].encode(), status["clientKeyData"].encode())
            self.tls, self.token = tls, checked_token(status.get("token") or "")
        else:
            self.token = checked_token(status["token"])
        if not status.get("expirationTimestamp"):
            return float("inf")
        left = datetime.fromisoformat(status["expirationTimestamp"]).timestamp() - time.time()
        return max(1.0, left - min(30, left / 5))

    async def _run(self) -> bytes:
        pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        try:
            plugin = await asyncio.create_subprocess_exec(
                *self.argv, env={**os.environ, **self.env}, stdin=nothing, stdout=pipe
            )
        except OSError as error:
            raise CredentialError(f"cannot run the credential plugin {self.argv[0]}: {error.strerror}") from None
        try:
            output, _ = await asyncio.wait_for(plugin.communicate(), PLUGIN_SECONDS)
        except TimeoutError:
            raise CredentialError(f"the credential plugin {self.argv[0]} took over {PLUGIN_SECONDS} s") from None
        finally:
            if plugin.returncode is None:
                plugin.kill()
        if plugin.returncode:
            raise CredentialError(f"the credential plugin {self.argv[0]} exited with status {plugin.returncode}")
        return output
