"""Runs `weir simulate` under the thesis's conditions, once for each seed."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import days
from days import Day
from weir import Weir

GATEWAY_DAY = Path(__file__).parent.parent / "examples/gateway-day.yaml"
THESIS_STRATEGIES = "vrebalance", "hill-climb:200", "hill-climb:50", "static:400", "static:4000"
PRIORITIES = "low", "medium", "high"
# The thesis does not say how its events divide among the priorities.
HIGH, LOW = 0.05, 0.6
MIX = "--priorities", f"high={HIGH},low={LOW}"
# Events arrive ten at a time, as in the thesis.
CLUMPS = "--clump", "10"

Run = dict[str, Any]
# By strategy, a run for each seed.
Runs = dict[str, list[Run]]


def one_pipeline(cores: int, rate: float, microseconds: float) -> dict[str, Any]:
    """A gateway whose pipeline spends so long on each event, and gives each priority 200 ms."""
    costs = {"read": 0.25, "transform": 0.75}
    read, transform = (
        {"name": name, "cpu": f"{share * microseconds}us", "pin": "gw"}
        for name, share in costs.items()
    )
    lan = {"latency": "0.2ms", "bandwidth": "1Gbps"}
    return {
        "sites": [{"name": "plant", "kind": "edge", "lan": lan}],
        "nodes": [{"name": "gw", "site": "plant", "cores": cores, "memory": "8GiB"}],
        "operators": [
            {**read, "rate": rate, "event_size": "380B"},
            {**transform, "slo": dict.fromkeys(PRIORITIES, "200ms")},
        ],
        "streams": [{"from": "read", "to": "transform"}],
    }


def tuned(
    binary: Weir, scenario: Path, loads: list[Day], strategies: Iterable[str], *options: str
) -> Runs:
    """Only the tuner acts, since the thesis has no moves, lending or shedding."""
    runs: Runs = {}
    for seed, load in enumerate(loads):
        with tempfile.TemporaryDirectory() as folder:
            report = binary.json(
                *("simulate", str(scenario), *days.trace_options(load, Path(folder))),
                *("--tuner-only", *CLUMPS, "--seed", str(seed), *options),
                *("--strategy", ",".join(strategies)),
            )
        for run in report["runs"]:
            runs.setdefault(run["strategy"], []).append(run)
    return runs


def gateway_days(binary: Weir, loads: list[Day], strategies: Iterable[str], *options: str) -> Runs:
    drifts = (f"--drift={name}={days.DRIFT}" for name in ("drifting", "drifting-model"))
    return tuned(binary, GATEWAY_DAY, loads, strategies, *drifts, *options)


def late_by_priority(runs: list[Run]) -> list[float]:
    """The mean share of late intervals in percent, in the order of PRIORITIES."""
    return [100 * fmean(run["late_share_by_priority"][name] for run in runs) for name in PRIORITIES]
