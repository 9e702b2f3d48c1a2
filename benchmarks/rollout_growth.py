"""What a rollout to every site costs the services, as a fleet of simulated agents grows."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from control_plane import factories_fleet
from figure import Figure
from gateways import cpu_seconds
from plane import EXAMPLE, SERVICES, Plane, plane
from weir import Weir

# Each pair is a number of agents and ten times as many. The first has 100 and 1,000 sites.
PAIRS = ((250, 2500), (1000, 10_000))
MOST_GROWTH = 12
ROLLOUTS = 3


@dataclass
class Cost:
    cpu_seconds: float
    seconds: float
    longest_status: float


def _revision(control: Plane, agents: int, number: int) -> Path:
    """It goes to a tenth of the sites at a time."""
    text = EXAMPLE.read_text().replace("peak > ", f"peak + {number}.0 > ")
    policy = f"batch: {agents // 25}, soak: 1s"
    return control.write("next.yaml", text.replace("batch: 5, soak: 30s", policy))


def _roll_out(control: Plane, revision: Path) -> tuple[float, float]:
    """Returns the services' CPU seconds, and the time."""
    before, started = sum(cpu_seconds(control.pids[role]) for role in SERVICES), time.monotonic()
    control.call("apply", revision)
    used = sum(cpu_seconds(control.pids[role]) for role in SERVICES) - before
    return used, time.monotonic() - started


def _longest_status(control: Plane, revision: Path) -> float:
    """Asks during a rollout of its own, since the answers would count as the rollout's CPU."""
    longest = 0.0
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(control.call, "apply", revision)
        while not rollout.done():
            asked = time.monotonic()
            control.call("status")
            longest = max(longest, time.monotonic() - asked)
            time.sleep(1)
        rollout.result()
    return longest


def _run(weir: Weir, agents: int) -> Cost:
    # Reports and the control loop cost the same with a rollout as without, so both are idle.
    with plane(weir, analyzer_flags=["--interval=1h"]) as control:
        control.connect_swarm(factories_fleet(agents), "--report-interval=1000h")
        control.call("apply", _revision(control, agents, 0))
        runs = [_roll_out(control, _revision(control, agents, 1 + run)) for run in range(ROLLOUTS)]
        longest = _longest_status(control, _revision(control, agents, 1 + ROLLOUTS))
        instances = [own for own in control.call("status")["pipelines"] if "@" in own["name"]]
        current = [own for own in instances if own["revision"] == ROLLOUTS + 2]
        if len(current) != agents * 2 // 5:
            sys.exit(f"only {len(current)} of {len(instances)} instances have the last revision")
        return Cost(*sorted(runs)[ROLLOUTS // 2], longest)


def measure(weir: Weir) -> Iterator[Figure]:
    for few, many in PAIRS:
        small, large = _run(weir, few), _run(weir, many)
        growth = large.cpu_seconds / small.cpu_seconds
        sizes = f"with {few} and {many} agents"
        yield Figure(
            f"a rollout's CPU seconds, {sizes}",
            f"{small.cpu_seconds:.2f} and {large.cpu_seconds:.2f}: {growth:.1f} times",
            f"at most {MOST_GROWTH} times",
            growth <= MOST_GROWTH,
        )
        yield Figure(
            f"its time and the longest `weir status` in one, {sizes}",
            f"{small.seconds:.0f} and {large.seconds:.0f} s; "
            f"{small.longest_status:.1f} and {large.longest_status:.1f} s",
            "",
            True,
        )
