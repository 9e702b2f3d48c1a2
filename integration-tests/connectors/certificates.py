"""Makes certificates for TLS and for OPC UA, as PEM files with keys in PKCS #8."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from opcua_server import APPLICATION_URI

CLIENT_URI = "urn:weir:plant:client"
_LOOPBACK = (x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1")))


class Identity(NamedTuple):
    certificate: Path
    key: Path


class Certificates:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.ca = self.authority("ca")
        self.other_ca = self.authority("other-ca")
        self.server = self.issue("server", self.ca)
        self.client = self.issue("client", self.ca)
        self.opcua_server = self.issue("opcua-server", uri=APPLICATION_URI)
        self.opcua_client = self.issue("opcua-client", uri=CLIENT_URI)
        self.opcua_signed_server = self.issue("opcua-signed-server", self.ca, APPLICATION_URI)
        self.opcua_signed_client = self.issue("opcua-signed-client", self.ca, CLIENT_URI)

    def authority(self, name: str) -> Identity:
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        return self._make(name, None, [constraints, _usage(signs_certificates=True)], 30)

    def issue(
        self, name: str, issuer: Identity | None = None, uri: str | None = None, days: int = 30
    ) -> Identity:
        """For a server or a client on loopback. It is self-signed if it has no issuer.

        It ends `days` from now, so with -1 it has expired.
        """
        # Some OPC UA stacks take the first name for the application's URI.
        names = [*([x509.UniformResourceIdentifier(uri)] if uri else []), *_LOOPBACK]
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        extensions = [
            x509.BasicConstraints(ca=False, path_length=None),
            _usage(signs_certificates=issuer is None),
            x509.ExtendedKeyUsage(purposes),
            x509.SubjectAlternativeName(names),
        ]
        return self._make(name, issuer, extensions, days)

    def _make(
        self, name: str, issuer: Identity | None, extensions: list[x509.ExtensionType], days: int
    ) -> Identity:
        key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        signer, signer_name = _load(issuer) if issuer else (key, subject)
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=signer_name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now + timedelta(days=min(days, 0) - 1),
            not_valid_after=now + timedelta(days=days),
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ]
        for extension in [*extensions, *identifiers]:
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, is_critical)
        made = Identity(self.directory / f"{name}.pem", self.directory / f"{name}-key.pem")
        pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        made.certificate.write_bytes(builder.sign(signer, hashes.SHA256()).public_bytes(pem))
        made.key.touch(0o600)
        made.key.write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
        return made


def _load(issuer: Identity) -> tuple[rsa.RSAPrivateKey, x509.Name]:
    key = serialization.load_pem_private_key(issuer.key.read_bytes(), None)
    assert isinstance(key, rsa.RSAPrivateKey)
    return key, x509.load_pem_x509_certificate(issuer.certificate.read_bytes()).subject


def _usage(signs_certificates: bool) -> x509.KeyUsage:
    """OPC UA asks for the first four."""
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=True,
        key_encipherment=True,
        data_encipherment=True,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )
