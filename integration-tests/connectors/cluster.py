"""Weir's services and three agents, each a process that a test can kill."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from children import Failure, free_ports
from daemon import Daemon, kill_tree, listens
from servers import Link
from service import Service

T = TypeVar("T")
Json = dict[str, Any]

NODES = {"edge-1": ("plant", "edge"), "cloud-1": ("cloud", "cloud"), "cloud-2": ("cloud", "cloud")}
_ROLES = ("monitor", "planner", "tuner", "analyzer")
_CALL_SECONDS = 120


def wait_for(function: Callable[[], T], timeout: float = 60, until: Callable[[T], Any] = bool) -> T:
    """The first value that `until` accepts. A failed assertion in `function` means not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            value = function()
            if until(value):
                return value
            last = repr(value)
        except AssertionError as error:
            last = f"a failed assertion: {error}"
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s in vain; the last was {last[:4000]}")
        time.sleep(0.1)


class _Program(Daemon):
    def __init__(self, log: Path, command: Sequence[str], port: int) -> None:
        super().__init__(log)
        self._command, self._port = [*command, f"--listen=127.0.0.1:{port}"], port

    def start(self) -> None:
        self.launch(self._command, lambda: listens(self._port))


class Cluster(Service):
    """Pipelines may use the files in `work`, and name those in `secrets`.

    `binaries` gives a node another `weir` or a `weir-agent`, and `flags` gives a node or a service
    more flags. With `linked`, all that edge-1 exchanges with other agents goes through `link`.
    """

    def __init__(
        self,
        directory: Path,
        binaries: Mapping[str, Path] | None = None,
        linked: bool = False,
        lost_after: str = "5s",
        flags: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.directory = directory.absolute()
        self.work, self.secrets = self.directory / "work", self.directory / "secrets"
        for folder in (self.work, self.secrets):
            folder.mkdir(parents=True, exist_ok=True)
        self._held = ExitStack()
        self.binary = self._keep_binary()
        names = (*_ROLES, *NODES)
        *ports, link_port = free_ports(len(names) + 1)
        self._ports = dict(zip(names, ports, strict=True))
        self.server = f"127.0.0.1:{self._ports['analyzer']}"
        self.link: Link | None = None
        commands = {role: [str(self.binary), role] for role in _ROLES}
        commands["analyzer"] += [f"--data-dir={self.directory}/analyzer", "--interval=2s"]
        commands["analyzer"] += [f"--lost-after={lost_after}"]
        commands["analyzer"] += self._calling("monitor", "planner", "tuner")
        for node in NODES:
            commands[node] = self._agent(node, (binaries or {}).get(node, self.binary))
        if linked:
            commands["edge-1"] += self._lay_link(link_port)
        for name, more in (flags or {}).items():
            commands[name] += more
        self._programs = {
            name: _Program(self.directory / f"{name}.log", command, self._ports[name])
            for name, command in commands.items()
        }

    def start(self) -> None:
        """Also brings back whatever a test has killed or cut."""
        if self.link:
            self.link.mend()
        for program in self._programs.values():
            program.start()
        wait_for(self.nodes, until=lambda states: states == dict.fromkeys(NODES, "ready"))

    def stop(self) -> None:
        for program in reversed(self._programs.values()):
            program.kill()

    def close(self) -> None:
        self.stop()
        self._held.close()

    def run(self, *args: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [self.binary, *args],
            cwd=self.work,
            env={**os.environ, "WEIR_SERVER": self.server},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CALL_SECONDS,
        )
        if check and done.returncode:
            raise Failure(f"`weir {args[0]}` failed: {(done.stderr + done.stdout).strip()}")
        return done

    def call(self, *args: str | Path) -> Json:
        """What the command prints with `--json`."""
        report: Json = json.loads(self.run(*args, "--json").stdout)
        return report

    def apply(
        self, pipeline: Json, *flags: str, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Carried files are looked for in `work`. A `Path` in the pipeline is written as text."""
        file = self.work / f"{pipeline['name']}.pipeline.json"
        file.write_text(json.dumps(pipeline, indent=2, default=os.fspath))
        return self.run("apply", file, *flags, check=check)

    def status(self, name: str) -> Json:
        status: Json = self.call("status", name)["pipelines"][0]
        return status

    def delete(self, name: str) -> None:
        self.run("delete", name)

    def reset(self) -> None:
        """Brings back every node, and deletes every pipeline."""
        self.start()
        pipelines = self.call("status")["pipelines"]
        for name in {own["instance_of"] or own["name"] for own in pipelines}:
            self.delete(name)

    def secret(self, name: str, text: str) -> dict[str, str]:
        (self.secrets / name).write_text(text)
        return {"file": str(self.secrets / name)}

    def nodes(self) -> dict[str, str]:
        """The state of each."""
        return {node["name"]: node["state"] for node in self.call("node", "list")["nodes"]}

    def log(self, name: str) -> str:
        return self._programs[name].log.read_text(errors="replace")

    def kill_node(self, name: str) -> None:
        """Kills the agent and its workers at once, and leaves its disk as it is."""
        self._programs[name].kill()

    def start_node(self, name: str) -> None:
        self._programs[name].start()
        wait_for(self.nodes, until=lambda states: states.get(name) == "ready")

    def freeze_node(self, name: str) -> None:
        self._programs[name].freeze()

    def thaw_node(self, name: str) -> None:
        self._programs[name].thaw()

    def kill_worker(self, node: str) -> None:
        """Kills every worker of the node, which its agent then starts again."""
        for pid in wait_for(self._programs[node].children):
            kill_tree(pid)

    def _keep_binary(self) -> Path:
        """A build may replace `weir` at any time, and agents run it again for each worker."""
        if "WEIR_BINARY" not in os.environ:
            raise Failure("set WEIR_BINARY to the path of `weir`")
        source, kept = Path(os.environ["WEIR_BINARY"]), self.directory / "weir"

        def copy() -> Path:
            try:
                return Path(shutil.copy(source, kept))
            except FileNotFoundError as error:
                raise AssertionError(error) from error

        self._held.callback(kept.unlink, missing_ok=True)
        return wait_for(copy)

    def _calling(self, *roles: str) -> list[str]:
        return [f"--{role}=127.0.0.1:{self._ports[role]}" for role in roles]

    def _agent(self, node: str, binary: Path) -> list[str]:
        site, kind = NODES[node]
        return [
            str(binary.absolute()),
            *([] if binary.name.startswith("weir-agent") else ["agent"]),
            *(f"--name={node}", f"--site={site}", f"--site-kind={kind}"),
            *(f"--data-dir={self.directory / node}", "--report-interval=1s", "--no-relay"),
            *(f"--allow-path={self.work}", f"--secret-path={self.secrets}"),
            # Under root they would run as `nobody`, who cannot reach a test's files.
            f"--worker-user={os.geteuid()}:{os.getegid()}",
            # A killed agent would leave its cgroups behind.
            "--enforcement=cooperative",
            *self._calling("analyzer", "monitor"),
        ]

    def _lay_link(self, port: int) -> list[str]:
        """Returns the flags of edge-1."""
        self.link = Link(self._ports["edge-1"], port)
        self._held.callback(self.link.close)
        # Either agent may dial the other, so edge-1 gets a proxy that refuses all its calls.
        deaf = self._held.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        proxy = f"127.0.0.1:{deaf.getsockname()[1]}"
        return [f"--advertise={self.link.address}", f"--peer-proxy={proxy}"]
