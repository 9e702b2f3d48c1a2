"""Reaches one address by the rules of the `weir` command: TLS, or plaintext on loopback."""

import os
import re
import threading
import time

import grpc
from google.protobuf.empty_pb2 import Empty

from weir._client.proxy import connect, is_loopback
from weir._client.tls import Tls
from weir.errors import DeadlineExceeded, Unavailable, from_rpc_error

_ADDRESS = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\d{1,5})/?", re.ASCII
)
_OPTIONS: dict[str, int | str] = {
    # A status has every pipeline of the fleet in it.
    "grpc.max_receive_message_length": 256 << 20,
    # An error's details travel in a trailer, and gRPC drops some calls from 8 KiB on.
    "grpc.max_metadata_size": 64 << 10,
    # Without pings, a quiet stream never learns that its server has gone.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # By default a server that is back may go unnoticed for two minutes, even by a new channel.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 2_000,
    "grpc.use_local_subchannel_pool": 1,
}
# Behind a load balancer, each handshake may show another server's certificate.
_HANDSHAKES = 8


class Endpoint:
    """Nothing is dialled until the first call."""

    def __init__(
        self, address: str, role: str, tls: Tls | None, server_name: str | None, insecure: bool
    ) -> None:
        parts = _ADDRESS.fullmatch(address)
        if not parts or not 0 < int(parts["port"]) < 65536:
            raise ValueError(f"{address!r} is not an address; write it as HOST:PORT")
        self._address, self._role, self._tls = address, role, tls
        self._host, self._port = parts["host"].strip("[]"), int(parts["port"])
        self._name = server_name or self._host
        self._target, local = f"dns:///{parts['host']}:{self._port}", is_loopback(self._host)
        # A proxy from the environment would take the call off this machine.
        options = _OPTIONS | ({"grpc.enable_http_proxy": 0} if local else {})
        if server_name:
            options["grpc.ssl_target_name_override"] = server_name
        self._options = list(options.items())
        self._certificates: set[bytes] = set()
        self._lock, self._is_closed = threading.Lock(), False
        # Under TLS there is none until a certificate has passed.
        self.channel: grpc.Channel | None = None

        if tls:
            return
        if parts["scheme"] == "https" or server_name:
            raise ValueError(f"TLS to {address} needs a certificate; pass tls_dir")
        if not (local or insecure or os.environ.get("WEIR_INSECURE") == "true"):
            raise ValueError(
                f"{address} is beyond loopback, and calls would be plaintext;"
                " pass tls_dir, or insecure=True to allow that"
            )
        self.channel = grpc.insecure_channel(self._target, self._options)

    def reach(self, ends_at: float) -> grpc.Channel:
        """Returns a channel on which the server has just answered."""
        failure = "no certificate has passed"
        for _ in range(_HANDSHAKES):
            if channel := self.channel:
                check = channel.unary_unary(
                    "/grpc.health.v1.Health/Check", Empty.SerializeToString, Empty.FromString
                )
                try:
                    check(Empty(), seconds_until(ends_at))
                    return channel
                except grpc.RpcError as refusal:
                    error = from_rpc_error(refusal)
                if isinstance(error, DeadlineExceeded):
                    raise error
                # A refusal is an answer too, and the call itself will get its own.
                if not isinstance(error, Unavailable):
                    return channel
                failure = error.message
            if not self._tls:
                break
            try:
                # The server may have renewed its certificate.
                self._learn_certificate(self._tls, ends_at)
            except OSError as cause:
                failure = str(cause)
                break
        raise Unavailable(grpc.StatusCode.UNAVAILABLE, f"{self._address}: {failure}")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self.channel:
                self.channel.close()

    def _learn_certificate(self, tls: Tls, ends_at: float) -> None:
        with connect(self._host, self._port, seconds_until(ends_at)) as connection:
            certificate = tls.check(connection, self._name, self._role)
        with self._lock:
            if self._is_closed:
                raise OSError("the client is closed")
            if certificate not in self._certificates:
                self._certificates.add(certificate)
                # Other threads may still use the old channel, which closes once it is collected.
                credentials = tls.trusting(self._certificates)
                self.channel = grpc.secure_channel(self._target, credentials, self._options)


def seconds_until(moment: float) -> float:
    """It is never 0, which to a socket means something other than a timeout."""
    return max(moment - time.monotonic(), 0.001)
