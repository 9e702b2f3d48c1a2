"""Weir's programs started one by one on loopback, with no link emulator between the agents."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cluster import Cluster
from weir import Weir

# In memory where possible, so that no figure is the disk's.
SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None


@dataclass(frozen=True)
class Gateways(Cluster):
    agents: dict[str, int]

    def pids(self) -> list[int]:
        """Of the agents and their workers."""
        workers = (w for status in self.pipelines().values() for w in status["workers"])
        return [*self.agents.values(), *(worker["pid"] for worker in workers)]


@contextmanager
def on_one_core() -> Iterator[None]:
    """Programs that are started meanwhile stay there."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def gateways(weir: Weir, *names: str, report_interval: str = "1s") -> Iterator[Gateways]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=SCRATCH)))
        # Stores sync to a real disk, as they do in use.
        own = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*command: object) -> tuple[str, int]:
            process = subprocess.Popen(
                [*map(str, command), "--listen", "127.0.0.1:0"],
                stdout=subprocess.PIPE,
                text=True,
                env={**os.environ, "WEIR_LOG": "error", "WEIR_WORKER_USER": str(os.geteuid())},
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            assert process.stdout
            return process.stdout.readline().split()[-1], process.pid

        services = {role: start(weir.binary, role)[0] for role in ("monitor", "planner", "tuner")}
        flags = (f"--{role}={address}" for role, address in services.items())
        server, _ = start(weir.binary, "analyzer", "--data-dir", own / "analyzer", *flags)
        shared = [f"--analyzer={server}", f"--monitor={services['monitor']}"]
        shared += [f"--allow-path={folder}", f"--report-interval={report_interval}"]
        agent = weir.binary.with_name("weir-agent")
        agents = {
            name: start(agent, "--name", name, "--data-dir", own / name, *shared)[1]
            for name in names
        }
        found = Gateways(weir, server, folder, agents)
        while len(found.call("status")["nodes"]) < len(names):
            time.sleep(0.05)
        yield found


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def proportional_bytes(pid: int) -> int:
    """Resident memory, in which a page that several processes share counts once among them."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))


def cpu_seconds(pid: int) -> float:
    # This is the clock that clock_getcpuclockid(3) gives, which Python lacks.
    return time.clock_gettime(~pid << 3 | 2)
