"""The tuner on its own: it sizes a SIMULATED service through a step in load.

weir tuner &
python examples/python/tune.py 127.0.0.1:7703

For a real service, replace `SimulatedService` with your own measurements and your own way to set
a limit. The tuner takes time only from the calls, so ten simulated minutes pass at once.
"""

import argparse
import random
import uuid

import weir
from weir.v1.tuner_pb2 import TunePipeline, TuneWorker

INTERVAL_SECONDS = 10
OBJECTIVE_MS = 100
NODE = "host-1"
# Events per second in each interval.
LOAD = [200] * 30 + [600] * 30


class SimulatedService:
    """One queue, whose events take a millisecond of CPU each. Nothing here is measured."""

    CPU_MS_PER_EVENT = 1.0
    NETWORK_MS = 20.0

    def __init__(self) -> None:
        # The tuner remembers by name, and each run should start afresh.
        self.name = f"simulated-{uuid.uuid4().hex[:8]}"
        self.limit_millicores = 1000
        self._backlog = 0.0
        self._noise = random.Random(0)

    def run_interval(self, load: float) -> TunePipeline:
        offered = load * self._noise.uniform(0.97, 1.03)
        capacity = self.limit_millicores / self.CPU_MS_PER_EVENT
        served = min(capacity, offered + self._backlog / INTERVAL_SECONDS)
        backlog = max(0.0, self._backlog + (offered - capacity) * INTERVAL_SECONDS)
        # The 95th percentile of an M/M/1 queue, and the wait behind any backlog.
        wait_seconds = 3 / max(capacity - offered, 1) + max(backlog, self._backlog) / capacity
        self._backlog = backlog
        worker = TuneWorker(
            node=NODE,
            limit_millicores=self.limit_millicores,
            used_millicores=served * self.CPU_MS_PER_EVENT,
            backlog_events=backlog,
        )
        return TunePipeline(
            name=self.name,
            slo_p95_ms=OBJECTIVE_MS,
            p95_ms=self.NETWORK_MS + 1000 * wait_seconds,
            events_per_second=offered,
            workers=[worker],
        )


def main(tuner: weir.Tuner) -> None:
    service = SimulatedService()
    print(f"A simulated service, with an objective of {OBJECTIVE_MS} ms")
    print("interval  events/s   limit       p95")
    for interval, load in enumerate(LOAD):
        measured = service.run_interval(load)
        print(
            f"{interval:8} {measured.events_per_second:9.0f} {service.limit_millicores:6}m"
            f" {measured.p95_ms:6.0f} ms{'  late' if measured.p95_ms > OBJECTIVE_MS else ''}"
        )
        answer = tuner.tune(
            interval_seconds=INTERVAL_SECONDS,
            nodes=[{"name": NODE, "capacity_millicores": 2000}],
            pipelines=[measured],
        )
        [limit] = answer.limits
        service.limit_millicores = limit.millicores

    model = tuner.get_model(service.name)
    print(f"The load needs {model.demand_millicores:.0f}m, and gets {model.limit_millicores}m.")
    for forecast in model.forecasts:
        millicores = forecast.limits_millicores[NODE]
        print(f"At {millicores}m, the chance of a late interval is {forecast.chance_late:.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tunes a simulated service.")
    parser.add_argument("address", nargs="?", help="the tuner's HOST:PORT")
    with weir.Tuner(parser.parse_args().address) as tuner:
        main(tuner)
