#!/usr/bin/env python3
"""Lets the real control loop place a fleet of simulated agents, and compares it with `weir plan`.

Exits 1 if a target is missed.

Every free operator starts in a cloud, and a fifth of the factories have more work than their four
gateways hold. The limit on moves per minute is lifted. Once the loop is at rest, `weir plan` gets
its snapshot, the first placement, and 100 s. A run takes 25 minutes.
"""

import json
import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import markdown
import weir
from cluster import Json
from plane import Plane, plane

INTERVAL = 10
GATEWAYS, CLOUDS = 4, ("frankfurt", "virginia")
# The loop is at rest when it has moved nothing for longer than a joint plan can take to come up.
QUIET_INTERVALS, MOST_INTERVALS = 14, 120


def _fleet(nodes: int) -> Json:
    in_clouds = max(len(CLOUDS), nodes // 50)
    factories = [f"f{index:03}" for index in range((nodes - in_clouds) // GATEWAYS)]
    clouds = [CLOUDS[index % 2] for index in range(nodes - GATEWAYS * len(factories))]
    return {
        "sites": [{"name": name, "kind": "cloud"} for name in CLOUDS]
        + [{"name": name, "kind": "edge"} for name in factories],
        "links": [
            {"between": [site, CLOUDS[index % 2]], "latency": "20ms", "bandwidth": "100Mbps"}
            for index, site in enumerate(factories)
        ],
        "nodes": [
            {"name": f"{site}-{n}", "site": site, "cores": 16} for n, site in enumerate(clouds)
        ]
        + [
            {"name": f"{site}-{n}", "site": site, "cores": 0.5}
            for site in factories
            for n in range(GATEWAYS)
        ],
    }


def _pipelines(fleet: Json, count: int, rng: random.Random) -> list[Json]:
    """All start in the cloud. A fifth of the factories have more than their gateways hold."""
    factories = [link["between"] for link in fleet["links"]]
    crowded = len(factories) // 5
    homes = [index for index in range(crowded) for _ in range(10)][:count]
    homes += [crowded + index % (len(factories) - crowded) for index in range(count - len(homes))]
    machines = {c: [n["name"] for n in fleet["nodes"] if n["site"] == c] for c in CLOUDS}
    made = []
    for number, home in enumerate(homes):
        site, cloud = factories[home]
        gateway = f"{site}-{homes[:number].count(home) % GATEWAYS}"
        machine = machines[cloud][number // 2 % len(machines[cloud])]
        count_by_key = ("running-count", {"key": "k"})
        middle = [count_by_key] * rng.randint(0, 1) + [
            ("filter", {"expression": "true"}),
            count_by_key,
        ]
        operators: list[Json] = [
            {"name": "in", "kind": "file-source", "pin": gateway, "config": {"path": "in.jsonl"}},
            *({"name": f"s{n}", "kind": k, "config": c} for n, (k, c) in enumerate(middle)),
            {
                "name": "out",
                "kind": "file-sink",
                "pin": machine,
                "config": {"path": f"{number}.out"},
            },
        ]
        made.append(
            {
                "name": f"p{number:04}",
                "slo": {"p95": "1s"},
                "operators": operators,
                "streams": [{"from": a["name"], "to": b["name"]} for a, b in pairwise(operators)],
                "placement": {own["name"]: own.get("pin", machine) for own in operators},
            }
        )
    return made


def _settle(control: Plane) -> tuple[float, int]:
    """Returns how many operators the loop has moved, and the intervals that it took."""
    moves: list[float] = []
    while len(moves) < MOST_INTERVALS and not (
        len(moves) > QUIET_INTERVALS and 0 < moves[-1] == moves[-QUIET_INTERVALS]
    ):
        time.sleep(INTERVAL)
        moves.append(control.metric("weir_migrations_total"))
    return moves[-1], moves.index(moves[-1]) + 1


def _compare(binary: weir.Weir, folder: Path, snapshot: Json, first: Json) -> dict[str, Json]:
    """Prices each placement where it stands, so no pause is in its cost."""

    def written(placement: Json) -> Path:
        (folder / "scenario.json").write_text(json.dumps({**snapshot, "placement": placement}))
        return folder / "scenario.json"

    limit = f"{10 * INTERVAL}s"
    planned = binary.plan(written(first), "auto", "--time-limit", limit).report["placement"]
    placements = {
        "the first": first,
        "the live loop's": snapshot["placement"],
        "`weir plan`'s": planned,
    }
    return {name: binary.evaluate(written(own)).report for name, own in placements.items()}


def main() -> int:
    parser = weir.parser(__doc__, scenarios=False)
    parser.add_argument(
        "--size", type=int, default=1000, help="nodes, and pipelines; default: 1000"
    )
    args = parser.parse_args()
    fleet = _fleet(args.size)
    pipelines = _pipelines(fleet, args.size, random.Random(1))
    first = {
        f"{p['name']}/{name}": node for p in pipelines for name, node in p["placement"].items()
    }
    flags = [f"--interval={INTERVAL}s", "--moves-per-minute=100000"]
    with plane(args.weir, analyzer_flags=flags) as control:
        control.connect_swarm(fleet, "--steady")
        (control.folder / "pipelines").mkdir()
        for pipeline in pipelines:
            control.write(f"pipelines/{pipeline['name']}.json", json.dumps(pipeline))
        control.call("apply", control.folder / "pipelines")
        moves, intervals = _settle(control)
        snapshot = control.call("snapshot")
        seconds, passes = (
            control.metric(f"weir_control_loop_seconds_{n}") for n in ("sum", "count")
        )
        in_time = control.metric(f'weir_control_loop_seconds_bucket{{le="{INTERVAL}.0"}}')
        if len(snapshot["placement"]) != len(first):
            sys.exit("not every pipeline was measured")
    with tempfile.TemporaryDirectory() as folder:
        prices = _compare(args.weir, Path(folder), snapshot, first)
    rows = [
        [
            name,
            f"{own['cost']:.5f}" if own["feasible"] else "infeasible",
            f"{own['metrics']['wan_bytes_per_s'] / 1e6:.2f} MB/s",
            f"{1e3 * own['metrics']['latency_s'] / len(pipelines):.1f} ms",
        ]
        for name, own in prices.items()
    ]
    print(markdown.table(["placement", "cost", "WAN traffic", "mean latency"], rows))
    _, live, planned = (own["cost"] or float("inf") for own in prices.values())
    print(f"- The loop made {moves:.0f} moves in {intervals} intervals.")
    print(f"- Its cost is {live / planned - 1:+.2%} from the plan's; the target is at most +1%.")
    mean = seconds / passes
    print(f"- {passes - in_time:.0f} of {passes:.0f} passes overran; the mean took {mean:.2f} s.")
    return 0 if live <= 1.01 * planned and in_time == passes else 1


if __name__ == "__main__":
    sys.exit(main())
