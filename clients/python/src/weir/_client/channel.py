"""Opens a channel by the rules of the `weir` command: mutual TLS, or plaintext on loopback."""

import os
import re
from ipaddress import ip_address
from pathlib import Path

import grpc

StrPath = str | os.PathLike[str]

_ADDRESS = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\d{1,5})/?", re.ASCII
)
_TLS_FILES = {"WEIR_TLS_CA": "ca.pem", "WEIR_TLS_CERT": "cert.pem", "WEIR_TLS_KEY": "key.pem"}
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


def open_channel(
    address: str, tls_dir: StrPath | None, server_name: str | None, insecure: bool
) -> grpc.Channel:
    """Nothing is dialled until the first call."""
    parts = _ADDRESS.fullmatch(address)
    if not parts or not 0 < int(parts["port"]) < 65536:
        raise ValueError(f"{address!r} is not an address; write it as HOST:PORT")
    target, local = f"dns:///{parts['host']}:{parts['port']}", _is_loopback(parts["host"])
    # A proxy from the environment would take the call off this machine.
    options = _OPTIONS | ({"grpc.enable_http_proxy": 0} if local else {})

    if credentials := _read_credentials(tls_dir):
        if server_name:
            options["grpc.ssl_target_name_override"] = server_name
        return grpc.secure_channel(target, credentials, list(options.items()))
    if parts["scheme"] == "https" or server_name:
        raise ValueError(f"TLS to {address} needs a certificate; pass tls_dir")
    if not (local or insecure or os.environ.get("WEIR_INSECURE") == "true"):
        raise ValueError(
            f"{address} is beyond loopback, and calls would be plaintext;"
            " pass tls_dir, or insecure=True to allow that"
        )
    return grpc.insecure_channel(target, list(options.items()))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _read_credentials(tls_dir: StrPath | None) -> grpc.ChannelCredentials | None:
    # A caller that names an identity must not get parts of another from the environment.
    environment = os.environ if tls_dir is None else {}
    directory = environment.get("WEIR_TLS_DIR") or tls_dir
    paths = [
        environment.get(variable) or (directory and Path(directory, name))
        for variable, name in _TLS_FILES.items()
    ]
    if tls_dir is None and not any(paths):
        return None
    contents = [Path(path).read_bytes() for path in paths if path]
    if len(contents) < len(paths):
        raise ValueError(f"TLS needs tls_dir or WEIR_TLS_DIR, or all of {', '.join(_TLS_FILES)}")
    authorities, certificate, key = contents
    return grpc.ssl_channel_credentials(authorities, key, certificate)
