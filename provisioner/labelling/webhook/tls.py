"""A server's TLS context whose certificate can be replaced while it listens."""

import asyncio
import logging
import ssl
from pathlib import Path

from provisioner.errors import UsageError
from provisioner.kube.tls import load_certificate

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_MAX_PEM_BYTES = 1 << 20


class ServerTls:
    def __init__(self) -> None:
        self.loaded = asyncio.Event()
        self.context = self._current = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Called in every handshake, also in one that names no server.
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._current)

    def use(self, chain: bytes, key: bytes) -> None:
        """A pair that is not valid raises SSLError, and changes nothing."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        load_certificate(context, chain, key)
        self._current = context
        self.loaded.set()


class CertificateFiles:
    """Compares contents, not times: the kubelet replaces a Secret's files by turning a link."""

    def __init__(self, tls: ServerTls, certificate: Path, key: Path) -> None:
        self._tls = tls
        self._paths = (certificate, key)
        self._pair: list[bytes] = []
        self._load()

    async def run(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                self._load()
                complaint = ""
            except UsageError as error:
                if complaint != str(error):
                    log.warning("Keeping the certificate in use. %s", error)
                complaint = str(error)

    def _load(self) -> None:
        try:
            pair = [_pem(path) for path in self._paths]
            if pair != self._pair:
                self._tls.use(*pair)
                self._pair = pair
                log.info("Loaded the certificate %s", self._paths[0])
        except ssl.SSLError:
            raise UsageError(
                f"{self._paths[0]} and {self._paths[1]} are not a certificate and its key. Give both as PEM, "
                "the key without a password."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _pem(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_PEM_BYTES).removeprefix(b"\xef\xbb\xbf")
