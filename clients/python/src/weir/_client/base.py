"""What the clients share: a channel, deadlines, metadata and errors."""

import copy
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar, Protocol, TypeVar, cast

import grpc
from google.protobuf.message import Message

from weir._client.channel import StrPath, open_channel
from weir._client.messages import AnyMessage
from weir.errors import from_rpc_error

READ_SECONDS = 10.0

_Self = TypeVar("_Self", bound="Client")
_Response_co = TypeVar("_Response_co", covariant=True)


class OpenStream(Protocol[_Response_co]):
    def __iter__(self) -> Iterator[_Response_co]: ...
    def __next__(self) -> _Response_co: ...
    def cancel(self) -> bool: ...


class Client:
    _SERVICE: ClassVar[str]
    _DEFAULT_ADDRESS: ClassVar[str]

    def __init__(
        self,
        address: str | None = None,
        *,
        tls_dir: StrPath | None = None,
        server_name: str | None = None,
        insecure: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Connects at the first call, and again whenever it has to. Threads may share it.

        `address` is `HOST:PORT`. `tls_dir`, or else WEIR_TLS_DIR, is an identity from `weir certs
        issue`; the server's certificate must then name the host, or `server_name`. Without TLS,
        an address beyond loopback needs `insecure`. `timeout`, in seconds, replaces the default
        deadline of every call that ends by itself.
        """
        self.address = self._default_address() if address is None else address
        self._channel = open_channel(self.address, tls_dir, server_name, insecure)
        self._timeout = timeout
        self._metadata: dict[str, str] = {}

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
        self._channel.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"weir.{type(self).__name__}({self.address!r})"

    def _default_address(self) -> str:
        return self._DEFAULT_ADDRESS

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
        call = self._channel.unary_unary(path, _serialize, response.FromString)
        with api_errors():
            return call(request, self._deadline(default_timeout), tuple(self._metadata.items()))

    def _send_stream(
        self,
        method: str,
        requests: Iterator[Message],
        response: type[AnyMessage],
        default_timeout: float,
        service: str,
    ) -> AnyMessage:
        path = f"/weir.v1.{service}/{method}"
        call = self._channel.stream_unary(path, _serialize, response.FromString)
        with api_errors():
            return call(requests, self._deadline(default_timeout), tuple(self._metadata.items()))

    def _open_stream(
        self, method: str, request: Message, response: type[AnyMessage], timeout: float | None
    ) -> OpenStream[AnyMessage]:
        path = f"/weir.v1.{self._SERVICE}/{method}"
        call = self._channel.unary_stream(path, _serialize, response.FromString)
        return cast(OpenStream[AnyMessage], call(request, timeout, tuple(self._metadata.items())))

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
