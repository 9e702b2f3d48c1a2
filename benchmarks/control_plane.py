"""What the four services take for a fleet of simulated agents, over real gRPC and TLS."""

import sys
import time
from collections.abc import Iterator

from cluster import Json
from figure import Figure
from gateways import cpu_seconds, resident_bytes
from plane import EXAMPLE, SERVICES, Plane, plane, sites
from weir import Weir

# The loop plans for a pipeline only after its first intervals.
SETTLE_SECONDS = 90


def factories_fleet(agents: int) -> Json:
    """Of every hundred, two are in the clouds, and the rest at forty factories."""
    factories, in_clouds = [f"f{index:04}" for index in range(agents * 2 // 5)], agents // 50
    clouds = [("frankfurt", "virginia")[index % 2] for index in range(in_clouds)]
    nodes: list[Json] = [
        {"name": f"{site}-{index}", "site": site, "cores": 8} for index, site in enumerate(clouds)
    ]
    for index in range(agents - in_clouds):
        number, site = index // len(factories), factories[index % len(factories)]
        labels = {"role": "spare" if number else "plc"}
        nodes.append({"name": f"{site}-{number}", "site": site, "labels": labels})
    links = [
        {"between": [site, clouds[index % 2]], "latency": "20ms", "bandwidth": "20Mbps"}
        for index, site in enumerate(factories)
    ]
    return {"sites": sites(factories), "links": links, "nodes": nodes}


def _cpu(control: Plane) -> dict[str, float]:
    return {role: cpu_seconds(control.pids[role]) for role in SERVICES}


def _loop(control: Plane) -> list[float]:
    names = ("control_loop_seconds_sum", "control_loop_seconds_count", "decisions_total")
    return [control.metric(f"weir_{name}") for name in names]


def _run(weir: Weir, agents: int, seconds: float) -> dict[str, float]:
    """By a figure's name, which ends in its unit."""
    with plane(weir) as control:
        control.connect_swarm(factories_fleet(agents))
        control.call("apply", EXAMPLE)
        time.sleep(SETTLE_SECONDS)
        loop_before, cpu_before = _loop(control), _cpu(control)
        time.sleep(seconds)
        cpu = {
            role: 1e3 * (now - cpu_before[role]) / seconds for role, now in _cpu(control).items()
        }
        memory = {role: resident_bytes(control.pids[role]) / 2**20 for role in SERVICES}
        busy, intervals, decisions = (
            b - a for a, b in zip(loop_before, _loop(control), strict=True)
        )
        status = control.call("status")
        unmeasured = [own["name"] for own in status["pipelines"] if own["late"] is None]
        if unmeasured or status["warnings"]:
            sys.exit(f"the loop was not at work: {status['warnings']}, {unmeasured[:5]}")
        return {
            "instances": len(status["pipelines"]) - 1,
            "decisions in an interval": decisions / intervals,
            "pairs of nodes with a link": len(status["links"]) / 2,
            "CPU, millicores": sum(cpu.values()),
            "memory, MiB": sum(memory.values()),
            "time for an interval's decisions, ms": 1e3 * busy / intervals,
            **{f"the {role}'s CPU, millicores": cpu[role] for role in SERVICES},
            **{f"the {role}'s memory, MiB": memory[role] for role in SERVICES},
        }


def measure(weir: Weir, sizes: tuple[int, int], seconds: float) -> Iterator[Figure]:
    small, large = (_run(weir, agents, seconds) for agents in sizes)
    most = sizes[1] / sizes[0]
    for name, value in small.items():
        growth = large[name] / value if value else float("nan")
        is_bounded = name.startswith(("CPU", "memory", "time"))
        yield Figure(
            f"{name}, with {sizes[0]} and {sizes[1]} agents",
            f"{value:.1f} and {large[name]:.1f}: {growth:.1f} times",
            f"at most {most:.0f} times" if is_bounded else "",
            growth <= most or not is_bounded,
        )
