#!/usr/bin/env python3
"""Runs real workers under real cgroups, on emulated links. Exits 1 if a target is missed.

A pipeline reads JSON lines, counts them six times over and keeps a tenth. The objective is 200 ms,
an interval is 1 s, and each figure covers 3 seeds.

Two pipelines compete for a gateway of one core. Every 10 intervals each one's load steps between
what needs about 100m, 250m and 550m, and they peak in turn. Under overload, a source feeds the
operators on another gateway for 20 intervals, at twice the rate that their limit of 300m was
measured to serve. One event in twenty is urgent.

A run needs root or a delegated cgroup, and takes 30 minutes.
"""

import random
import sys
import time
from collections.abc import Callable
from statistics import fmean, median

import days
import markdown
import weir
from cluster import INTERVAL, Json, as_scenario, cluster, fixed_at, is_late, pipeline, summed
from weir import Weir

LOCAL = "gw-1", "gw-1", "gw-1"
STEPS, STEP_INTERVALS = 4, 10
# About what each of the two pipelines needs, in millicores, step by step. They peak in turn.
LEVELS = 100, 250, 550
BASELINES = (
    "vrebalance",
    "hill-climb:50",
    "hill-climb:200",
    "usage-percentile",
    "static:350",
    "static:500",
)
URGENT_LIMIT, URGENT_INTERVALS = 300, 20


def calibrate(binary: Weir, nodes: tuple[str, str, str], millicores: int) -> Json:
    """The status of a pipeline, with room to spare, at a rate that needs about this much CPU."""
    with cluster(binary, 0) as live:
        rate = 10_000.0
        for _ in range(4):
            live.apply(pipeline("a", round(rate), nodes, cpu_limit=fixed_at(1000)))
            seen = [statuses["a"] for statuses in live.watch(7)][2:]
            typical = sorted(seen, key=lambda status: summed(status, "used_millicores"))[2]
            rate *= millicores / max(worker["used_millicores"] for worker in typical["workers"])
        return typical


