"""The four real services, with simulated agents from `weir-swarm`."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import PATIENCE_SECONDS, Weir, weir_binary

Json = dict[str, Any]


class SimulatedFleet:
    """All that it starts is stopped with `stack`."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.directory, self.stack = directory, stack
        self.addresses: dict[str, str] = {}
        self._serve("monitor")
        self._serve("planner")
        self._serve("tuner", f"--data-dir={directory / 'tuner'}")
        others = [f"--{role}={address}" for role, address in self.addresses.items()]
        timing = ["--interval=4s", "--lost-after=1h"]
        self._serve("analyzer", f"--data-dir={directory / 'analyzer'}", *timing, *others)
        self.dashboard = f"http://{self.addresses['analyzer']}/"

    def connect(self, name: str, fleet: Json) -> Weir:
        """Starts an agent for each of the fleet's nodes. They stop together."""
        program = Path(weir_binary()).with_name("weir-swarm")
        if not program.exists():
            raise RuntimeError(f"{program} is missing; run `cargo build -p weir-swarm`")
        flags = [f"--{role}={self.addresses[role]}" for role in ("analyzer", "monitor")]
        log, file = self.directory / f"{name}.log", self._write(name, fleet)
        agents = Weir(log, file, "--report-interval=2s", *flags, program=program)
        self.stack.callback(agents.stop)
        return agents

    def run(self, *arguments: str) -> Json:
        command = [weir_binary(), *arguments, "--json", "--server", self.addresses["analyzer"]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        if done.returncode != 0:
            raise RuntimeError(f"weir {arguments[0]} failed:\n{done.stdout}{done.stderr}")
        return json.loads(done.stdout)

    def apply(self, document: Json) -> None:
        """Returns before it is rolled out."""
        self.run("apply", "--no-wait", self._write(document.get("name", "fleet"), document))

    def _serve(self, role: str, *flags: str) -> None:
        service = Weir(self.directory / f"{role}.log", role, "--listen=127.0.0.1:0", *flags)
        self.stack.callback(service.stop)
        self.addresses[role] = service.printed(r"listening on \S+(?=\n)").split()[-1]

    def _write(self, name: str, document: Json) -> str:
        file = self.directory / f"{name}.json"
        file.write_text(json.dumps(document))
        return str(file)
