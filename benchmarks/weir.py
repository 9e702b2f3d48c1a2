"""Runs the `weir` binary."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_INFEASIBLE = 1


@dataclass(frozen=True)
class Run:
    report: dict[str, Any]
    peak_bytes: int


@dataclass(frozen=True)
class Weir:
    binary: Path

    def plan(self, scenario: Path, algorithm: str, *options: str) -> Run:
        return self._run("plan", str(scenario), "--algorithm", algorithm, *options)

    def evaluate(self, scenario: Path) -> Run:
        return self._run("evaluate", str(scenario))

    def json(self, *arguments: str) -> dict[str, Any]:
        return self._run(*arguments).report

    def _run(self, *arguments: str) -> Run:
        command = [str(self.binary.absolute()), *arguments, "--json"]
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            process = subprocess.Popen(command, stdout=out, stderr=err)
            # Only wait4 gives the peak memory of one child. Linux starts that figure at this
            # script's own size, so it can overstate a small run but never understates one.
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            out.seek(0)
            err.seek(0)
            text = out.read()
            if process.returncode not in (0, _INFEASIBLE) or not text:
                sys.exit(f"`{' '.join(command)}` exited {process.returncode}:\n{err.read()}")
        return Run(json.loads(text), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def parser(description: str | None, scenarios: bool = True) -> argparse.ArgumentParser:
    """The arguments that every benchmark takes."""
    result = argparse.ArgumentParser(description=description)
    if scenarios:
        result.add_argument("scenarios", type=Path, metavar="SCENARIO_DIR")
    result.add_argument(
        "--weir",
        type=binary,
        default=str(Path(__file__).parent.parent / "target/dist/weir"),
        metavar="PATH",
        help="the binary to measure (default: target/dist/weir)",
    )
    return result


def binary(text: str) -> Weir:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"no {text}; build it with `cargo build --profile dist`")
    return Weir(Path(text))
