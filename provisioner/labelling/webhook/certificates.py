"""The webhook's own certificates. Each has a new authority, whose key signs once and is never stored."""

import secrets
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from provisioner.certificates import Issuer, alternative_name

_CLOCK_SKEW = timedelta(minutes=5)
_MOST_AUTHORITIES = 4
_FIELDS = ("ca.crt", "tls.crt", "tls.key")


class Issue(NamedTuple):
    """`authorities` has the certificate's own first, then those of earlier ones that a replica may still serve."""

    authorities: tuple[x509.Certificate, ...]
    certificate: x509.Certificate
    key: bytes

    @classmethod
    def read(cls, data: Mapping[str, bytes]) -> "Issue | None":
        """None unless a Secret's data holds a certificate with its key and its authority."""
        try:
            bundle, chain, key = (data[field] for field in _FIELDS)
            authorities, certificate = x509.load_pem_x509_certificates(bundle), x509.load_pem_x509_certificate(chain)
            certificate.verify_directly_issued_by(authorities[0])
            certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
            paired = load_pem_private_key(key, None).public_key() == certificate.public_key()
        except (KeyError, ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound):
            return None
        return cls(tuple(authorities), certificate, key) if paired else None

    @property
    def data(self) -> dict[str, bytes]:
        return dict(zip(_FIELDS, (self.bundle, self.chain, self.key), strict=True))

    @property
    def bundle(self) -> bytes:
        return b"".join(authority.public_bytes(Encoding.PEM) for authority in self.authorities)

    @property
    def chain(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    @property
    def hosts(self) -> set[str]:
        names = self.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return {str(name.value) for name in names}

    @property
    def renewal(self) -> datetime:
        """When a third of its life is left."""
        end = self.certificate.not_valid_after_utc
        return end - (end - self.certificate.not_valid_before_utc - _CLOCK_SKEW) / 3

    def covers(self, hosts: Iterable[str]) -> bool:
        return {str(alternative_name(host).value) for host in hosts} <= self.hosts


def issue(hosts: Iterable[str], now: datetime, lifetime: timedelta, earlier: Iterable[Issue] = ()) -> Issue:
    name = f"csi-provisioner webhook CA {secrets.token_hex(6)}"
    issuer = Issuer(name, now - _CLOCK_SKEW, now + lifetime)
    certificate, key = issuer.server("csi-provisioner webhook", sorted(hosts))
    kept = dict.fromkeys(old for each in earlier for old in each.authorities if old.not_valid_after_utc > now)
    return Issue((issuer.certificate, *kept)[:_MOST_AUTHORITIES], certificate, key)
