"""What a node costs when its pipelines have little or nothing to do."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from chains import COUNT, FILTER, MAP, NODE, chain, rows
from cluster import Json
from figure import Figure, compare
from gateways import cpu_seconds, gateways, proportional_bytes
from weir import Weir

RATE = 200
PIPELINES = 50
ROUNDS = 3
SECONDS = 10
MIB = 2**20


@dataclass(frozen=True)
class Use:
    millicores: float
    agent_wakeups_per_second: float
    worker_wakeups_per_second: float
    threads: int
    mebibytes: float


def _switches(pid: int) -> dict[Path, int]:
    """How often each of a process's threads has left its core."""
    return {
        thread: sum(
            int(line.split()[1])
            for line in (thread / "status").read_text().splitlines()
            if "ctxt_switches" in line
        )
        for thread in Path(f"/proc/{pid}/task").iterdir()
    }


def _use(pids: list[int]) -> Use:
    """The first process is the agent."""
    before, cpu = list(map(_switches, pids)), sum(map(cpu_seconds, pids))
    time.sleep(SECONDS)
    after, cpu = list(map(_switches, pids)), sum(map(cpu_seconds, pids)) - cpu
    agent, *workers = (
        sum(count - earlier.get(thread, 0) for thread, count in later.items()) / SECONDS
        for earlier, later in zip(before, after, strict=True)
    )
    memory = sum(map(proportional_bytes, pids)) / MIB
    return Use(1000 * cpu / SECONDS, agent, sum(workers), sum(map(len, after)), memory)


def _rounds(weir: Weir, pipelines: list[Json], text: str, settling_seconds: float) -> list[Use]:
    with gateways(weir, NODE, report_interval="5s") as cluster:
        for pipeline in pipelines:
            (cluster.folder / f"{pipeline['name']}.in").write_text(text)
            cluster.apply(pipeline)
        time.sleep(settling_seconds)
        pids = cluster.pids()
        uses = [_use(pids) for _ in range(ROUNDS)]
        if not all((cluster.folder / f"{own['name']}.out").stat().st_size for own in pipelines):
            raise SystemExit("a pipeline has written nothing")
        return uses


def _over(what: str, pairs: list[tuple[float, float]], unit: str, most: float) -> Figure:
    ratio, measured = compare(pairs, unit)
    return Figure(what, measured, f"at most {most}", ratio <= most)


def light(weir: Weir, before: Weir) -> Iterator[Figure]:
    pipelines = [chain("light", {"rate": RATE, "loop": True}, MAP, COUNT, MAP, FILTER)]
    # Both run at once, since the speed of a shared machine changes from one minute to the next.
    with ThreadPoolExecutor() as pool:
        own, earlier = pool.map(
            lambda one: _rounds(one, pipelines, rows(10_000), 3), (weir, before)
        )
    now, then = (
        max(use.agent_wakeups_per_second + use.worker_wakeups_per_second for use in uses) / RATE
        for uses in (own, earlier)
    )
    what = f"at {RATE} events/s through six operators"
    yield Figure(
        f"wake-ups for each event {what}", f"{now:.2f} and {then:.2f}", "at most 2", now <= 2
    )
    pairs = [(a.millicores, b.millicores) for a, b in zip(own, earlier, strict=True)]
    yield _over(f"CPU {what}", pairs, " millicores", 0.4)


def idle(weir: Weir, before: Weir) -> Iterator[Figure]:
    pipelines = [chain(f"idle-{index}", {"follow": True}, COUNT) for index in range(PIPELINES)]
    own, earlier = (_rounds(build, pipelines, rows(100), 20) for build in (weir, before))
    both, what = list(zip(own, earlier, strict=True)), f"of {PIPELINES} idle pipelines"
    yield _over(f"memory {what}", [(a.mebibytes, b.mebibytes) for a, b in both], " MiB", 0.5)
    yield _over(f"CPU {what}", [(a.millicores, b.millicores) for a, b in both], " millicores", 0.1)
    yield Figure(f"threads {what}", f"{own[-1].threads} and {earlier[-1].threads}")
    now, then = own[-1].worker_wakeups_per_second, earlier[-1].worker_wakeups_per_second
    yield Figure(f"wake-ups a second {what}", f"{now:.1f} and {then:.1f}", "none", now == 0)
