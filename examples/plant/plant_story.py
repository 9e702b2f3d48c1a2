"""Starts everything, and shows the summaries as they arrive."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

from children import Children, Failure, interrupt_on_signals
from kafka_server import Kafka
from local_weir import LocalWeir
from plant import Plant, Summary, in_kafka, in_postgres
from postgres_server import Postgres
from tools import find_weir, note


def _watch(postgres: Postgres, children: Children, seconds: float) -> None:
    shown: set[Summary] = set()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        children.check()
        for row in sorted(set(in_postgres(postgres)) - shown, key=lambda row: row[1]):
            signal, start, readings, peak = row
            at = datetime.fromtimestamp(start / 1000)
            print(f"{at:%X}  {signal:<18}{readings:>3} readings, peak {peak or 0:.1f}", flush=True)
            shown.add(row)
        time.sleep(1)


def _tell(held: ExitStack, seconds: float) -> bool:
    folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="weir-plant-")))
    # Under root, PostgreSQL runs as another user, who has to reach its own directory.
    folder.chmod(0o711)
    binary, files = find_weir(), folder / "files"
    files.mkdir()
    note("Starting PostgreSQL, Kafka, the plant and Weir.")
    postgres = held.enter_context(Postgres(folder / "postgres"))
    kafka = held.enter_context(Kafka(folder / "kafka"))
    plant = held.enter_context(Plant())
    children = held.enter_context(Children(folder / "logs"))
    weir = LocalWeir(children, binary, folder / "weir", 5, ["--allow-path", files])
    weir.call("apply", plant.install(postgres, kafka, files))
    note(f"Try `weir status --server {weir.server}` and `weir browse {plant.line.url}`.")
    with suppress(KeyboardInterrupt):
        _watch(postgres, children, seconds)

    # Either sink may be a window ahead of the other, so Kafka gets time to catch up.
    before = in_postgres(postgres)
    children.wait_for("Kafka", lambda: set(before) <= set(in_kafka(kafka)), 30)
    rows, messages = in_postgres(postgres), in_kafka(kafka)
    repeats = sum(len(own) - len({row[:2] for row in own}) for own in (rows, messages))
    print(f"PostgreSQL has {len(rows)} summaries and Kafka {len(messages)}; {repeats} came twice.")
    return bool(rows) and not repeats


def main(description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=60, help="how long to run (default: 60)")
    seconds = parser.parse_args().seconds
    interrupt_on_signals()
    try:
        with ExitStack() as held:
            succeeded = _tell(held, seconds)
    except (Failure, KeyboardInterrupt) as failure:
        sys.exit(f"error: {str(failure) or 'the example was interrupted'}")
    sys.exit(0 if succeeded else 1)
