"""Weir's services and an agent for each node, under `weir up`."""

import json
import secrets
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from children import Children, Failure

Json = dict[str, Any]

_CALL_SECONDS = 300


def unique_name(stem: str) -> str:
    """For a pipeline. An agent finds JVMs by that name, and must find only those of this run."""
    return f"{stem}-{secrets.token_hex(3)}"


class Client:
    """Calls an analyzer through the command line."""

    def __init__(self, binary: Path, server: str, folder: Path) -> None:
        self.binary, self.server, self.folder = binary, server, folder

    def call(self, *arguments: str | Path) -> Json:
        command = [self.binary, *arguments, "--json", "--server", self.server]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_CALL_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Failure(f"`weir {arguments[0]}` does not end") from error
        if done.returncode:
            raise Failure(f"`weir {arguments[0]}` failed: {(done.stderr + done.stdout).strip()}")
        report: Json = json.loads(done.stdout)
        return report

    def apply(self, pipeline: Json) -> Json:
        (self.folder / "pipeline.json").write_text(json.dumps(pipeline))
        return self.call("apply", self.folder / "pipeline.json")

    def status(self, pipeline: str) -> Json:
        status: Json = self.call("status", pipeline)["pipelines"][0]
        return status

    def actions(self, pipeline: str) -> list[Json]:
        """The decisions that have been carried out or have failed, oldest first."""
        listed = self.call("decisions", pipeline, "--only", "actions", "--last", "500")
        return [own for own in listed["decisions"] if own["outcome"] in ("done", "failed")]

    def sites(self) -> dict[str, str]:
        return {node["name"]: node["site"] for node in self.call("status")["nodes"]}


class LocalWeir(Client):
    """Without a fleet file in `flags`, its nodes are edge-1, edge-2 and cloud-1."""

    def __init__(
        self,
        children: Children,
        binary: Path,
        folder: Path,
        interval: float,
        flags: Sequence[str | Path] = (),
    ) -> None:
        self.children, self.interval = children, interval
        command = [str(binary), "up", "--json", f"--data-dir={folder}", "--listen=127.0.0.1:0"]
        self.child = children.start("weir", [*command, "--interval", f"{interval}s", *flags])
        self.greeting = children.wait_for("`weir up`", self._greeting)
        super().__init__(binary, self.greeting["server"], folder)

    def _greeting(self) -> Json | None:
        lines = self.child.log.read_text(errors="replace").splitlines(keepends=True)
        whole = (line for line in lines if line.startswith("{") and line.endswith("}\n"))
        return next((found for found in map(json.loads, whole) if "server" in found), None)
