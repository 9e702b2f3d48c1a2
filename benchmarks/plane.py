"""The four services under mutual TLS, at their default settings, and the example's pipeline."""

import json
import os
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from cluster import Json
from weir import Weir

SERVICES = ("monitor", "planner", "tuner", "analyzer")
CONNECT_SECONDS = 300
EXAMPLE = Path(__file__).parent.parent / "examples/factories/vibration.yaml"


@dataclass
class Plane:
    weir: Weir
    folder: Path
    stack: ExitStack
    # What runs a program where the services are, such as `ip netns exec NAME`.
    enter: Sequence[str]
    addresses: dict[str, str] = field(default_factory=dict)
    pids: dict[str, int] = field(default_factory=dict)

    def start(self, name: str, *command: object) -> subprocess.Popen[str]:
        environment = {**os.environ, "WEIR_LOG": "error", "WEIR_WORKER_USER": str(os.geteuid())}
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment
        )
        self.stack.enter_context(process)
        self.stack.callback(process.terminate)
        self.pids[name] = process.pid
        return process

    def call(self, *arguments: object) -> Json:
        command = [*self.enter, self.weir.binary, *arguments, "--json"]
        command += ["--server", self.addresses["analyzer"], "--tls-dir", self.folder / "ca/admin"]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"weir {arguments[0]} exited {done.returncode}:\n{done.stderr}")
        report: Json = json.loads(done.stdout)
        return report

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name

    def connect_swarm(self, fleet: Json, *flags: str) -> None:
        """Declares a fleet, and gives each of its nodes a simulated agent."""
        path = self.write("fleet.json", json.dumps(fleet))
        self.call("apply", path)
        services = [f"--{role}={self.addresses[role]}" for role in ("analyzer", "monitor")]
        swarm = self.weir.binary.with_name("weir-swarm")
        command = [swarm, path, *services, *flags, f"--ca-dir={self.folder / 'ca'}"]
        # An agent takes two sockets, and a process may not have enough for all.
        for half in range(2):
            self.start(f"swarm-{half}", *command, f"--half={half}")
        give_up = time.monotonic() + CONNECT_SECONDS
        while any(node["state"] != "ready" for node in self.call("node", "list")["nodes"]):
            if time.monotonic() > give_up:
                sys.exit("not every simulated agent connected")
            time.sleep(1)

    def metric(self, name: str) -> float:
        """Of the analyzer's, summed over its labels."""
        own = self.folder / "ca/admin"
        context = ssl.create_default_context(cafile=own / "ca.pem")
        context.load_cert_chain(own / "cert.pem", own / "key.pem")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with opener.open(f"https://{self.addresses['analyzer']}/metrics") as page:
            lines = [line.decode() for line in page]
        own_lines = (line for line in lines if line.startswith((f"{name} ", f"{name}{{")))
        return sum(float(line.split()[-1]) for line in own_lines)


@contextmanager
def plane(
    weir: Weir,
    host: str = "127.0.0.1",
    enter: Sequence[str] = (),
    analyzer_flags: Sequence[str] = (),
) -> Iterator[Plane]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        made, authority = Plane(weir, folder, stack, enter), str(folder / "ca")
        weir.json("certs", "init", "--dir", authority)
        for role in (*SERVICES, "admin"):
            weir.json("certs", "issue", role, role, "--dir", authority)
        for role in SERVICES:
            flags = [f"--listen={host}:0", f"--tls-dir={authority}/{role}"]
            if role in ("tuner", "analyzer"):
                flags.append(f"--data-dir={folder / role}")
            if role == "analyzer":
                flags += [f"--{other}={address}" for other, address in made.addresses.items()]
                flags += [f"--ca-dir={authority}", *analyzer_flags]
            process = made.start(role, *enter, weir.binary, role, *flags)
            assert process.stdout
            made.addresses[role] = process.stdout.readline().split()[-1]
        yield made


def sites(factories: Sequence[str]) -> list[Json]:
    """Those that the example expects. Every other factory is in the EU."""
    regions = ("eu", "us")
    clouds = zip(("frankfurt", "virginia"), regions, strict=True)
    return [
        *({"name": name, "kind": "cloud", "labels": {"region": region}} for name, region in clouds),
        *(
            {
                "name": name,
                "kind": "edge",
                "labels": {"kind": "factory", "region": regions[index % 2], "limit": "4"},
            }
            for index, name in enumerate(factories)
        ),
    ]
