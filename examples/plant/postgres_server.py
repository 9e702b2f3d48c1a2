"""The machine's PostgreSQL, with a database `plant` that belongs to the user `weir`."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psycopg

from children import Failure, free_ports
from daemon import Daemon, as_user
from tools import require

Rows = list[tuple[Any, ...]]


def _programs() -> Path:
    # Debian keeps the server's programs off the PATH.
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return (found[-1] if found else Path(require("initdb", "install PostgreSQL"))).resolve().parent


class Postgres(Daemon):
    """With `tls`, a certificate and its key, it takes connections both with TLS and without.

    It refuses to run as root, so under root `nobody` must be able to reach `directory`.
    """

    def __init__(
        self, directory: Path, port: int | None = None, tls: tuple[Path, Path] | None = None
    ) -> None:
        self._directory = directory.absolute()
        # SIGTERM would wait for the clients to leave.
        super().__init__(self._directory / "postgres.log", signal.SIGINT)
        self.port = port or free_ports(1)[0]
        self.url = f"postgres://weir@127.0.0.1:{self.port}/plant"
        self.password, self._admin_password = secrets.token_hex(12), secrets.token_hex(12)
        self._tls, self._is_made = tls, False
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def start(self) -> None:
        if not self._is_made:
            self._make_files()
        # Only processes die here, so nothing has to reach the disk.
        settings = ["fsync=off", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        settings += [f"port={self.port}", f"ssl={'on' if self._tls else 'off'}"]
        # A killed server would leave its segments behind in /dev/shm.
        settings += ["dynamic_shared_memory_type=mmap"]
        command = [str(_programs() / "postgres"), "-D", "data", *(f"--{own}" for own in settings)]
        self.launch(command, self._answers, self._user)
        if not self._is_made:
            self.admin(f"CREATE ROLE weir LOGIN PASSWORD '{self.password}'", "postgres")
            self.admin("CREATE DATABASE plant OWNER weir", "postgres")
            self._is_made = True

    def connect(self) -> psycopg.Connection[tuple[Any, ...]]:
        """As `weir`, for a transaction or a lock that has to last."""
        return self._connect("weir", self.password, "plant")

    def rows(self, sql: str, params: Sequence[object] = ()) -> Rows:
        with self.connect() as connection:
            return _ask(connection, sql, params)

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        """Without `params`, there may be several statements."""
        self.rows(sql, params)

    def admin(self, sql: str, database: str = "plant") -> Rows:
        with self._connect("postgres", self._admin_password, database) as connection:
            return _ask(connection, sql, ())

    def _connect(
        self, user: str, password: str, database: str
    ) -> psycopg.Connection[tuple[Any, ...]]:
        url = f"postgres://{user}@127.0.0.1:{self.port}/{database}"
        return psycopg.connect(url, password=password, autocommit=True, connect_timeout=10)

    def _answers(self) -> bool:
        try:
            return bool(self.admin("SELECT 1", "postgres"))
        except psycopg.OperationalError:
            return False

    def _make_files(self) -> None:
        if self._user:
            os.chown(self._directory, self._user.pw_uid, self._user.pw_gid)
        self._write_private("password", self._admin_password.encode())
        command = [str(_programs() / "initdb"), "--no-sync", "--auth=scram-sha-256", "--no-locale"]
        command += ["--encoding=UTF8", "--username=postgres", "--pwfile=password", "data"]
        done = subprocess.run(
            command, cwd=self._directory, capture_output=True, text=True, **as_user(self._user)
        )
        if done.returncode:
            raise Failure(f"cannot make a database in {self._directory}:\n{done.stderr.strip()}")
        if self._tls:
            for name, file in zip(("server.crt", "server.key"), self._tls, strict=True):
                self._write_private(f"data/{name}", file.read_bytes())

    def _write_private(self, name: str, content: bytes) -> None:
        file = self._directory / name
        file.touch(0o600)
        file.write_bytes(content)
        if self._user:
            shutil.chown(file, self._user.pw_uid, self._user.pw_gid)


def _ask(
    connection: psycopg.Connection[tuple[Any, ...]], sql: str, params: Sequence[object]
) -> Rows:
    # With no parameters at all, a percent sign needs no escape.
    cursor = connection.execute(sql.encode(), params or None)
    return cursor.fetchall() if cursor.description else []
