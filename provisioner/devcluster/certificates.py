"""Throw-away certificates for the API server and its clients, as files."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from provisioner.certificates import Issued, Issuer


class KeyPair(NamedTuple):
    certificate: Path
    key: Path


class Authority:
    def __init__(self, folder: Path) -> None:
        now = datetime.now(UTC)
        self._folder = folder
        self._issuer = Issuer("csi-provisioner local cluster", now - timedelta(hours=1), now + timedelta(days=365))
        self.certificate = self._save_certificate(self._issuer.certificate)

    def server(self, address: str = "127.0.0.1") -> KeyPair:
        """For a server at this address, which is also known as localhost."""
        return self._save(self._issuer.server("localhost", [address, "localhost"]))

    def client(self, user: str, groups: Sequence[str] = ()) -> KeyPair:
        return self._save(self._issuer.client(user, groups))

    def _save(self, issued: Issued) -> KeyPair:
        certificate = self._save_certificate(issued.certificate)
        key = certificate.with_suffix(".key")
        key.write_bytes(issued.key)
        return KeyPair(certificate, key)

    def _save_certificate(self, certificate: x509.Certificate) -> Path:
        file = self._folder / f"{certificate.serial_number:x}.crt"
        file.write_bytes(certificate.public_bytes(Encoding.PEM))
        return file
