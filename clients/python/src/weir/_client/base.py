"""What the clients share: a channel, deadlines, metadata and errors."""

import copy
import os
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar, Protocol, TypeVar, cast

import grpc
from google.protobuf.message import Message

from weir._client.channel import Endpoint
from weir._client.messages import AnyMessage
from weir._client.replicas import Replicas
from weir._client.tls import StrPath, read_tls
from weir.errors import from_rpc_error

READ_SECONDS = 10.0
# For changes and transfers. The analyzer gives up much sooner on one that makes no progress.
CHANGE_SECONDS = 900.0

_Self = TypeVar("_Self", bound="Client")
_Response_co = TypeVar("_Response_co", covariant=True)


class OpenStream(Protocol[_Response_co]):
    def __iter__(self) -> Iterator[_Response_co]: ...
    def __next__(self) -> _Response_co: ...
    def cancel(self) -> bool: ...


class Client:
    _SERVICE: ClassVar[str]
    _ROLE: ClassVar[str]
    _DEFAULT_ADDRESS: ClassVar[str]

    def __init__(
        self,
        address: str | None = None,
        *,
        tls_dir: StrPath | None = None,
        tls_ca: StrPath | None = None,
        token: str | None = None,
        server_name: str | None = None,
        insecure: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Connects at the first call, and again whenever it has to. Threads may share it.

        `address` is `HOST:PORT`, or several with commas between them. `tls_dir`, or else
        WEIR_TLS_DIR, is an identity from `weir certs issue`. At the analyzer, `token` or WEIR_TOKEN
        stands in for it, and needs only the fleet's ca.pem as `tls_ca` or WEIR_TLS_CA. The server's
        certificate must have the service's role, and name the host or `server_name`. Without TLS,
        an address beyond loopback needs `insecure`. `timeout`, in seconds, replaces the default
        deadline of every call that ends by itself.
        """
        is_analyzer = self._ROLE == "analyzer"
        if address is None:
            address = (is_analyzer and os.environ.get("WEIR_SERVER")) or self._DEFAULT_ADDRESS
        # A caller that names an identity must not act as another from the environment.
        if token is None and tls_dir is None and is_analyzer:
            token = os.environ.get("WEIR_TOKEN")
        if token and not is_analyzer:
            raise ValueError(f"only the analyzer takes tokens; for the {self._ROLE}, pass tls_dir")
        # gRPC would refuse it too, but with the secret in its message.
        if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise ValueError("the token is malformed; pass it as `weir token create` printed it")
        tls = read_tls(tls_dir, tls_ca, bool(token))
        endpoints = [
            Endpoint(each.strip(), self._ROLE, tls, server_name, insecure)
            for each in address.split(",")
        ]
        self.address = address
        self._replicas = Replicas(endpoints, has_leader=is_analyzer)
        self._timeout = timeout
        self._metadata = {"authorization": f"Bearer {token}"} if token else {}

    def with_options(
        self: _Self, *, timeout: float | None = None, metadata: Mapping[str, str] | None = None
    ) -> _Self:
        """A client on the same connection with another deadline, or with more metadata, such as
        `traceparent`. Closing either closes both."""
        other = copy.copy(self)
        other._timeout = self._timeout if timeout is None else timeout
        other._metadata = {**self._metadata, **(metadata or {})}
        return other

    def close(self) -> None:
        """Cancels the calls that are still open."""
        self._replicas.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"weir.{type(self).__name__}({self.address!r})"

    def _deadline(self, default: float) -> float:
        return default if self._timeout is None else self._timeout

    def _call(
        self,
        method: str,
        request: Message,
        response: type[AnyMessage],
        default_timeout: float = READ_SECONDS,
        service: str | None = None,
    ) -> AnyMessage:
        path = f"/weir.v1.{service or self._SERVICE}/{method}"
        metadata = tuple(self._metadata.items())
        channel, left = self._replicas.choose(self._deadline(default_timeout), metadata)
        call = channel.unary_unary(path, _serialize, response.FromString)
        with api_errors():
            return call(request, left, metadata)

    def _send_stream(
        self,
        method: str,
        requests: Iterator[Message],
        response: type[AnyMessage],
        default_timeout: float,
        service: str,
    ) -> AnyMessage:
        path = f"/weir.v1.{service}/{method}"
        metadata = tuple(self._metadata.items())
        channel, left = self._replicas.choose(self._deadline(default_timeout), metadata)
        call = channel.stream_unary(path, _serialize, response.FromString)
        with api_errors():
            return call(requests, left, metadata)

    def _open_stream(
        self, method: str, request: Message, response: type[AnyMessage], timeout: float | None
    ) -> OpenStream[AnyMessage]:
        path = f"/weir.v1.{self._SERVICE}/{method}"
        metadata = tuple(self._metadata.items())
        channel, left = self._replicas.choose(timeout, metadata)
        call = channel.unary_stream(path, _serialize, response.FromString)
        return cast(OpenStream[AnyMessage], call(request, left, metadata))

    def _read_stream(
        self, method: str, request: Message, response: type[AnyMessage], timeout: float | None
    ) -> Generator[AnyMessage, None, None]:
        stream = self._open_stream(method, request, response, timeout)
        try:
            with api_errors():
                yield from stream
        finally:
            stream.cancel()


@contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error) from None


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()
