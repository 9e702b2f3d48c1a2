"""The example's RIoTBench pipelines, with another name, load and place."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from cluster import Cluster

EXAMPLES = Path(__file__).parent.parent / "examples/riotbench"


def furnish(live: Cluster) -> None:
    """Puts the pipelines' files and 10,000 generated rows into the data directory."""
    shutil.copytree(EXAMPLES, live.folder, dirs_exist_ok=True)
    command = [sys.executable, str(EXAMPLES / "generate.py"), str(live.folder), "--rows", "10000"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def apply(live: Cluster, example: str, name: str, load: str, more: str, only_on: str = "") -> None:
    """`load` takes the place of the source's `rate`, and `more` is YAML to add."""
    text = (EXAMPLES / f"{example}.yaml").read_text().replace("rate: 200", load)
    text = re.sub(rf"(name|path): {example}\b", rf"\1: {name}", text)
    if only_on:
        text = re.sub(r"pin: [\w-]+", f"pin: {only_on}", text) + f"allow: [{only_on}]\n"
    (live.folder / f"{name}.yaml").write_text(text + more)
    live.call("apply", str(live.folder / f"{name}.yaml"))
