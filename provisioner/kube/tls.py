"""Every TLS context with which we connect, built to trust what a Go client trusts."""

import logging
import os
import re
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)
# PEM text itself, or the file that holds it. A file is read again on each `ClientTls.reload`.
Pem = bytes | Path

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]*-----END CERTIFICATE-----")
# Python's usual ciphers. The security level is the one that, like Go, accepts a cluster's RSA keys of 1024 bits.
_CIPHERS = "@SECLEVEL=1:ECDH+AESGCM:ECDH+CHACHA20:ECDH+AES:DHE+AES:!aNULL:!eNULL:!aDSS:!SHA1:!AESCCM"
_SHARED_MEMORY = "/dev/shm"


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """A place for keys that a library takes only as files. A container with a read-only root still has /dev/shm."""
    return tempfile.TemporaryDirectory(dir=_SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None)


def load_certificate(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    with private_folder() as folder:
        file = Path(folder, "pair.pem")
        file.write_bytes(certificate + b"\n" + key)
        context.load_cert_chain(file, password=b"")


def client_context(authority: bytes, certificate: bytes, key: bytes, *, verify: bool) -> ssl.SSLContext:
    """Without an authority, the system's are trusted. Raises SSLError for what is not PEM."""
    # Not ssl.create_default_context: from Python 3.13 on, that refuses the CAs of many older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers(_CIPHERS)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # An intermediate CA that we are given is enough.
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority:
        _add_trust_anchors(context, authority)
    else:
        context.load_default_certs()
    if certificate:
        load_certificate(context, certificate, key)
    return context


def _add_trust_anchors(context: ssl.SSLContext, authority: bytes) -> None:
    """As in Go, comments and damaged certificates in a bundle are passed over."""
    for certificate in _CERTIFICATE.findall(authority):
        with suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate.decode())
    if not context.cert_store_stats()["x509"]:
        raise ssl.SSLError(ssl.SSL_ERROR_SSL, "the CA bundle holds no certificate")


def read_pem(pem: Pem) -> bytes:
    if isinstance(pem, bytes):
        return pem
    content = pem.read_bytes()
    if not content:  # An empty CA file must not come to mean the system's CAs.
        raise ValueError(f"{pem} is empty")
    return content


class ClientTls:
    """`context` is replaced when its files change. The constructor raises OSError or ValueError."""

    def __init__(self, authority: Pem = b"", certificate: Pem = b"", key: Pem = b"", *, verify: bool = True) -> None:
        self._sources = (authority, certificate, key)
        self._verify = verify
        self._loaded = [read_pem(source) for source in self._sources]
        self.context = client_context(*self._loaded, verify=verify)

    @property
    def authority(self) -> bytes:
        return self._loaded[0]

    def reload(self) -> None:
        """Files that cannot be used just now, as in the middle of a rotation, change nothing."""
        try:
            contents = [read_pem(source) for source in self._sources]
            if contents != self._loaded:
                self.context = client_context(*contents, verify=self._verify)
                self._loaded = contents
                log.info("Loaded the changed certificates for the API server")
        except (OSError, ValueError) as error:
            log.warning("Keeping the certificates in use, because their files cannot be loaded again: %s", error)

    def use_certificate(self, certificate: bytes, key: bytes) -> None:
        """Raises SSLError, and then changes nothing."""
        self.context = client_context(self.authority, certificate, key, verify=self._verify)
        self._sources = (self._sources[0], certificate, key)
        self._loaded = [self.authority, certificate, key]
