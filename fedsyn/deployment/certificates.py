"""The server's certificate and the sites' keys."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID

VALID_DAYS = 3 * 365


def new_server_identity(hosts: Iterable[str]) -> tuple[bytes, bytes, bytes]:
    """Return the authority's certificate, the server's certificate and its key, as PEM for TLS.

    The authority's key is discarded, so nobody can certify another server.
    """
    signer, key = _new_key(), _new_key()
    signing = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    authority = (
        _certificate("fedsyn authority", signer, signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signing, critical=True)
    )
    server = (
        _certificate("fedsyn server", key, signer)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
    )
    return (
        authority.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM),
        server.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def host_of(certificate: bytes) -> str:
    """Return the first host that the server's certificate is for, which sites connect to."""
    extensions = x509.load_pem_x509_certificate(certificate).extensions
    return str(extensions.get_extension_for_class(x509.SubjectAlternativeName).value[0].value)


def new_site_keys() -> tuple[bytes, bytes]:
    """A new private key and its public key, in OpenSSH's format."""
    private = _new_key().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return private, public_half(private)


def public_half(private: bytes) -> bytes:
    key = load_ssh_private_key(private, password=None).public_key()
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={subject}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=fedsyn authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=VALID_DAYS))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signed_by, critical=False)
    )


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
