"""Running commands, and waiting for conditions."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

CHECKOUT = Path(__file__).resolve().parents[2]
WEIR = Path(os.environ["WEIR_BINARY"])
PATIENCE_SECONDS = 120.0


def attempt(
    *command: str | Path, given: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """No variable but PATH is inherited, so none can name another cluster."""
    return subprocess.run(
        command,
        input=given,
        env={"PATH": os.environ["PATH"], **(env or {})},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


def run(*command: str | Path, given: str = "", env: Mapping[str, str] | None = None) -> str:
    ended = attempt(*command, given=given, env=env)
    assert ended.returncode == 0, f"{command} failed: {ended.stdout}{ended.stderr}"
    return ended.stdout


def until(
    look: Callable[[], T], holds: Callable[[T], object] = bool, seconds: float = PATIENCE_SECONDS
) -> T:
    deadline = time.monotonic() + seconds
    while not holds(seen := look()):
        assert time.monotonic() < deadline, f"after {seconds} s it is still {seen!r}"
        time.sleep(0.2)
    return seen


def millicores(quantity: str) -> int:
    return int(quantity[:-1]) if quantity.endswith("m") else round(float(quantity) * 1000)


def cpu_of(container: Json) -> tuple[int, int]:
    """The request and the limit in a container's spec or status. 0 is none."""
    resources = container.get("resources", {})
    request, limit = (resources.get(kind, {}).get("cpu", "0") for kind in ("requests", "limits"))
    return millicores(request), millicores(limit)
