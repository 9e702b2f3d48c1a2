"""The CPU and memory that each engine takes for the same rows, in alternate rounds."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from children import Failure

from engine_etl import BUILT_IN, HOME, engines, require_equal
from figure import Figure, compare
from gateways import cpu_seconds, gateways, on_one_core, proportional_bytes, resident_bytes
from throughput import etl_pipeline
from weir import Weir

ROWS = 100_000
WARMING_ROUNDS = 8
ROUNDS = 21
STALL_SECONDS = 60
MIB = 2**20


@dataclass(frozen=True)
class Round:
    rows_per_cpu_second: float
    mebibytes: float
    proportional_mebibytes: float


def _wait_for_lines(output: Path, wanted: int) -> list[bytes]:
    pieces, lines, grew_at = [], 0, time.monotonic()
    with output.open("rb") as file:
        while lines < wanted:
            time.sleep(0.02)
            if piece := file.read():
                pieces.append(piece)
                lines, grew_at = lines + piece.count(b"\n"), time.monotonic()
            elif time.monotonic() - grew_at > STALL_SECONDS:
                raise Failure(f"{output.name} has only {lines} of {wanted} rows")
    return b"".join(pieces).splitlines()


def _round(rows: bytes, followed: Path, output: Path, pids: list[int]) -> tuple[Round, list[bytes]]:
    output.write_bytes(b"")
    before = sum(map(cpu_seconds, pids))
    with followed.open("ab") as file:
        file.write(rows)
    written = _wait_for_lines(output, ROWS)
    spent = sum(map(cpu_seconds, pids)) - before
    memory = (sum(map(size, pids)) / MIB for size in (resident_bytes, proportional_bytes))
    return Round(ROWS / spent, *memory), written


@contextmanager
def _copy_of(weir: Weir) -> Iterator[Weir]:
    """Programs that run from the copy share no pages with those that are measured."""
    with TemporaryDirectory() as folder:
        for name in ("weir", "weir-agent"):
            shutil.copy(weir.binary.with_name(name), folder)
        yield Weir(Path(folder) / "weir")


def measure(weir: Weir, riotbench: Path | None) -> Iterator[Figure]:
    yield from _measure(weir, riotbench, "on all cores")
    with on_one_core():
        figures = list(_measure(weir, riotbench, "on one core"))
    yield from figures


def _measure(weir: Weir, riotbench: Path | None, cores: str) -> Iterator[Figure]:
    # Flink has an agent of its own, so that driving it adds nothing to the cost of the other.
    with (
        _copy_of(weir) as driver,
        engines(driver, riotbench) as both,
        gateways(weir, HOME) as cluster,
    ):
        rows = b"".join(islice(cycle(both.rows), ROWS))
        own_in, own_out = (cluster.folder / name for name in ("own.senml", "own.out"))
        flink_in, flink_out = (both.cluster.folder / name for name in ("flink.senml", "flink.out"))
        own_in.touch()
        flink_in.touch()
        apart = replace(
            both, cluster=cluster, built_in_file=Path(etl_pipeline(cluster, riotbench, "", ""))
        )
        apart.start_built_in(f"path: {own_in.name}, follow: true", own_out)
        both.start_flink(flink_in, flink_out)
        own_pids = [cluster.agents[HOME], cluster.pipelines()[BUILT_IN]["workers"][0]["pid"]]
        flink_pids = [both.flink.task_managers[HOME].process.pid]
        rounds = []
        for _ in range(WARMING_ROUNDS + ROUNDS):
            own, own_lines = _round(rows, own_in, own_out, own_pids)
            flink, flink_lines = _round(rows, flink_in, flink_out, flink_pids)
            require_equal(own_lines, flink_lines)
            rounds.append((own, flink))
        job_manager = resident_bytes(both.flink.job_manager.process.pid) / MIB
    del rounds[:WARMING_ROUNDS]
    rates = [(own.rows_per_cpu_second, flink.rows_per_cpu_second) for own, flink in rounds]
    ratio, measured = compare(rates, "")
    what = f"{'real' if riotbench else 'generated'} CITY rows per CPU-second {cores}"
    yield Figure(
        f"{what}, an agent and its worker over a TaskManager", measured, "at least 2", ratio >= 2
    )
    ratio, measured = compare([(own.mebibytes, flink.mebibytes) for own, flink in rounds], " MiB")
    yield Figure("resident memory of the same", measured, "at most 0.10", ratio <= 0.1)
    shared = [(own.proportional_mebibytes, flink.proportional_mebibytes) for own, flink in rounds]
    yield Figure("the same, with shared pages counted once", compare(shared, " MiB")[1])
    yield Figure("the JobManager's memory, which is not counted", f"{job_manager:.0f} MiB")
