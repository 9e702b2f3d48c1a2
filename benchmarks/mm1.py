"""A second gateway model, which shares no code with the simulator, and calls a real tuner.

Here a limit is a slower CPU: each worker is an M/M/1 queue, with a backlog when it is overloaded.
"""

import math
import random
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from days import DRIFT, MINUTES, Day
from weir import Weir

SLO_MS = 200.0
SECONDS = 60.0
CAPACITY = 4000
# Events per second, CPU milliseconds per event, and the floor under latency.
PIPELINES = {
    "steady": (1500, 0.4, 2.0),
    "daily": (900, 0.8, 2.0),
    "bursty": (800, 0.5, 2.0),
    "drifting": (300, 1.5, 110.0),
}


@contextmanager
def _tuner(weir: Weir, strategy: str) -> Iterator[Callable[..., Any]]:
    command = [
        str(weir.binary.absolute()),
        "tuner",
        "--listen",
        "127.0.0.1:0",
        "--strategy",
        strategy,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            with grpc.insecure_channel(process.stdout.readline().split()[-1]) as channel:
                pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
                request, response = (
                    message_factory.GetMessageClass(pool.FindMessageTypeByName(f"weir.v1.{name}"))
                    for name in ("TuneRequest", "TuneResponse")
                )
                call = channel.unary_unary(
                    "/weir.v1.TunerService/Tune", request.SerializeToString, response.FromString
                )
                yield lambda **fields: call(request(**fields), timeout=30)
        finally:
            process.terminate()


def run(weir: Weir, strategy: str, day: Day, seed: int) -> tuple[float, float]:
    """The share of late intervals, and the CPU granted over the least that would have done."""
    rng = random.Random(seed)
    limits, backlogs = dict.fromkeys(PIPELINES, 1000), dict.fromkeys(PIPELINES, 0.0)
    late, granted, least = 0, 0.0, 0.0
    with _tuner(weir, strategy) as tune:
        for minute in range(MINUTES):
            measured = []
            for name, (mean_rate, cost, floor) in PIPELINES.items():
                cost *= 1 + (DRIFT - 1) * minute / MINUTES if name == "drifting" else 1
                rate, most, before = (
                    mean_rate * day[name][minute],
                    limits[name] / cost,
                    backlogs[name],
                )
                after = backlogs[name] = max(0.0, before + (rate - most) * SECONDS)
                queueing = math.log(20) / max(most - rate, 0.005 * most)
                p95 = floor + 1e3 * (queueing + max(before, after) / most) * rng.lognormvariate(
                    0, 0.05
                )
                late += p95 > SLO_MS
                granted += limits[name]
                least += max(150, cost * (rate + 1e3 * math.log(20) / (SLO_MS - floor)))
                worker = {
                    "node": "gw",
                    "limit_millicores": limits[name],
                    "used_millicores": cost * (rate + (before - after) / SECONDS),
                    "backlog_events": after,
                }
                figures = {"slo_p95_ms": SLO_MS, "p95_ms": p95, "events_per_second": rate}
                measured.append({"name": name, **figures, "workers": [worker]})
            nodes = [{"name": "gw", "capacity_millicores": CAPACITY}]
            answer = tune(interval_seconds=SECONDS, nodes=nodes, pipelines=measured)
            limits = {limit.pipeline: limit.millicores for limit in answer.limits}
    return late / (MINUTES * len(PIPELINES)), granted / least
