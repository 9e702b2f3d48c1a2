"""An OPC UA server with one object, Line1, whose variables the caller names and writes."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from asyncua import ua
from asyncua.common.utils import ServiceError
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.crypto.validator import CertificateValidator, CertificateValidatorOptions
from asyncua.server.internal_server import InternalServer
from asyncua.server.server import Server
from asyncua.server.user_managers import UserManager
from asyncua.ua.status_codes import StatusCodes
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from background import Background
from children import free_ports
from service import Service

NAMESPACE = "urn:weir:plant"
APPLICATION_URI = "urn:weir:plant:server"
_SECURE = tuple(
    ua.SecurityPolicyType[f"{policy}_{mode}"]
    for policy in ("Basic256Sha256", "Aes128Sha256RsaOaep", "Aes256Sha256RsaPss")
    for mode in ("Sign", "SignAndEncrypt")
)


@dataclass(frozen=True)
class Security:
    """All are PEM files. The server's certificate has to name `APPLICATION_URI`."""

    certificate: Path
    key: Path
    trusted: Sequence[Path]
    """The certificates of clients, or of the authorities that have signed theirs."""
    policies: Sequence[ua.SecurityPolicyType] = _SECURE


class _Gate(UserManager):
    """Decides who may have a session."""

    def __init__(self, security: Security | None, users: Mapping[str, str] | None) -> None:
        self._security, self._users = security, users
        files = security.trusted if security else ()
        self._trusted = [x509.load_pem_x509_certificate(file.read_bytes()) for file in files]

    async def check(self, certificate: x509.Certificate, client: ua.ApplicationDescription) -> None:
        options = CertificateValidatorOptions
        await CertificateValidator(options.EXT_VALIDATION | options.PEER_CLIENT)(
            certificate, client
        )
        if not self._trusts(certificate):
            raise ServiceError(StatusCodes.BadCertificateUntrusted)

    def get_user(
        self,
        iserver: InternalServer,
        username: str | None = None,
        password: str | None = None,
        certificate: bytes | None = None,
    ) -> User | None:
        # asyncua leaves out `check` for a client that sends no certificate.
        if self._security and not (
            certificate and self._trusts(x509.load_der_x509_certificate(certificate))
        ):
            return None
        if self._users is not None and (username, password) not in self._users.items():
            return None
        return User(role=UserRole.User)

    def _trusts(self, certificate: x509.Certificate) -> bool:
        return any(own == certificate or _has_signed(own, certificate) for own in self._trusted)


def _has_signed(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, InvalidSignature):
        return False
    return True


class OpcUa(Service):
    """A variable NAME has the id `ns=2;s=Line1.NAME`, and keeps its value over a restart.

    With `users`, which maps names to passwords, nobody is let in anonymously.
    """

    def __init__(
        self,
        variables: Mapping[str, tuple[ua.VariantType, Any]],
        port: int | None = None,
        security: Security | None = None,
        users: Mapping[str, str] | None = None,
    ) -> None:
        self.port = port or free_ports(1)[0]
        self.url = f"opc.tcp://127.0.0.1:{self.port}"
        self._security, self._users = security, users
        self._types = {name: kind for name, (kind, _) in variables.items()}
        self._initial = {name: ua.Variant(value, kind) for name, (kind, value) in variables.items()}
        self._values: dict[str, ua.DataValue] = {}
        self._running: tuple[Background, Server] | None = None

    def start(self) -> None:
        if self._running:
            return
        background = Background()
        try:
            self._running = background, background.run(self._serve())
        except BaseException:
            background.close()
            raise

    def stop(self) -> None:
        """As a power cut does: clients get no farewell, and their sessions are forgotten."""
        if self._running:
            (background, server), self._running = self._running, None
            background.run(_abort(server))
            background.close()

    def write(
        self,
        name: str,
        value: object,
        status: int = StatusCodes.Good,
        source_time: datetime | None = None,
    ) -> None:
        """It works while the server is stopped too. Clients see no value with a bad status."""
        now = datetime.now(UTC)
        written = ua.DataValue(
            ua.Variant(value, ua.VariantType.Null if value is None else self._types[name]),
            ua.StatusCode(ua.UInt32(status)),
            SourceTimestamp=cast(ua.DateTime, source_time or now),
            ServerTimestamp=cast(ua.DateTime, now),
        )
        self._values[name] = written
        if self._running:
            background, server = self._running
            background.run(server.write_attribute_value(_node_id(name), written))

    async def _serve(self) -> Server:
        gate = _Gate(self._security, self._users)
        server = Server(user_manager=gate)
        await server.init()
        await server.set_application_uri(APPLICATION_URI)
        server.set_endpoint(self.url)
        is_open = self._users is None
        server.set_identity_tokens(
            [ua.AnonymousIdentityToken if is_open else ua.UserNameIdentityToken]
        )
        if self._security:
            await server.load_certificate(self._security.certificate, "pem")
            await server.load_private_key(self._security.key, format="pem")
            server.set_security_policy(list(self._security.policies))
            server.set_certificate_validator(gate.check)
        else:
            server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        index = await server.register_namespace(NAMESPACE)
        line = await server.nodes.objects.add_object(f"ns={index};s=Line1", f"{index}:Line1")
        for name, initial in self._initial.items():
            await line.add_variable(_node_id(name), ua.QualifiedName(name, index), initial)
        for name, written in self._values.items():
            await server.write_attribute_value(_node_id(name), written)
        await server.start()
        return server


def _node_id(name: str) -> ua.NodeId:
    return ua.NodeId.from_string(f"ns=2;s=Line1.{name}")


async def _abort(server: Server) -> None:
    # The library's own stop can hang when a connection closes at the same time.
    if server.bserver and server.bserver._server:
        server.bserver._server.close()
    # A connection that has just been accepted needs some turns of the loop to be listed.
    await asyncio.sleep(0.05)
    for transport in list(server.iserver.asyncio_transports):
        transport.abort()
    await asyncio.sleep(0)
