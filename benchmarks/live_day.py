#!/usr/bin/env python3
"""Runs a compressed day of RIoTBench and light pipelines, under each strategy at once.

Exits 1 if a target is missed.

Real workers run under real cgroups, which must be writable, with a checkpoint every second. Each
strategy has a node of its own on the one machine, and starts from another hour of the day. A day
takes 360 intervals of 1 s, after 40 to warm up, and every objective is 300 ms.

RIoTBench's ETL follows a daily curve, and its PRED has unannounced bursts. Two light pipelines
count 100 and 200 events a second. Only safe-bo has lending, and its limits include the loans. All
strategies have the same floor of 20m. The figures are means, summed over the four pipelines.
"""

import json
import re
import sys
import time
import urllib.request
from collections import defaultdict

import days
import markdown
import riotbench
import weir
from cluster import FLEET, Cluster, Json, summed, up

# Each heavy pipeline follows one of the generated loads, and has this rate at its peak.
HEAVY = {"city-etl": "daily", "city-pred": "bursty"}
PEAK_RATE = 24_000
LIGHT = {"light-a": 100, "light-b": 200}
STRATEGIES = ("safe-bo", "static", "vrebalance", "usage-percentile", "autothrottle")
WARM_UP_SECONDS = 40
MOST_LATE, MOST_RATIO = 0.01, 1.25


def _fleet() -> Json:
    nodes = [{"name": name, "site": "plant", "cores": 2, "memory": "1GiB"} for name in STRATEGIES]
    return {"sites": FLEET["sites"][:1], "nodes": nodes}


def _apply(live: Cluster, example: str, node: str, load: str, settings: Json) -> None:
    name = f"{node}-{example}"
    if example in HEAVY:
        more = "".join(f"{key}: {json.dumps(value)}\n" for key, value in settings.items())
        return riotbench.apply(live, example, name, load, more, only_on=node)
    source = {"path": "city.senml.csv", "loop": True, "rate": LIGHT[example]}
    operators = [
        {"name": "in", "kind": "file-source", "pin": node, "config": source},
        {"name": "count", "kind": "running-count", "pin": node, "config": {"key": "source"}},
        {"name": "out", "kind": "file-sink", "pin": node, "config": {"path": f"{name}.jsonl"}},
    ]
    streams = [{"from": "in", "to": "count"}, {"from": "count", "to": "out"}]
    shape = {"slo": {"p95": "300ms"}, "operators": operators, "streams": streams}
    live.apply({"name": name, **shape, **settings})


def _size_for_the_peak(binary: weir.Weir) -> dict[str, int]:
    """Returns the limit of which each pipeline uses 80% in its busiest interval at the peak."""
    with up(binary, _fleet()) as live:
        riotbench.furnish(live)
        # The machine is about as busy as it will be, since that changes what an event costs.
        for node in STRATEGIES[:3]:
            for example in [*HEAVY, *LIGHT]:
                _apply(live, example, node, f"rate: {PEAK_RATE}", {"mode": "advise"})
        seen = list(live.watch(15))[3:]
    return {
        example: round(max(summed(s[f"static-{example}"], "used_millicores") for s in seen) / 0.8)
        for example in [*HEAVY, *LIGHT]
    }


def _totals(live: Cluster) -> dict[tuple[str, str], float]:
    """By pipeline and figure: the analyzer's counters of what it has measured."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{live.server}/metrics") as page:
        text = page.read().decode()
    pattern = r'^weir_savings_(\w+)_seconds_total\{pipeline="([^"]+)"(?:,case="actual")?\} (\S+)$'
    return {(name, figure): float(value) for figure, name, value in re.findall(pattern, text, re.M)}


def _run(binary: weir.Weir, seconds: float, seed: int) -> dict[tuple[str, str], float]:
    static, day = _size_for_the_peak(binary), days.generated(seed)
    with up(binary, _fleet()) as live:
        riotbench.furnish(live)
        for example, load in HEAVY.items():
            # Each strategy starts at another hour, so that their peaks do not fill the machine.
            for place, strategy in enumerate(STRATEGIES):
                start = place * days.MINUTES // len(STRATEGIES)
                loads = day[load][start:] + day[load][:start]
                rows = "".join(f"{60 * minute},{value}\n" for minute, value in enumerate(loads))
                (live.folder / f"{strategy}-{example}.csv").write_text(f"seconds,load\n{rows}")
        for example in [*LIGHT, *HEAVY]:
            for strategy in STRATEGIES:
                file = f"{strategy}-{example}.csv"
                load = f"trace: {{file: {file}, speed: {86_400 / seconds}, peak: {PEAK_RATE}}}"
                tuner = f"static:{max(static[example], 20)}" if strategy == "static" else strategy
                # Lending is Weir's own, so the baselines have none. They get its floor.
                baseline = {
                    "tuner": tuner,
                    "cpu_limit": {"min": "20m", "max": "500m", "lend": False},
                }
                _apply(live, example, strategy, load, {} if strategy == "safe-bo" else baseline)
        time.sleep(WARM_UP_SECONDS)
        before = _totals(live)
        time.sleep(seconds)
        return {key: value - before[key] for key, value in _totals(live).items()}


def main() -> int:
    parser = weir.parser(__doc__, scenarios=False)
    parser.add_argument("--seconds", type=float, default=360, help="of the day; default: 360")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    totals = _run(args.weir, args.seconds, args.seed)
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (name, figure), value in sorted(totals.items()):
        strategy = next(own for own in STRATEGIES if name.startswith(own))
        sums[strategy][figure] += value
        if strategy == "safe-bo":
            sums[name][figure] += value

    def figures(name: str) -> tuple[float, float, float]:
        own = sums[name]
        limits, used = (1e3 * own[key] / args.seconds for key in ("cpu_reserved", "cpu_used"))
        return 1 - own["on_time"] / own["measured"], limits, used

    def row(name: str) -> list[str]:
        late, limits, used = figures(name)
        return [
            f"`{name}`",
            f"{late:.2%}",
            f"{limits:.0f}m",
            f"{used:.0f}m",
            f"{limits / used:.2f}",
        ]

    columns = ["late", "limits", "used", "ratio"]
    print(markdown.table(["strategy", *columns], map(row, STRATEGIES)))
    print(markdown.table(["pipeline", *columns], (row(n) for n in sums if n not in STRATEGIES)))
    late, limits, used = figures("safe-bo")
    is_met = late <= MOST_LATE and limits <= MOST_RATIO * used
    print(
        f"- The target of {MOST_LATE:.0%} late at {MOST_RATIO} is {'met' if is_met else 'MISSED'}."
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
