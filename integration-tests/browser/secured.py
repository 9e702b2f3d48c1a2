"""The four real services and a real agent under TLS, with an OpenID provider to sign in at."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import PATIENCE_SECONDS, Weir, weir_binary

Json = dict[str, Any]

NODE = "edge-1"
CLIENT = {"client_id": "weir", "client_secret": "only-for-tests"}


class User:
    """Runs `weir` with these flags, and with no sign-in but those that it makes in `home`."""

    def __init__(self, home: Path, *flags: str) -> None:
        home.mkdir(exist_ok=True)
        self.home, self.flags = home, flags
        inherited = {name: os.environ[name] for name in os.environ if not name.startswith("WEIR_")}
        self.environment = {**inherited, "XDG_CONFIG_HOME": str(home)}

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [weir_binary(), *arguments, *self.flags],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def run(self, *arguments: str) -> Json:
        done = self.attempt(*arguments, "--json")
        if done.returncode != 0:
            raise RuntimeError(f"weir {arguments[0]} failed:\n{done.stdout}{done.stderr}")
        return json.loads(done.stdout)

    def start(self, *arguments: str) -> Weir:
        log = self.home / f"{arguments[0]}.log"
        return Weir(log, *arguments, *self.flags, environment=self.environment)

    def apply(self, pipeline: Json) -> None:
        file = self.home / f"{pipeline['name']}.json"
        file.write_text(json.dumps(pipeline))
        self.run("apply", str(file))


class SecuredFleet:
    """`accounts` has each account's groups. All that it starts is stopped with `stack`."""

    def __init__(self, directory: Path, stack: ExitStack, accounts: dict[str, list[str]]) -> None:
        self.directory, self.stack = directory, stack
        self.certificates, self.files = directory / "certs", directory / "files"
        self.authority = self.certificates / "ca.pem"
        self.files.mkdir()
        issuer = User(directory / "issuer", f"--dir={self.certificates}")
        issuer.run("certs", "init")
        for role, name in [("service", "control"), ("agent", NODE), ("admin", "fleet-admin")]:
            issuer.run("certs", "issue", role, name)

        monitor = f"--monitor={self._serve('monitor')}"
        planner = f"--planner={self._serve('planner')}"
        tuner = f"--tuner={self._serve('tuner', self._data_dir('tuner'))}"
        # The provider and the analyzer must each know the other's address as they start.
        with socket.socket() as reserved:
            reserved.bind(("127.0.0.1", 0))
            self.server = f"127.0.0.1:{reserved.getsockname()[1]}"
            self.dashboard = f"https://{self.server}/"
            self.issuer = self._provide(accounts)
        secret = directory / "client-secret"
        secret.write_text(CLIENT["client_secret"])
        self._serve(
            "analyzer",
            *(self._data_dir("analyzer"), "--interval=1s", monitor, planner, tuner),
            f"--oidc-issuer={self.issuer}",
            f"--oidc-client-id={CLIENT['client_id']}",
            f"--oidc-client-secret-file={secret}",
            f"--public-url={self.dashboard}",
            listen=self.server,
        )
        self._start(
            "agent",
            *(self._tls(NODE), self._data_dir("agent"), f"--analyzer={self.server}", monitor),
            "--listen=127.0.0.1:0",
            "--report-interval=1s",
            "--enforcement=cooperative",
            f"--allow-path={self.files}",
            # No other user may enter pytest's directories.
            f"--worker-user={os.getuid()}:{os.getgid()}",
        )
        self.admin = User(directory / "admin", f"--server={self.server}", self._tls("fleet-admin"))

    def _provide(self, accounts: dict[str, list[str]]) -> str:
        client = {**CLIENT, "redirect_uris": [f"{self.dashboard}login/callback"]}
        script = Path(__file__).with_name("provider.mjs")
        # `check` installs its npm packages here.
        packages = Path(sys.prefix) / "node"
        arguments = [
            str(script),
            str(packages),
            json.dumps({"client": client, "accounts": accounts}),
        ]
        provider = Weir(self.directory / "provider.log", *arguments, program=Path("node"))
        self.stack.callback(provider.stop)
        return address_of(provider)

    def _serve(self, role: str, *flags: str, listen: str = "127.0.0.1:0") -> str:
        return address_of(self._start(role, self._tls("control"), f"--listen={listen}", *flags))

    def _start(self, role: str, *flags: str) -> Weir:
        program = Weir(self.directory / f"{role}.log", role, *flags)
        self.stack.callback(program.stop)
        return program

    def _tls(self, name: str) -> str:
        return f"--tls-dir={self.certificates / name}"

    def _data_dir(self, role: str) -> str:
        return f"--data-dir={self.directory / role}"


def address_of(program: Weir) -> str:
    return program.printed(r"listening on \S+(?=\s)").split()[-1]
