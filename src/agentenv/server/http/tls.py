"""The server's certificate: the operator's, or one from an authority of its own."""

import contextlib
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from agentenv.config import Settings
from agentenv.errors import ConfigError
from agentenv.host import durable

_AUTHORITY = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "AgentENV local CA")])
_AUTHORITY_DAYS = 7300
# Some clients refuse a longer life. The certificate is issued anew at each start.
_SERVER_DAYS = 800
_PEM = serialization.Encoding.PEM


def authority_path(settings: Settings) -> Path:
    """Return where clients find the certificate of the server's own authority."""
    return settings.home_path / "ca.pem"


def _certificate_builder(
    name: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=1)
    public = key.public_key()
    return x509.CertificateBuilder(
        _AUTHORITY, name, public, x509.random_serial_number(), start, start + timedelta(days=days)
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _store(path: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    with durable.creating(path) as partial:
        partial.touch(0o600)
        partial.write_bytes(certificate.public_bytes(_PEM) + key.private_bytes(_PEM, *form))


def _authority_key(settings: Settings) -> ec.EllipticCurvePrivateKey:
    """Load the local authority's key, creating the authority on first use."""
    path = settings.home_path / "secrets" / "ca.pem"
    if not path.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        signs_certificates = x509.KeyUsage(
            False, False, False, False, False, True, True, False, False
        )
        builder = _certificate_builder(_AUTHORITY, key, _AUTHORITY_DAYS)
        builder = builder.add_extension(x509.BasicConstraints(True, 0), critical=True)
        builder = builder.add_extension(signs_certificates, critical=True)
        _store(path, key, builder.sign(key, hashes.SHA256()))
    stored = path.read_bytes()
    authority_path(settings).write_bytes(x509.load_pem_x509_certificate(stored).public_bytes(_PEM))
    loaded = serialization.load_pem_private_key(stored, None)
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded


def _alternative_name(host: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ip_address(host))
    return x509.DNSName(host)


def _issue(settings: Settings, hosts: Iterable[str]) -> Path:
    authority = _authority_key(settings)
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "AgentENV")])
    builder = _certificate_builder(name, key, _SERVER_DAYS)
    for extension in (
        x509.SubjectAlternativeName(list(map(_alternative_name, dict.fromkeys(hosts)))),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    ):
        builder = builder.add_extension(extension, critical=False)
    path = settings.home_path / "secrets" / "server.pem"
    _store(path, key, builder.sign(authority, hashes.SHA256()))
    return path


def certificate_and_key(
    settings: Settings, hosts: Iterable[str]
) -> tuple[Path | None, Path | None]:
    """Check the operator's certificate and key, or issue one for `hosts`, and return the paths.

    The key's path is None if the key is in the certificate's file, and both are None without TLS.
    """
    tls = settings.tls
    if tls.local_ca:
        return _issue(settings, hosts), None
    if tls.certificate_path:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate_path, tls.key_path, password="")
        except OSError as error:
            raise ConfigError(
                "tls.certificate_path and tls.key_path are not a PEM certificate and its key, with"
                f" no password: {error.strerror}"
            ) from None
    return tls.certificate_path, tls.key_path
