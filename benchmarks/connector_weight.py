"""The agent with every connector beside the one with none, under a pipeline that uses none."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from figure import Figure, compare
from gateways import gateways
from weir import Weir

ROUNDS = 3


def _stripped(binary: Path, folder: Path) -> Path:
    folder.mkdir()
    copy = Path(shutil.copy(binary, folder / "weir-agent"))
    subprocess.check_call(["strip", copy])
    return copy


def _kibibytes(pid: int, kind: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))


def _memory(weir: Weir) -> dict[str, float]:
    with gateways(weir, "a") as cluster:
        (cluster.folder / "in.jsonl").write_text('{"k": 1}\n')
        source = {"path": "in.jsonl", "loop": True, "rate": 100}
        operators = [
            {"name": "in", "kind": "file-source", "config": source},
            {"name": "count", "kind": "running-count", "config": {"key": "k"}},
            {"name": "out", "kind": "file-sink", "config": {"path": "out.jsonl"}},
        ]
        streams = [{"from": "in", "to": "count"}, {"from": "count", "to": "out"}]
        cluster.apply({"name": "p", "operators": operators, "streams": streams})
        time.sleep(5)
        pids = cluster.pids()
        return {
            own: sum(_kibibytes(pid, own) for pid in pids) / 1024 for own in ("RssAnon", "RssFile")
        }


def measure(weir: Weir, small: Path) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        builds = {"full": weir.binary.with_name("weir-agent"), "small": small}
        agents = {build: _stripped(path, Path(name) / build) for build, path in builds.items()}
        for agent in agents.values():
            agent.with_name("weir").symlink_to(weir.binary.absolute())
        full, least = (agent.stat().st_size / 1e6 for agent in agents.values())
        rounds = [
            [_memory(Weir(agent.with_name("weir"))) for agent in agents.values()]
            for _ in range(ROUNDS)
        ]
    yield Figure("`weir-agent`, stripped", f"{full:.1f} MB")
    yield Figure("the small build, stripped", f"{least:.1f} MB", "under 19", least < 19)
    ratio, text = compare([(one["RssAnon"], other["RssAnon"]) for one, other in rounds], " MiB")
    yield Figure("own memory, over the small build's", text, "at most 1.05", ratio <= 1.05)
    _, text = compare([(one["RssFile"], other["RssFile"]) for one, other in rounds], " MiB")
    yield Figure("mapped pages of the binary, likewise", text)
