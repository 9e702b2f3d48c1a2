"""Finds or builds the programs that an example needs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from children import Failure

CHECKOUT = Path(__file__).resolve().parents[2]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cache() -> Path:
    """Where downloads and builds are kept between runs."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weir"
    folder = Path(os.environ.get("WEIR_EXAMPLE_CACHE") or usual).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def require(program: str, advice: str) -> str:
    found = shutil.which(program)
    if not found:
        raise Failure(f"`{program}` is not on PATH; {advice}")
    return found


def run(what: str, *command: str | Path, cwd: Path | None = None) -> None:
    """Its output is shown only if it fails."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"cannot {what}:\n{(done.stdout + done.stderr)[-4000:].strip()}")


def maven(pom: Path, *arguments: str) -> None:
    mvn = require("mvn", "install Maven and a JDK, 17 or later")
    run(f"build {pom}", mvn, "--batch-mode", "--quiet", "--file", pom, *arguments)


def find_weir() -> Path:
    """The one in WEIR_BINARY, or on PATH, or else built from this checkout."""
    if named := os.environ.get("WEIR_BINARY"):
        if not (Path(named).is_file() and os.access(named, os.X_OK)):
            raise Failure(f"WEIR_BINARY is {named}, which is not a program")
        return Path(named).absolute()
    if found := shutil.which("weir"):
        return Path(found).absolute()
    cargo = require("cargo", "install Rust to build `weir`, or set WEIR_BINARY")
    note("Building weir, which takes some minutes the first time.")
    command = [cargo, "build", "--release", "--locked", "--package", "weir"]
    command += ["--message-format", "json-render-diagnostics"]
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=False)
    built = (json.loads(line).get("executable") for line in done.stdout.splitlines())
    binary = next((Path(path) for path in built if path and Path(path).name == "weir"), None)
    if done.returncode or not binary:
        raise Failure("cannot build weir")
    return binary