def competing(binary: Weir, seeds: int) -> list[str]:
    measured = calibrate(binary, LOCAL, max(LEVELS))
    per_millicore = measured["offered_per_second"] / summed(measured, "used_millicores")

    def run(strategy: str, lend: bool, seed: int) -> list[float]:
        order = random.Random(seed).sample(LEVELS, 3)
        orders = {"a": order, "b": order[1:] + order[:1]}
        loads = {
            n: [o[step % 3] * per_millicore for step in range(STEPS)] for n, o in orders.items()
        }
        seen: list[Json] = []
        with cluster(binary, seed) as live:
            for step in range(STEPS):
                for name, rates in loads.items():
                    settings = {"tuner": strategy, "cpu_limit": {"max": 1, "lend": lend}}
                    live.apply(pipeline(name, round(rates[step]), LOCAL, **settings))
                seen += (s for statuses in live.watch(STEP_INTERVALS) for s in statuses.values())

            twins = [
                {
                    **measured,
                    "operators": [
                        {**o, "name": name + o["name"][1:]} for o in measured["operators"]
                    ],
                }
                for name in loads
            ]
            scenario = as_scenario(twins)
            for operator in scenario["operators"]:
                if operator["name"] in loads:
                    operator["rate"] = fmean(loads[operator["name"]])
            simulated = binary.json(
                *("simulate", live.write("scenario.json", scenario), "--strategy", strategy),
                *days.trace_options(loads, live.folder, STEP_INTERVALS * INTERVAL),
                *("--interval", f"{INTERVAL}s", "--clump", "0", *([] if lend else ["--no-reflex"])),
            )["runs"][0]
        limits, used = (
            2 * fmean(summed(s, f) for s in seen)
            for f in ("mean_limit_millicores", "used_millicores")
        )
        return [
            fmean(map(is_late, seen)),
            limits,
            used,
            simulated["late_share"],
            simulated["limit_millicores"],
        ]

    contenders = [("safe-bo", True), ("safe-bo", False), *((name, False) for name in BASELINES)]
    # Seeds go round all strategies in turn, so that a slow spell of the machine hits them alike.
    rounds = [[run(strategy, lend, seed) for strategy, lend in contenders] for seed in range(seeds)]
    means = [list(map(fmean, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    rows = [
        [
            f"`{name}`",
            "on" if lend else "off",
            f"{a:.1%}",
            f"{b:.0f}m",
            f"{c:.0f}m",
            f"{d:.1%}",
            f"{e:.0f}m",
        ]
        for (name, lend), (a, b, c, d, e) in zip(contenders, means, strict=True)
    ]
    header = [
        "strategy",
        "reflex",
        "late",
        "limits",
        "used",
        "late, simulated",
        "limits, simulated",
    ]
    print(markdown.table(header, rows, labels=2))
    late, limits, *_ = means[0]
    return [
        f"`{name}` is late no more often, on no more CPU"
        for name, other in zip(BASELINES, means[2:], strict=True)
        if other[1] <= limits and other[0] <= late
    ]


def urgent(binary: Weir, seeds: int) -> list[str]:
    across = "gw-1", "gw-2", "gw-2"

    def run(settings: Json, bare: bool, seed: int) -> list[Json]:
        def make(rate: float | None) -> Json:
            made = pipeline("a", rate, across, cpu_limit=fixed_at(URGENT_LIMIT), **settings)
            made["operators"][0]["priority"] = {"field": "level"}
            if bare:
                source, *_, keep, sink = made["operators"]
                made["operators"] = [source, {**keep, "pin": "gw-1"}, sink]
                made["streams"] = [{"from": "a", "to": keep["name"]}, made["streams"][-1]]
            return made

        with cluster(binary, seed) as live:
            live.apply({**make(None), "mode": "advise"})
            served = [s["a"]["operators"][-2]["processed_per_second"] for s in live.watch(7)]
            live.call("delete", "a")
            live.apply(make(round(2 * median(served[2:]))))
            return [statuses["a"] for statuses in live.watch(URGENT_INTERVALS + 1)][1:]

    cases: dict[str, tuple[Json, bool]] = {
        "`priority`": ({}, False),
        "`priority`, with shedding": ({"shedding": True}, False),
        "`micro-batch:10`": ({"scheduler": "micro-batch:10"}, False),
        "`fifo`": ({"scheduler": "fifo"}, False),
        "`priority`, but reading is the bottleneck": ({}, True),
    }
    rows, missed = [], {}
    for name, (settings, bare) in cases.items():
        runs = [run(settings, bare, seed) for seed in range(seeds)]
        p95s = [[status["latency"]["p95_ms_by_priority"] for status in seen] for seen in runs]
        high = [p95["high"] or float("inf") for seen in p95s for p95 in seen]
        missed[name] = sum(ms > 200 for ms in high)
        overload = fmean(
            fmean(status["offered_per_second"] for status in seen)
            / fmean(status["operators"][-2]["processed_per_second"] for status in seen)
            for seen in runs
        )
        low = fmean(seen[-1]["low"] for seen in p95s)
        figures = f"{median(high):,.1f} ms", f"{max(high):,.1f} ms", f"{low:,.0f} ms"
        rows.append([name, f"{overload:.2f}", f"{missed[name]} of {len(high)}", *figures])
    header = [
        "scheduler",
        "offered / served",
        "urgent late",
        "urgent p95, median",
        "worst",
        "low p95 at the end",
    ]
    print(markdown.table(header, rows))
    return ["urgent events were late"] * (missed["`priority`"] > 0) + ["FIFO was not"] * (
        not missed["`fifo`"]
    )


def reflex(binary: Weir, seeds: int) -> list[str]:
    rate, delays = calibrate(binary, LOCAL, 450)["offered_per_second"], []
    for seed in range(seeds):
        with cluster(binary, seed) as live:
            for _ in range(3):
                live.apply(pipeline("a", 100, LOCAL, tuner="static:150"))
                while live.pipelines()["a"]["workers"][0]["limit_millicores"] != 150:
                    time.sleep(0.5)
                start = time.monotonic()
                live.apply(pipeline("a", round(rate), LOCAL, tuner="static:150"))
                while (
                    live.pipelines()["a"]["workers"][0]["lent_millicores"] == 0
                    and time.monotonic() < start + 10
                ):
                    time.sleep(0.01)
                delays.append(time.monotonic() - start)
    print(f"From tripling the load that a limit serves to seeing a loan, in {len(delays)} trials:")
    print(f"median {median(delays) * 1e3:.0f} ms, worst {max(delays) * 1e3:.0f} ms.\n")
    return ["a loan took over a second"] * (max(delays) > 1)


PARTS: dict[str, Callable[[Weir, int], list[str]]] = {
    part.__name__: part for part in (competing, urgent, reflex)
}


def main() -> int:
    parser = weir.parser(__doc__, scenarios=False)
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all three")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    misses = []
    for name in args.only or PARTS:
        print(f"### {name}\n", flush=True)
        misses += PARTS[name](args.weir, args.seeds)
    print(*([f"- MISSED: {miss}." for miss in misses] or ["- Every target is met."]), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
