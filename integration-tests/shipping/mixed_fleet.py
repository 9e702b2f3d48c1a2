"""The four services and two agents over mutual TLS, of which one is an emulated aarch64."""

import json
import os
import select
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

EMULATOR = "qemu-aarch64"
PATIENCE_SECONDS = 120


def eventually(what: str, is_true: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_true():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


def stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(40)
    except subprocess.TimeoutExpired:
        process.kill()
        raise


class MixedFleet:
    """Its nodes are `x86` and `arm`. Pipelines may use the directory `files`."""

    def __init__(self, weir: Path, aarch64_agent: Path, home: Path, cleanup: ExitStack) -> None:
        self._weir, self._home, self._cleanup = weir, home, cleanup
        self._environment = os.environ | {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu"}
        # Workers run as nobody: the emulator has no Landlock to keep them from the agent's key.
        home.chmod(0o755)
        self.files = home / "files"
        self.files.mkdir()
        self.files.chmod(0o777)

        self.run("certs", "init")
        for role, name in (
            *((role, role) for role in ("analyzer", "monitor", "planner", "tuner")),
            ("admin", "admin"),
            ("agent", "x86"),
            ("agent", "arm"),
        ):
            self.run("certs", "issue", role, name)
        monitor, planner, tuner = (
            self._start(role, weir, role) for role in ("monitor", "planner", "tuner")
        )
        others = [f"--monitor={monitor}", f"--planner={planner}", f"--tuner={tuner}"]
        analyzer = self._start("analyzer", weir, "analyzer", *others)
        flags = [f"--analyzer={analyzer}", f"--monitor={monitor}", "--allow-path=files"]
        flags += ["--enforcement=cooperative", "--report-interval=1s"]
        self._start("x86", weir, "agent", "--data-dir=x86", *flags)
        launcher = f"--worker-launcher={EMULATOR}"
        self._start("arm", EMULATOR, aarch64_agent, "--data-dir=arm", launcher, *flags)

        self._environment |= {"WEIR_SERVER": analyzer, "WEIR_TLS_DIR": "weir-certs/admin"}
        eventually(
            "both nodes are ready",
            lambda: [node["state"] for node in self.run("status")["nodes"]] == ["ready"] * 2,
        )

    def _start(self, identity: str, *command: str | Path) -> str:
        """Returns the address that it listens on."""
        process = subprocess.Popen(
            [*command, "--listen=127.0.0.1:0", f"--tls-dir=weir-certs/{identity}"],
            cwd=self._home,
            env=self._environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._cleanup.callback(stop, process)
        assert process.stdout and select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]
        line = process.stdout.readline()
        assert line.startswith("listening on "), f"{command} did not start"
        return line.split()[-1]

    def run(self, *arguments: str | Path) -> dict[str, Any]:
        done = subprocess.run(
            [self._weir, *arguments, "--json"],
            cwd=self._home,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return dict(json.loads(done.stdout))
