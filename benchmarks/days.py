"""A day's load, minute by minute, for each of the four pipelines of examples/gateway-day.yaml."""

import csv
import math
import random
from pathlib import Path

MINUTES = 1440
NOISE = 0.03
# What the cost of the drifting pipeline's events has grown to by midnight.
DRIFT = 1.6

Day = dict[str, list[float]]


def generated(seed: int) -> Day:
    """Bursts come unannounced, about 12 a day: 1.5 to 3 times the load, for 5 to 25 minutes."""
    rng = random.Random(seed)
    bursty: list[float] = []
    while len(bursty) < MINUTES:
        bursty += [1.0] * round(rng.expovariate(1 / 100))
        bursty += [rng.uniform(1.5, 3)] * rng.randint(5, 25)
    daily = [1 - 0.6 * math.cos(2 * math.pi * minute / MINUTES) for minute in range(MINUTES)]
    return _with_noise(rng, daily, bursty[:MINUTES])


def recorded(seed: int, folder: Path) -> Day:
    """Taxi passengers as the daily load. Tweets as the bursty one, on a base and capped."""
    rng = random.Random(seed)
    daily = _day_of(folder / "nyc_taxi.csv", 30, rng)
    tweets = _day_of(folder / "Twitter_volume_AAPL.csv", 5, rng)
    return _with_noise(rng, daily, [min(0.5 + 0.5 * load, 3.5) for load in tweets])


def _day_of(path: Path, step: int, rng: random.Random) -> list[float]:
    with path.open() as file:
        values = [float(row["value"]) for row in csv.DictReader(file)]
    values = values[rng.randrange(len(values) - MINUTES // step - 1) :]
    shares = (divmod(minute, step) for minute in range(MINUTES))
    return _normalised([values[i] + (values[i + 1] - values[i]) * r / step for i, r in shares])


def _normalised(loads: list[float]) -> list[float]:
    mean = sum(loads) / len(loads)
    return [load / mean for load in loads]


def _with_noise(rng: random.Random, daily: list[float], bursty: list[float]) -> Day:
    flat = [1.0] * MINUTES
    shapes = {"steady": flat, "daily": daily, "bursty": bursty, "drifting": flat}
    return {
        name: _normalised([load * rng.lognormvariate(0, NOISE) for load in shape])
        for name, shape in shapes.items()
    }


def trace_options(day: Day, folder: Path, step_seconds: float = 60) -> list[str]:
    """Writes the traces, and returns the options that give them to `weir simulate`."""
    options = ["--steps"]
    for name, loads in day.items():
        rows = "".join(f"{step * step_seconds},{load}\n" for step, load in enumerate(loads))
        (folder / f"{name}.csv").write_text(f"seconds,value\n{rows}")
        options += ["--trace", f"{name}={folder / name}.csv"]
    return options
