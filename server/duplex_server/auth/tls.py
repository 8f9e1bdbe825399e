"""The certificate for HTTPS: the operator's, or one that the server signs itself."""

import hashlib
import ipaddress
import os
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from duplex_model.errors import StartupError
from duplex_model.hub import cache_folder

_LIFETIME = timedelta(days=365)
_RENEWAL = timedelta(days=30)


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path | None = None  # None: it is in `chain`

    def check(self) -> None:
        """Raises `StartupError` unless the files hold a usable certificate and key."""
        fix = "Give --tls-cert a certificate chain and --tls-key its private key, both in PEM and not encrypted."

        def refuse_password() -> str:
            raise StartupError(f"The private key in {self.key or self.chain} is encrypted.", fix)

        try:
            for path in filter(None, (self.chain, self.key)):
                path.open("rb").close()  # OpenSSL would not say which file it cannot read
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.chain, self.key, refuse_password)
        except ssl.SSLError as error:
            problem = "is not the key of" if "MISMATCH" in str(error) else "has no private key in PEM for"
            if b"BEGIN CERTIFICATE" not in self.chain.read_bytes():
                raise StartupError(f"{self.chain} has no certificate in PEM.", fix) from None
            raise StartupError(f"{self.key or self.chain} {problem} the certificate in {self.chain}.", fix) from None
        except OSError as error:
            raise StartupError(f"Cannot read {error.filename}: {error.strerror}.", fix) from None


def self_signed(addresses: Sequence[str], now: datetime | None = None) -> Certificate:
    """Covers these addresses and loopback. It is cached, so that a browser asks about it only once."""
    now, addresses = now or datetime.now(UTC), sorted({"127.0.0.1", "::1", *addresses})
    path = cache_folder() / "tls" / f"{hashlib.sha256(repr(addresses).encode()).hexdigest()[:16]}.pem"
    if not _valid_at(path, now + _RENEWAL):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=path.parent)  # which only its owner can read
            with os.fdopen(descriptor, "wb") as file:
                file.write(_sign(addresses, now))
            Path(partial).replace(path)
        except OSError as error:
            cause = f"Cannot write a certificate to {path.parent}: {error.strerror}."
            raise StartupError(cause, "Point DUPLEX_CACHE at a folder that can be written.") from None
    return Certificate(path)


def _valid_at(path: Path, moment: datetime) -> bool:
    from cryptography import x509

    try:
        return x509.load_pem_x509_certificate(path.read_bytes()).not_valid_after_utc > moment
    except (OSError, ValueError):
        return False


def _sign(addresses: Sequence[str], now: datetime) -> bytes:
    """A new key and then its certificate, in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Duplex Server")])
    hosts = [x509.DNSName("localhost"), *(x509.IPAddress(ipaddress.ip_address(each)) for each in addresses)]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # a phone's clock may be behind
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
