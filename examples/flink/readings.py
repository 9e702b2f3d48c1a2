"""Writes the job's input as time passes, and checks its output against a recount."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from feed import PacedFeed
from summary import Verdict

_SENSORS = 200
_WINDOW = 5
_SANE = range(50, 950)


def _lines(readings: Iterable[tuple[str, int]]) -> bytes:
    now = time.time_ns() // 1_000_000
    return "".join(f"{sensor},{value:03},{now}\n" for sensor, value in readings).encode()


class Feed(PacedFeed):
    def __init__(self, path: Path, rate: float) -> None:
        below = random.Random(1).randrange

        def lines(numbers: range) -> bytes:
            return _lines((f"sensor-{below(_SENSORS):04}", below(1000)) for _ in numbers)

        super().__init__(path, rate, lines)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        # What is lost from a window shows only once that window closes.
        closing = (
            (sensor, _SANE.start)
            for sensor, values in _recount(self.path)[1].items()
            for _ in range(_WINDOW - len(values))
        )
        with self.path.open("ab") as file:
            file.write(_lines(closing))


def _recount(readings: Path) -> tuple[list[str], dict[str, list[int]]]:
    """The lines that the job must write, and the values of each sensor's open window."""
    lines, numbers = [], Counter[str]()
    windows = defaultdict[str, list[int]](list)
    for line in readings.read_text().splitlines():
        sensor, value, _ = line.split(",")
        if int(value) in _SANE:
            numbers[sensor] += 1
            windows[sensor].append(int(value))
            if len(windows[sensor]) == _WINDOW:
                lines.append(f"{sensor},{numbers[sensor]},{sum(windows.pop(sensor)) / _WINDOW}")
    return lines, windows


def committed(output: Path) -> list[str]:
    """Flink's file sink hides a file until a checkpoint has it."""
    files = sorted(output.glob("part-*"), key=lambda file: file.stat().st_mtime_ns)
    return [line for file in files for line in file.read_text().splitlines()]


def judge(readings: Path, written: list[str]) -> Verdict:
    """As in `weir demo`, a missing, wrong or repeated average counts as five events."""
    expected, found = set(_recount(readings)[0]), set(written)
    repeated, wrong = len(written) - len(found), len(found - expected)
    newest, reordered = Counter[str](), 0
    for line in dict.fromkeys(line for line in written if line in expected):
        sensor, number, _ = line.split(",")
        reordered += int(number) < newest[sensor]
        newest[sensor] = max(newest[sensor], int(number))
    missing = len(expected - found)
    return Verdict(
        events_in=readings.read_bytes().count(b"\n"),
        events_out=len(written),
        lost=_WINDOW * missing,
        # A wrong average stands in for a missing one, unless there are more of them.
        duplicated=_WINDOW * (repeated + max(0, wrong - missing)),
        reordered=_WINDOW * reordered,
    )


def final_verdict(readings: Path, output: Path, patience: float = 45.0) -> Verdict:
    """Once the output is long enough, or has not grown for `patience` seconds."""
    wanted, written, grew_at = len(_recount(readings)[0]), committed(output), time.monotonic()
    while len(written) < wanted and time.monotonic() - grew_at < patience:
        time.sleep(0.5)
        if len(written) < len(written := committed(output)):
            grew_at = time.monotonic()
    return judge(readings, written)
