"""Makes up rows in the shape of RIoTBench's CITY and TAXI streams, and a table for each."""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

Entry = dict[str, str]

SENSORS = [f"sensor-{number:020x}" for number in range(12)]
TAXIS = [f"{number:032X}" for number in range(1, 9)]
START_MILLIS = 1_767_225_600_000


def number(name: str, unit: str, value: float, digits: int) -> Entry:
    return {"v": f"{value:.{digits}f}", "u": unit, "n": name}


def text(name: str, unit: str, value: str) -> Entry:
    return {"u": unit, "n": name, "sv": value}


def row(millis: int, entries: list[Entry]) -> str:
    return f"{millis},{json.dumps({'e': entries, 'bt': millis}, separators=(',', ':'))}\n"


def city(rng: random.Random, rows: int) -> Iterator[str]:
    def reading(name: str, unit: str, usual: float, digits: int) -> Entry:
        # The real sensors report a fault as -1.
        value = -1 if rng.random() < 0.04 else usual * rng.uniform(0.8, 1.2)
        return number(name, unit, value, digits)

    for index in range(rows):
        place = rng.randrange(len(SENSORS))
        yield row(
            START_MILLIS + index * 250,
            [
                text("source", "string", SENSORS[place]),
                number("longitude", "lon", 6.1 + place / 97, 7),
                number("latitude", "lat", 46.2 + place / 131, 7),
                reading("temperature", "far", 6 + 2 * place, 1),
                reading("humidity", "per", 56 - 2 * place, 1),
                reading("light", "per", 300 * place, 0),
                reading("dust", "per", 300 + 200 * place, 2),
                reading("airquality_raw", "per", 16 + 2 * place, 0),
            ],
        )


def taxi(rng: random.Random, rows: int) -> Iterator[str]:
    for index in range(rows):
        miles = rng.lognormvariate(1.3, 0.7)
        fare = 3 + 2.6 * miles + rng.uniform(0, 3)
        tip, tolls = rng.choice([0, 0.2 * fare]), rng.choice([0, 0, 4.8])
        yield row(
            START_MILLIS + index * 15_000,
            [
                text("taxi_identifier", "string", rng.choice(TAXIS)),
                text("hack_license", "string", f"{rng.randrange(100, 120):032X}"),
                text("pickup_datetime", "time", f"2025-12-31 23:{index % 60:02}:00"),
                number("trip_time_in_secs", "second", miles * rng.uniform(120, 260), 0),
                number("trip_distance", "meter", miles, 2),
                text("pickup_longitude", "lon", f"{rng.uniform(-74, -73.9):.2f}"),
                text("pickup_latitude", "lat", f"{rng.uniform(40.7, 40.8):.2f}"),
                text("dropoff_longitude", "lon", f"{rng.uniform(-74, -73.9):.2f}"),
                text("dropoff_latitude", "lat", f"{rng.uniform(40.7, 40.8):.2f}"),
                text("payment_type", "string", "CRD" if tip else "CSH"),
                number("fare_amount", "dollar", fare, 2),
                number("surcharge", "percentage", 0.5, 2),
                number("mta_tax", "percentage", 0.5, 2),
                number("tip_amount", "dollar", tip, 2),
                number("tolls_amount", "dollar", tolls, 2),
                number("total_amount", "dollar", fare + 1 + tip + tolls, 2),
            ],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=60)
    arguments, rng = parser.parse_args(), random.Random(1)
    files = {
        "city.senml.csv": city(rng, arguments.rows),
        "taxi.senml.csv": taxi(rng, arguments.rows),
        # The last sensor is left out, for the Bloom filter to catch.
        "city-metadata.txt": (
            f"{sensor}:block-{place // 3},{('optical', 'thermal')[place % 2]}\n"
            for place, sensor in enumerate(SENSORS[:-1])
        ),
        "taxi-metadata.txt": (
            f"{cab}:company-{place % 3},borough-{place % 2}\n" for place, cab in enumerate(TAXIS)
        ),
    }
    for name, lines in files.items():
        (arguments.directory / name).write_text("".join(lines))


if __name__ == "__main__":
    main()
