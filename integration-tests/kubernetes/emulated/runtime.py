"""Runs a container's command as process 1 of namespaces of its own, on a read-only root.

No image is pulled or built: each is this machine's /usr, with the `weir` under test.
"""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from emulated import postgres
from emulated.network import Sandbox
from support import CHECKOUT, WEIR, attempt


@dataclass(frozen=True)
class Image:
    entrypoint: list[str] = field(default_factory=list)
    user: tuple[int, int] = (0, 0)
    directory: str = "/"
    # The directories that belong to its user.
    owned: list[str] = field(default_factory=list)


def image(name: str) -> Image:
    if name.startswith("prom/prometheus:"):
        return Image(["prometheus"], (65534, 65534), "/prometheus", ["/prometheus"])
    if name.startswith("postgres:"):
        return Image(postgres.entrypoint(), (65534, 65534), "/", [postgres.DATA])
    if name.startswith("python:"):
        return Image()
    dockerfile = (CHECKOUT / "deploy/Dockerfile").read_text()
    assert f"--tag {name} " in dockerfile, f"deploy/Dockerfile does not say how to build {name}"
    last = dict(re.findall(r"^([A-Z]+) (.*)", dockerfile, re.MULTILINE))
    user, group = map(int, last["USER"].split(":"))
    [owned] = re.findall(r"install --directory --owner weir --group weir (.*)", dockerfile)
    return Image(json.loads(last["ENTRYPOINT"]), (user, group), last["WORKDIR"], owned.split())


@dataclass
class Spec:
    command: list[str]
    env: dict[str, str]
    user: tuple[int, int]
    directory: str
    # Each is the path outside, the path inside, and whether it is read-only.
    mounts: list[tuple[Path, str, bool]]
    groups: list[int] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)

    def confined(self, command: list[str]) -> list[str]:
        capabilities = ["-all", *(f"+{name.lower()}" for name in self.capabilities)]
        return [
            "/usr/bin/setpriv",
            f"--reuid={self.user[0]}",
            f"--regid={self.user[1]}",
            f"--groups={','.join(map(str, [self.user[1], *self.groups]))}",
            f"--bounding-set={','.join(capabilities)}",
            "--inh-caps=-all",
            "--no-new-privs",
            *["/usr/bin/env", "-i", "PATH=/usr/local/bin:/usr/bin"],
            *(f"{name}={value}" for name, value in self.env.items()),
            *command,
        ]


class Container:
    def __init__(self, spec: Spec, sandbox: Sandbox, hosts: Path, log: Path) -> None:
        self.spec = spec
        root = ["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev"]
        for name in ("bin", "lib", "lib64", "sbin"):
            root += ["--symlink", f"usr/{name}", f"/{name}"]
        root += ["--tmpfs", "/usr/local", "--dir", spec.directory, "--chdir", spec.directory]
        files = [(WEIR, "/usr/local/bin/weir", True), (hosts, "/etc/hosts", True)]
        # PostgreSQL needs a name for its user.
        files.append((Path("/etc/passwd"), "/etc/passwd", True))
        for outside, inside, is_read_only in sorted(files + spec.mounts, key=lambda own: own[1]):
            root += ["--dir", str(Path(inside).parent)]
            root += ["--ro-bind" if is_read_only else "--bind", str(outside), inside]
        reading, writing = os.pipe()
        with log.open("a") as output, os.fdopen(reading) as information:
            self.process = subprocess.Popen(
                [
                    *["nsenter", f"--net={sandbox.namespace}"],
                    *["bwrap", "--unshare-ipc", "--unshare-pid", "--as-pid-1"],
                    *["--cap-add", "ALL", *root],
                    *["--remount-ro", "/", "--info-fd", str(writing)],
                    *spec.confined(spec.command),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
            )
            os.close(writing)
            self.pid = int(json.load(information)["child-pid"])

    def is_running(self) -> bool:
        return self.process.poll() is None

    def execute(self, *command: str) -> subprocess.CompletedProcess[str]:
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--pid", "--root", "--wd"]
        return attempt(*enter, *self.spec.confined(list(command)))

    def send(self, number: signal.Signals) -> None:
        if self.is_running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def stop(self, grace_seconds: float) -> int:
        self.send(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        self.send(signal.SIGKILL)
        return self.process.wait()
