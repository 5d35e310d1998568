"""The server's TLS certificate: the user's own, or a self-signed one whose hash is the links' pin."""

import datetime
import ipaddress
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rl_server.config.settings import Settings
from rl_server.storage.data_folder import write_atomically
from rl_shared.errors import InputError
from rl_shared.protocol.link import pin_of


class Identity(NamedTuple):
    """The certificate, ready for use. It is loaded at the start, and then the event loop uses it."""

    context: ssl.SSLContext
    pin: str | None
    """None for a certificate from an authority, so that join links still work after it is renewed."""


def is_on(settings: Settings, bound_host: str) -> bool:
    private = settings.tls.certificate is None and ipaddress.ip_address(bound_host).is_loopback
    return settings.tls.mode == "on" or (settings.tls.mode == "auto" and not private)


def identity(settings: Settings, bound_host: str) -> Identity | None:
    """Loads the certificate, and creates it first if needed. Returns None if TLS is off."""
    certificate, key = settings.tls.certificate, settings.tls.key
    if key is not None and certificate is None:
        raise InputError("tls.key is set, so tls.certificate must be set too")
    if not is_on(settings, bound_host):
        return None
    if certificate is None:
        certificate, key = settings.data_dir / "certificate.pem", settings.data_dir / "key.pem"
        if not certificate.exists():
            _create_self_signed(certificate, key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # No client resumes a session, and tickets would double the handshake's bytes.
    try:
        context.load_cert_chain(certificate, key, password="")
        own = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
    except (OSError, ValueError) as error:
        files = f"the certificate {certificate} with the key {key or certificate}"
        raise InputError(
            f"cannot use {files}: {error}. They must be PEM, match, and have no password"
        ) from error
    pin = pin_of(own.public_bytes(serialization.Encoding.DER))
    return Identity(context, pin if own.issuer == own.subject else None)


def _create_self_signed(certificate: Path, key: Path) -> None:
    secret, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=rl-server")
    # Games check only the pin. The host names are for `curl --cacert` on this machine.
    hosts = sorted({"localhost", socket.gethostname().encode("ascii", "ignore").decode()})
    names = [
        *map(x509.DNSName, hosts),
        *(x509.IPAddress(ipaddress.ip_address(ip)) for ip in ("127.0.0.1", "::1")),
    ]
    validity = datetime.datetime(2020, 1, 1), datetime.datetime(9999, 12, 31, 23, 59, 59)
    signed = (
        x509.CertificateBuilder(name, name, secret.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(secret, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    write_atomically(
        key, secret.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    write_atomically(certificate, signed.public_bytes(pem))
