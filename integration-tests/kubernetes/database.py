"""PostgreSQL with TLS, for replicated analyzers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emulated import postgres, runtime
from emulated.network import Sandbox
from support import WEIR, run, until


@contextmanager
def database(home: Path, sandbox: Sandbox, hosts: Path) -> Iterator[tuple[str, Path]]:
    """The URL and the authority of a server outside the cluster."""
    image = runtime.image("postgres:17")
    run(WEIR, "certs", "init", "--dir", home)
    run(WEIR, "certs", "issue", "service", "tls", "--dir", home, "--host", sandbox.address)
    (home / "data").mkdir()
    for path in [home / "data", home / "tls", *(home / "tls").iterdir()]:
        os.chown(path, *image.user)
    tls = ["--ssl=on", "--ssl_cert_file=/tls/cert.pem", "--ssl_key_file=/tls/key.pem"]
    env = {"POSTGRES_USER": "weir", "POSTGRES_PASSWORD": "secret"}
    mounts = [(home / "data", postgres.DATA, False), (home / "tls", "/tls", True)]
    spec = runtime.Spec(image.entrypoint + tls, env, image.user, image.directory, mounts)
    server = runtime.Container(spec, sandbox, hosts, home / "store.log")
    try:
        until(lambda: server.execute("pg_isready", "--host=127.0.0.1").returncode == 0)
        yield f"postgres://weir:secret@{sandbox.address}/weir", home / "ca.pem"
    finally:
        server.stop(0)
