"""The servers that only the tests need, and a proxy with which to spoil a network."""

import asyncio
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from background import Background
from children import Failure, free_ports
from daemon import Daemon, listens
from service import Service
from tools import cache, note, require, run

_INFLUX_CONFIG = """\
reporting-enabled = false
reporting-disabled = true
bind-address = "127.0.0.1:{backup_port}"
[meta]
dir = "meta"
[data]
dir = "data"
wal-dir = "wal"
query-log-enabled = false
[monitor]
store-enabled = false
[http]
bind-address = "127.0.0.1:{port}"
"""


class Mosquitto(Daemon):
    """It lets anyone in, and forgets all when it stops."""

    def __init__(self, directory: Path, port: int | None = None) -> None:
        super().__init__(directory.absolute() / "mosquitto.log")
        self.port = port or free_ports(1)[0]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"mqtt://{self.address}"

    def start(self) -> None:
        config = self.log.with_name("mosquitto.conf")
        lines = [f"listener {self.port} 127.0.0.1", "allow_anonymous true", "max_queued_messages 0"]
        config.write_text("\n".join([*lines, ""]))
        # Debian keeps it off the PATH of all but root.
        program = shutil.which("mosquitto", path="/usr/sbin")
        program = program or require("mosquitto", "install Mosquitto")
        self.launch([program, "-c", config], lambda: listens(self.port))


def influxd() -> Path:
    """The one on PATH, or else Debian's, which is only unpacked so that no service starts."""
    if found := shutil.which("influxd"):
        return Path(found)
    program = cache() / "influxd"
    if not program.exists():
        apt = require("apt-get", "put the `influxd` of InfluxDB 1 on PATH")
        note("Fetching InfluxDB.")
        with tempfile.TemporaryDirectory(dir=program.parent) as folder:
            scratch = Path(folder)
            # A new machine has no list of packages yet.
            if os.geteuid() == 0 and not any(Path("/var/lib/apt/lists").glob("*_Packages*")):
                run("list Debian's packages", apt, "update")
            run("fetch InfluxDB", apt, "download", "influxdb", cwd=scratch)
            run("unpack InfluxDB", "dpkg-deb", "--extract", next(scratch.glob("*.deb")), scratch)
            (scratch / "usr/bin/influxd").rename(program)
    return program


class InfluxDB(Daemon):
    """Version 1, which takes lines at `/write?db=NAME`."""

    def __init__(self, directory: Path, port: int | None = None) -> None:
        super().__init__(directory.absolute() / "influxdb.log")
        usual, self._backup_port = free_ports(2)
        self.port = port or usual
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self) -> None:
        config = self.log.with_name("influxdb.conf")
        config.write_text(_INFLUX_CONFIG.format(port=self.port, backup_port=self._backup_port))
        self.launch([influxd(), "run", "-config", config], lambda: listens(self.port))

    def create_database(self, db: str) -> None:
        self.query(db, f'CREATE DATABASE "{db}"')

    def write(self, db: str, lines: str) -> None:
        self._post(f"write?{urlencode({'db': db})}", lines)

    def query(self, db: str, q: str) -> list[dict[str, Any]]:
        """The rows of all series, with their tags, and with `time` in nanoseconds."""
        answer = self._post("query", urlencode({"db": db, "q": q, "epoch": "ns"}))
        rows = []
        for result in json.loads(answer)["results"]:
            if "error" in result:
                raise Failure(f"InfluxDB refused `{q}`: {result['error']}")
            for series in result.get("series", []):
                for values in series.get("values", []):
                    row = dict(zip(series["columns"], values, strict=True))
                    rows.append(series.get("tags", {}) | row)
        return rows

    def _post(self, path: str, body: str) -> bytes:
        opener = build_opener(ProxyHandler({}))
        try:
            with opener.open(f"{self.url}/{path}", body.encode(), timeout=60) as response:
                return bytes(response.read())
        except HTTPError as error:
            raise Failure(f"InfluxDB answered {error.code}: {error.read().decode()}") from error


class Link(Service):
    """A TCP proxy from `port` to the port `target`, both on loopback."""

    def __init__(self, target: int, port: int | None = None) -> None:
        self.target, self.port = target, port or free_ports(1)[0]
        self.address = f"127.0.0.1:{self.port}"
        self._background = Background()
        self._listener: asyncio.Server | None = None
        self._writers: set[asyncio.StreamWriter] = set()
        self._flows = asyncio.Event()

    def cut(self) -> None:
        """Drops the connections with all that they hold, and refuses new ones."""
        self._background.run(self._cut())

    def stall(self) -> None:
        """Passes nothing and closes nothing. What is sent meanwhile arrives after `mend`."""
        self._background.run(self._open(flows=False))

    def mend(self) -> None:
        self._background.run(self._open(flows=True))

    def start(self) -> None:
        self.mend()

    def stop(self) -> None:
        if self._listener:
            self.cut()

    def close(self) -> None:
        self.stop()
        self._background.close()

    async def _cut(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        for writer in self._writers:
            writer.transport.abort()

    async def _open(self, flows: bool) -> None:
        (self._flows.set if flows else self._flows.clear)()
        if not self._listener:
            self._listener = await asyncio.start_server(self._join, "127.0.0.1", self.port)

    async def _join(self, near_reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        writers = {near}
        self._writers |= writers
        # The event loop would log a cancelled handler as an error.
        with suppress(OSError, asyncio.CancelledError):
            await self._flows.wait()
            far_reader, far = await asyncio.open_connection("127.0.0.1", self.target)
            writers.add(far)
            self._writers.add(far)
            if self._listener and not near.is_closing():
                await asyncio.gather(self._pass(near_reader, far), self._pass(far_reader, near))
        self._writers -= writers
        for writer in writers:
            writer.close()

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(65536):
                await self._flows.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        await self._flows.wait()
        writer.close()
