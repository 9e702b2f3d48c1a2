"""State crosses between x86-64 and an emulated aarch64, both ways, while events flow."""

import itertools
import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from mixed_fleet import EMULATOR, MixedFleet, eventually

SENSORS = 17
WINDOW = 3
# `distinct-count` keeps hashes, so it matches its twin only if both architectures hash alike.
PIPELINE = f"""
name: moved
mode: advise
operators:
  - {{name: in, kind: file-source, pin: x86, config: {{path: in.jsonl, follow: true}}}}
  - {{name: twin, kind: distinct-count, pin: x86, config: {{field: batch, into: expected}}}}
  - {{name: distinct, kind: distinct-count, config: {{field: batch, into: found}}}}
  - {{name: count, kind: running-count, config: {{key: sensor, into: n}}}}
  - {{name: mean, kind: window-average, config: {{key: sensor, fields: [value], size: {WINDOW}}}}}
  - {{name: counts, kind: file-sink, pin: x86, config: {{path: counts.jsonl}}}}
  - {{name: means, kind: file-sink, pin: x86, config: {{path: means.jsonl}}}}
streams:
  - {{from: in, to: twin}}
  - {{from: twin, to: distinct}}
  - {{from: distinct, to: count}}
  - {{from: count, to: counts}}
  - {{from: count, to: mean}}
  - {{from: mean, to: means}}
placement: {{distinct: x86, count: x86, mean: x86}}
"""


@pytest.fixture
def fleet(weir: Path, aarch64_agent: Path) -> Iterator[MixedFleet]:
    # Not under pytest's directory, which workers could not enter.
    with tempfile.TemporaryDirectory() as home, ExitStack() as cleanup:
        yield MixedFleet(weir, aarch64_agent, Path(home), cleanup)


@contextmanager
def readings_arriving(path: Path) -> Iterator[None]:
    enough = threading.Event()

    def write() -> None:
        with path.open("a", buffering=1) as file:
            for row in itertools.takewhile(lambda _: not enough.wait(0.01), itertools.count()):
                reading = {"row": row, "sensor": f"s{row % SENSORS}", "batch": f"b{row % 50}"}
                print(json.dumps(reading | {"value": row / 4}), file=file)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        enough.set()
        writer.join()


def count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


def records(path: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def until_more_lines(path: Path) -> None:
    wanted = count_lines(path) + 2 * SENSORS
    eventually(f"{path.name} has {wanted} lines", lambda: count_lines(path) >= wanted)


def program_of_worker(fleet: MixedFleet, node: str) -> str:
    (pipeline,) = fleet.run("status")["pipelines"]
    (worker,) = (worker for worker in pipeline["workers"] if worker["node"] == node)
    assert worker["restarts"] == 0
    return Path(f"/proc/{worker['pid']}/exe").readlink().name


def test_nothing_is_placed_on_an_agent_that_lacks_its_connector(fleet: MixedFleet) -> None:
    """The aarch64 agent is the small build, which has none of the optional connectors."""
    pipeline = """
name: points
operators:
  - {name: in, kind: file-source, pin: arm, config: {path: in.jsonl, follow: true}}
  - {name: out, kind: http-sink, config: {url: "http://127.0.0.1:9", format: influx}}
streams: [{from: in, to: out}]
"""
    (fleet.files / "pinned.yaml").write_text(pipeline.replace("http-sink", "http-sink, pin: arm"))
    with pytest.raises(AssertionError, match="the agent on arm lacks the connector `influx`"):
        fleet.run("apply", "files/pinned.yaml")
    (fleet.files / "free.yaml").write_text(pipeline)
    fleet.run("apply", "files/free.yaml")
    assert fleet.run("status")["pipelines"][0]["placement"] == {"in": "arm", "out": "x86"}


def test_stateful_operators_move_both_ways_with_no_loss_or_duplicate(fleet: MixedFleet) -> None:
    source, counts, means = (fleet.files / f"{name}.jsonl" for name in ("in", "counts", "means"))
    (fleet.files / "pipeline.yaml").write_text(PIPELINE)
    fleet.run("apply", "files/pipeline.yaml")

    with readings_arriving(source):
        until_more_lines(means)
        for node in ("arm", "x86", "arm", "x86"):
            for operator in ("distinct", "count", "mean"):
                move = fleet.run("migrate", f"moved/{operator}", "--to", node)
                assert move["to"] == node and move["transferred_bytes"] > 0
            until_more_lines(means)
            assert (program_of_worker(fleet, node) == EMULATOR) == (node == "arm")

    rows = range(count_lines(source))
    closing = [row for row in rows if (row // SENSORS + 1) % WINDOW == 0]
    eventually(
        "all has arrived",
        lambda: count_lines(counts) >= len(rows) and count_lines(means) >= len(closing),
    )
    fleet.run("delete", "moved")

    counted, averaged = records(counts), records(means)
    assert [(own["row"], own["n"]) for own in counted] == [
        (row, row // SENSORS + 1) for row in rows
    ]
    assert [own["found"] for own in counted] == [own["expected"] for own in counted]
    assert [own["row"] for own in averaged] == closing
    middles = [(row - SENSORS * (WINDOW - 1) / 2) / 4 for row in closing]
    assert [own["value"] for own in averaged] == pytest.approx(middles)
