"""The planner on its own: should a plant clean its readings before they leave for the cloud?

weir planner &
python examples/python/plan.py 127.0.0.1:7702
"""

import argparse
from typing import Any

import weir
from weir.v1.planner_pb2 import VERDICT_FEASIBLE
from weir.v1.scenario_pb2 import Evaluation

# A weir.v1.Scenario in protobuf's JSON form. It is the one in examples/scenario.yaml.
SCENARIO: dict[str, Any] = {
    "sites": [
        {
            "name": "plant",
            "kind": "SITE_KIND_EDGE",
            "lan": {"latency_seconds": 0.0003, "bandwidth_bps": 100e6},
        },
        {
            "name": "cloud",
            "kind": "SITE_KIND_CLOUD",
            "lan": {"latency_seconds": 0.0001, "bandwidth_bps": 10e9},
        },
    ],
    "links": [{"between": ["plant", "cloud"], "latency_seconds": 0.06, "bandwidth_bps": 50e6}],
    "nodes": [
        {"name": "gw-1", "site": "plant", "cores": 2, "speed": 0.5, "memory_bytes": 2**30},
        {"name": "vm-1", "site": "cloud", "cores": 8, "speed": 4, "memory_bytes": 2**35},
    ],
    "operators": [
        {"name": "sensors", "rate": 3000, "event_size_bytes": 380, "pin": "gw-1"},
        {
            "name": "clean",
            "cpu_seconds": 40e-6,
            "memory_bytes": 100e3,
            "selectivity": 0.8,
            "size_ratio": 0.4,
        },
        {
            "name": "average",
            "cpu_seconds": 10e-6,
            "memory_bytes": 100e3,
            "selectivity": 0.05,
            "window": 20,
        },
        {"name": "archive", "pin": "vm-1"},
    ],
    "streams": [
        {"from": "sensors", "to": "clean"},
        {"from": "clean", "to": "average"},
        {"from": "average", "to": "archive"},
    ],
    "placement": {"clean": "vm-1", "average": "vm-1"},
    "pause_budget_seconds": 2,
}


def describe(evaluation: Evaluation) -> str:
    metrics = evaluation.metrics
    return (
        f"{metrics.latency_s * 1000:.1f} ms, {metrics.wan_bytes_per_s / 1000:.1f} kB/s on the WAN,"
        f" ${metrics.usd_per_month:.2f} a month"
    )


def main(planner: weir.Planner) -> None:
    print("now:", describe(planner.evaluate(SCENARIO)))

    plan = planner.plan(SCENARIO, iterations=1000, seed=1)
    if plan.verdict != VERDICT_FEASIBLE:
        raise SystemExit("; ".join(blocker.message for blocker in plan.blockers))
    for move in plan.migrations:
        print(f"move {move.operator} to {move.to}, with a pause of {move.pause_seconds:.3f} s")
    print("then:", describe(plan.after))

    # A placement that cannot work is an answer.
    for violation in planner.evaluate(SCENARIO | {"max_utilisation": 0.1}).violations:
        print("infeasible:", violation.message)

    # A scenario that makes no sense is an error, which names the field.
    try:
        planner.evaluate(SCENARIO | {"placement": {"clean": "vm-2", "average": "vm-1"}})
    except weir.errors.InvalidArgument as error:
        for fault in error.field_violations:
            print(f"refused: {fault.field}: {fault.description}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Plans a small scenario.")
    parser.add_argument("address", nargs="?", help="the planner's HOST:PORT")
    with weir.Planner(parser.parse_args().address) as planner:
        main(planner)
