"""Reads an identity, and checks the role in a server's certificate."""

import os
import re
import socket
import ssl
from pathlib import Path
from typing import Any

import grpc

StrPath = str | os.PathLike[str]

_FILES = {"WEIR_TLS_CA": "ca.pem", "WEIR_TLS_CERT": "cert.pem", "WEIR_TLS_KEY": "key.pem"}
_ROLES = "admin|viewer|scraper|analyzer|monitor|planner|tuner|service|agent"
_UNIT = re.compile(rf"weir-({_ROLES})(\?.*)?")
_SPIFFE_ID = re.compile(rf"spiffe://[^/]*/weir/({_ROLES})([/?].*)?")


class Tls:
    """gRPC for Python has no hook to look at a server's certificate. So a handshake of our own
    checks the role, and gRPC then trusts only certificates that have passed, not their issuer."""

    def __init__(self, authorities: StrPath, identity: tuple[StrPath, StrPath] | None) -> None:
        self._certificate = Path(identity[0]).read_bytes() if identity else None
        self._key = Path(identity[1]).read_bytes() if identity else None
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # gRPC checks the name.
        self._context.check_hostname = False
        self._context.set_alpn_protocols(["h2"])
        try:
            self._context.load_verify_locations(
                cadata=Path(authorities).read_text("ascii", "ignore")
            )
            if identity:
                self._context.load_cert_chain(*identity, password="")
        except (ssl.SSLError, ValueError) as error:
            raise ValueError(f"the files for TLS are not usable: {error}") from None

    def check(self, connection: socket.socket, name: str, role: str) -> bytes:
        """Returns the server's certificate in PEM, or raises `OSError` if it will not do."""
        with self._context.wrap_socket(connection, server_hostname=name) as secured:
            roles = _roles(secured.getpeercert() or {})
            certificate = secured.getpeercert(binary_form=True) or b""
        if roles not in ({role}, {"service"}):
            found = " and ".join(sorted(roles)) or "none"
            raise OSError(f"the role in the server's certificate is {found}, and not {role}")
        return ssl.DER_cert_to_PEM_cert(certificate).encode()

    def trusting(self, certificates: set[bytes]) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(b"".join(certificates), self._key, self._certificate)


def read_tls(tls_dir: StrPath | None, tls_ca: StrPath | None, has_token: bool) -> Tls | None:
    """Returns None for plaintext, which it never does for a token."""
    # A caller that names an identity must not get parts of another from the environment.
    environment = os.environ if tls_dir is None else {}
    directory = environment.get("WEIR_TLS_DIR") or tls_dir
    authorities, certificate, key = (
        environment.get(variable) or (directory and Path(directory, name))
        for variable, name in _FILES.items()
    )
    authorities = authorities if tls_ca is None else tls_ca
    if has_token:
        if not authorities:
            raise ValueError("a token is sent only over TLS; pass the fleet's ca.pem as tls_ca")
        return Tls(authorities, None)
    if authorities and certificate and key:
        return Tls(authorities, (certificate, key))
    # Whoever is about to sign in has neither a certificate nor a token.
    if tls_ca and not (certificate or key):
        return Tls(tls_ca, None)
    if tls_dir is None and tls_ca is None and not (authorities or certificate or key):
        return None
    raise ValueError(f"TLS needs tls_dir or WEIR_TLS_DIR, a token, or all of {', '.join(_FILES)}")


def _roles(certificate: dict[str, Any]) -> set[str]:
    subject = [pair for part in certificate.get("subject", ()) for pair in part]
    names = certificate.get("subjectAltName", ())
    matches = [_UNIT.fullmatch(text) for kind, text in subject if kind == "organizationalUnitName"]
    matches += [_SPIFFE_ID.fullmatch(text) for kind, text in names if kind == "URI"]
    return {match[1] for match in matches if match}
