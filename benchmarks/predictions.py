#!/usr/bin/env python3
"""Compares what decisions predict with what follows, on RIoTBench. Exits 1 on a miss.

The four RIoTBench examples run at 50 to 3,000 generated rows a second on two gateways and a cloud
node, whose link is emulated. Every 9 s, one operator of each is moved to a random node, and the
loop makes its own moves and changes of limits. The analyzer starts with nothing learned, and every
prediction counts. An error is relative to what was measured afterwards. Pauses within a site last a
few milliseconds, so the machine's scheduling decides them.

The simulator then gets a snapshot of that fleet. Its error grows with the load, since real events
get cheaper as their batches grow. A run needs a writable cgroup, and takes 5 minutes.
"""

import random
import sys
import time
from statistics import fmean, median

import markdown
import riotbench
import weir
from cluster import FLEET, Cluster, Json, summed, up

# Each example has its own rate, as the pipelines of a fleet do.
EXAMPLES = {"city-etl": 1000, "city-pred": 50, "taxi-etl": 200, "taxi-pred": 3000}
NODES = {"edge-1": "plant", "edge-2": "plant", "cloud-1": "far"}
ROUNDS, ROUND_SECONDS = 24, 9
SIMULATED_LOADS = 0.25, 1, 2
MOST_ERROR = 0.2


def _move_about(live: Cluster, rng: random.Random) -> None:
    for _ in range(ROUNDS):
        for name, status in live.pipelines().items():
            free = [own for own in status["placement"] if own not in ("in", "out", "bad")]
            operator = rng.choice(free)
            others = [node for node in NODES if node != status["placement"][operator]]
            live.call("migrate", f"{name}/{operator}", "--to", rng.choice(others))
        time.sleep(ROUND_SECONDS)


def _errors(decisions: list[Json], figure: str) -> list[float]:
    pairs = (
        (
            (own["predicted"] or {}).get(figure),
            ((own["effect"] or {}).get("measured") or {}).get(figure),
        )
        for own in decisions
    )
    return [
        abs(predicted / measured - 1) for predicted, measured in pairs if predicted and measured
    ]


def _simulate(live: Cluster) -> list[list[str]]:
    """Gives the simulator a snapshot at one load, and compares it with the others, which follow."""
    snapshot, rows = live.call("snapshot"), []
    for load in SIMULATED_LOADS:
        sources = [
            {**own, "rate": load * own["rate"]} if "rate" in own else own
            for own in snapshot["operators"]
        ]
        path = live.write("scenario.json", {**snapshot, "operators": sources})
        options = "--duration", "20s", "--interval", "5s", "--clump", "0", "--tuner-only"
        run = live.weir.json("simulate", path, *options, "--strategy", "static")["runs"][0]
        # Nothing moves, and no limit holds a worker back.
        held = "mode: advise\ncpu_limit: {min: 500m}\n"
        for example, rate in EXAMPLES.items():
            riotbench.apply(live, example, example, f"rate: {load * rate}", held)
        seen = list(live.watch(10))[3:]
        used = fmean(sum(summed(own, "used_millicores") for own in s.values()) for s in seen)
        simulated = run["used_millicores"]
        rows.append(
            [f"{load}", f"{used:.0f}m", f"{simulated:.0f}m", f"{simulated / used - 1:+.0%}"]
        )
    return rows


def main() -> int:
    args = weir.parser(__doc__, scenarios=False).parse_args()
    nodes = [{"name": n, "site": site, "cores": 2, "memory": "1GiB"} for n, site in NODES.items()]
    with up(args.weir, {**FLEET, "nodes": nodes}) as live:
        riotbench.furnish(live)
        for example, rate in EXAMPLES.items():
            riotbench.apply(live, example, example, f"rate: {rate}", "")
        time.sleep(ROUND_SECONDS)
        _move_about(live, random.Random(1))
        decisions = live.call("decisions", "--last", "5000")["decisions"]
        loads = _simulate(live)
    moves = [own for own in decisions if own["migrations"]]
    limits = [own for own in decisions if own["limits"]]
    steps = (one for own in moves for one in own["migrations"])
    pauses = [
        (NODES[one["from"]] == NODES[one["to"]], one["predicted_pause_ms"], one["pause_ms"])
        for one in steps
        if one["predicted_pause_ms"] and one["pause_ms"]
    ]
    errors = {
        "p95 latency after a move": _errors(moves, "p95_ms"),
        "CPU used after a move": _errors(moves, "used_millicores"),
        "a move's pause": [abs(predicted / measured - 1) for _, predicted, measured in pauses],
        "p95 latency after a change of limits": _errors(limits, "p95_ms"),
        "CPU used after a change of limits": _errors(limits, "used_millicores"),
    }
    rows = [
        [name, str(len(own)), f"{median(own):.0%}", f"{sorted(own)[len(own) * 9 // 10]:.0%}"]
        for name, own in errors.items()
    ]
    print(markdown.table(["prediction", "count", "median error", "90th percentile"], rows))
    for is_near, where in (True, "within a site"), (False, "between sites"):
        own = [(predicted, measured) for near, predicted, measured in pauses if near == is_near]
        share, ms = median(abs(p / m - 1) for p, m in own), median(abs(p - m) for p, m in own)
        print(f"- {len(own)} pauses {where} have a median error of {share:.0%}, or {ms:.1f} ms.")
    print(markdown.table(["load", "CPU, live", "simulated", "error"], loads))
    return 0 if all(median(own) <= MOST_ERROR for own in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
