"""A server in a process of its own, which can be crashed, frozen and started again."""

import os
import pwd
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from children import Child, Failure
from service import Service

_START_SECONDS = 120.0
_STOP_SECONDS = 15.0


def listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def as_user(user: pwd.struct_passwd | None) -> dict[str, Any]:
    """The arguments with which `subprocess` runs a program as that user."""
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}


def _state_and_parent(pid: int) -> tuple[str, int] | None:
    with suppress(OSError, ValueError):
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return state, int(parent)
    return None


def _children_of(pid: int) -> list[int]:
    pids = (int(entry.name) for entry in Path("/proc").glob("[0-9]*"))
    return [own for own in pids if (found := _state_and_parent(own)) and found[1] == pid]


def _signal_tree(pid: int, number: signal.Signals) -> list[int]:
    """Returns whom it reached. A process group would miss those that leave it, as backends do."""
    with suppress(ProcessLookupError):
        os.kill(pid, number)
    return [pid, *(own for child in _children_of(pid) for own in _signal_tree(child, number))]


def kill_tree(pid: int) -> None:
    """Returns once the process and its descendants are dead."""
    # They are stopped first, so that none starts another, or tidies up after its parent.
    pids = _signal_tree(pid, signal.SIGSTOP)
    for own in pids:
        with suppress(ProcessLookupError):
            os.kill(own, signal.SIGKILL)
    for own in pids:
        while (found := _state_and_parent(own)) and found[0] != "Z":
            time.sleep(0.01)


class Daemon(Service):
    """Its output goes to `log`. In a session of its own, it does not hear Ctrl-C."""

    def __init__(self, log: Path, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self.log, self._stop_signal = log, stop_signal
        self._child: Child | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def launch(
        self,
        command: Sequence[str | Path],
        is_ready: Callable[[], bool],
        user: pwd.struct_passwd | None = None,
    ) -> None:
        """Runs the command, unless it runs, and returns once it is ready."""
        if self._child is None or not self.is_running:
            with self.log.open("ab") as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self.log.parent,
                    start_new_session=True,
                    **as_user(user),
                )
            self._child = Child(self.log.stem, process, self.log)
        self.thaw()
        child, deadline = self._child, time.monotonic() + _START_SECONDS
        try:
            while not is_ready():
                if not self.is_running or time.monotonic() > deadline:
                    raise Failure(f"{child.name} did not start:\n{child.last_words()}")
                time.sleep(0.05)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        if self._child and self.is_running:
            self.thaw()
            self._child.process.send_signal(self._stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self._child.process.wait(_STOP_SECONDS)
        self.kill()

    def kill(self) -> None:
        """Ends it and all that it has started, as a crash does."""
        if self._child and self.is_running:
            kill_tree(self._child.process.pid)
            self._child.process.wait()
        self._child = None

    def freeze(self) -> None:
        """Its connections stay open, and nothing answers."""
        if self._child and self.is_running:
            _signal_tree(self._child.process.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        if self._child and self.is_running:
            _signal_tree(self._child.process.pid, signal.SIGCONT)

    def children(self) -> list[int]:
        return _children_of(self._child.process.pid) if self._child and self.is_running else []
