"""The webhook's own certificates. Each has a new authority, whose key signs once and is never stored."""

import ipaddress
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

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
        return {str(_alternative_name(host).value) for host in hosts} <= self.hosts


def issue(hosts: Iterable[str], now: datetime, lifetime: timedelta, earlier: Iterable[Issue] = ()) -> Issue:
    signer, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    issuer = _name(f"csi-provisioner webhook CA {x509.random_serial_number() % 16**12:012x}")

    def sign(subject: x509.Name, own: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> x509.Certificate:
        public, serial = own.public_key(), x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, public, serial, now - _CLOCK_SKEW, now + lifetime)
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical=critical)
        return builder.sign(signer, hashes.SHA256())

    only_signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority = sign(issuer, signer, x509.BasicConstraints(ca=True, path_length=0), only_signs_certificates)
    certificate = sign(
        _name("csi-provisioner webhook"),
        key,
        x509.SubjectAlternativeName(dict.fromkeys(map(_alternative_name, sorted(hosts)))),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    )
    kept = dict.fromkeys(old for each in earlier for old in each.authorities if old.not_valid_after_utc > now)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Issue((authority, *kept)[:_MOST_AUTHORITIES], certificate, pem)


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
