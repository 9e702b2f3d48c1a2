"""Writes the topology's input as time passes, and checks its output against that."""

import random
import time
from collections import Counter
from pathlib import Path

from feed import PacedFeed
from summary import Verdict

_LEAST_TEMPERATURES = (("HIGH", 970), ("MEDIUM", 900), ("LOW", 800))


class Feed(PacedFeed):
    def __init__(self, path: Path) -> None:
        below = random.Random(1).randrange

        def lines(numbers: range) -> bytes:
            micros = time.time_ns() // 1000
            return "".join(
                f"{number:09},sensor-{below(200):04},{below(1000):03},{micros}\n"
                for number in numbers
            ).encode()

        super().__init__(path, 0, lines)


def _alarms(readings: list[str]) -> set[str]:
    """The lines that the topology must write."""
    alarms = set()
    for number, sensor, temperature, _ in (line.split(",") for line in readings):
        fitting = (name for name, least in _LEAST_TEMPERATURES if int(temperature) >= least)
        if priority := next(fitting, None):
            alarms.add(f"{int(number)},{sensor},{int(temperature)},{priority}")
    return alarms


def judge(readings: list[str], written: list[str]) -> Verdict:
    """A wrong line counts as lost. Order is judged within a priority, by first arrivals."""
    expected, found = _alarms(readings), dict.fromkeys(written)
    newest, reordered = Counter[str](), 0
    for number, _, _, priority in (line.split(",") for line in found if line in expected):
        reordered += int(number) < newest[priority]
        newest[priority] = max(newest[priority], int(number))
    return Verdict(
        events_in=len(readings),
        events_out=len(written),
        lost=max(len(expected - found.keys()), len(found.keys() - expected)),
        duplicated=len(written) - len(found),
        reordered=reordered,
    )


def final_verdict(readings: Path, output: Path, patience: float = 60.0) -> Verdict:
    """Once nothing is missing, or nothing missing has come for `patience` seconds."""
    lines, least_lost, gained_at = readings.read_text().splitlines(), None, time.monotonic()
    while True:
        verdict = judge(lines, output.read_text().splitlines())
        if least_lost is None or verdict.lost < least_lost:
            least_lost, gained_at = verdict.lost, time.monotonic()
        if not verdict.lost or time.monotonic() - gained_at > patience:
            return verdict
        time.sleep(1)
