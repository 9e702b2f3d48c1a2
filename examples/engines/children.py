"""Child processes that end when the example does."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

_STOP_SECONDS = 15.0
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Failure(Exception):
    """Its message is all that the user needs to see."""


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def last_words(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-25:])

    def stop(self) -> None:
        """Along with whatever it has started."""
        if self.process.returncode is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Children:
    """Leaving its `with` block stops them all, the newest first."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = logs
        self._running: list[Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C would leave the rest running.
        handlers = [(number, signal.signal(number, signal.SIG_IGN)) for number in _ENDING_SIGNALS]
        while self._running:
            self._running.pop().stop()
        for number, handler in handlers:
            signal.signal(number, handler)

    def start(
        self,
        name: str,
        command: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Child:
        """Its output goes to NAME.log. In a session of its own, it does not hear Ctrl-C."""
        log = self._logs / f"{name}.log"
        with log.open("ab") as output:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **(environment or {})},
                    cwd=cwd,
                    start_new_session=True,
                )
            except OSError as error:
                raise Failure(f"cannot run {command[0]}: {error.strerror}") from error
        self._running.append(Child(name, process, log))
        return self._running[-1]

    def stop(self, child: Child) -> None:
        self._running.remove(child)
        child.stop()

    def check(self) -> None:
        """Fails if one has ended by itself."""
        for child in self._running:
            if (status := child.process.poll()) is not None:
                raise Failure(f"{child.name} ended with status {status}:\n{child.last_words()}")

    def wait_for(self, what: str, look: Callable[[], T | None], seconds: float = 120.0) -> T:
        """The first true value of `look`."""
        deadline = time.monotonic() + seconds
        while not (found := look()):
            self.check()
            if time.monotonic() > deadline:
                raise Failure(f"waited {seconds:.0f} s in vain for {what}")
            time.sleep(0.2)
        return found


def interrupt_on_signals() -> None:
    """Makes SIGTERM and SIGHUP unwind as Ctrl-C does."""
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.default_int_handler)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
