"""Opens a socket by the way that gRPC takes, since a proxy may be the only way to a server."""

import os
import socket
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def connect(host: str, port: int, timeout: float) -> socket.socket:
    proxy = urlsplit(_first_set("grpc_proxy", "https_proxy", "http_proxy"))
    exempt = _first_set("no_grpc_proxy", "no_proxy").replace(",", " ").split()
    is_direct = is_loopback(host) or any(_covers(entry, host) for entry in exempt)
    if is_direct or proxy.scheme != "http" or not proxy.hostname:
        return socket.create_connection((host, port), timeout)
    user = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {user}"} if proxy.username else {}
    with closing(HTTPConnection(proxy.hostname, proxy.port or 443, timeout)) as tunnel:
        tunnel.set_tunnel(host, port, headers)
        try:
            tunnel.connect()
        except HTTPException as error:
            raise OSError(f"the proxy's answer is not HTTP: {error!r}") from None
        connection: socket.socket = tunnel.sock.dup()
        return connection


def _first_set(*variables: str) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _covers(entry: str, host: str) -> bool:
    try:
        return ip_address(host) in ip_network(entry, strict=False)
    except ValueError:
        return host.lower().endswith(entry.lower())
