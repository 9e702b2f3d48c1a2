"""Starts the real `weir` and a real browser, for the tests and for the screenshot."""

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, Route, sync_playwright

PATIENCE_SECONDS = 60
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-lcd-text",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def weir_binary() -> str:
    if "WEIR_BINARY" not in os.environ:
        raise RuntimeError("set WEIR_BINARY to the path of `weir`")
    return os.environ["WEIR_BINARY"]


@contextmanager
def chromium() -> Iterator[Browser]:
    executable = shutil.which("chromium")
    if executable is None:
        raise RuntimeError("`chromium` is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET_CHROMIUM)
        try:
            yield browser
        finally:
            browser.close()


def amend(page: Page, method: str, change: Callable[[dict[str, Any]], None]) -> None:
    """Changes the analyzer's answers on their way, for a state that would not hold still."""

    def handle(route: Route) -> None:
        answer = route.fetch().json()
        change(answer)
        route.fulfill(json=answer)

    page.route(f"**/api/{method}?*", handle)


class Weir:
    """A `weir` command that runs until it is stopped, with all that it prints in `log`."""

    def __init__(
        self,
        log: Path,
        *arguments: str,
        program: Path | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [program or weir_binary(), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def printed(self, pattern: str) -> str:
        """Waits for output that matches. If none comes, it stops the command."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(pattern, self.log.read_text(), re.MULTILINE)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"weir did not print {pattern}:\n{self.log.read_text()}")
            time.sleep(0.05)
        return found.group()

    def stop(self) -> None:
        # Not SIGINT, which a run in the background passes on as ignored.
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise


class Demo(Weir):
    """`weir demo`, which stays up after its story."""

    def __init__(self, directory: Path, duration: str) -> None:
        super().__init__(directory / "demo.log", "demo", "--duration", duration, "--keep")
        self.dashboard = self.printed(r"http://\S+(?=\s)")


class Cluster(Weir):
    """`weir up` with its default fleet or another, and the commands that act on it."""

    def __init__(
        self,
        directory: Path,
        listen: str = "127.0.0.1:0",
        fleet: dict[str, Any] | None = None,
        flags: tuple[str, ...] = (),
    ) -> None:
        self.directory = directory
        options = ["--listen", listen, "--interval", "1s", "--data-dir", str(directory)]
        if fleet is not None:
            file = directory / "fleet.json"
            file.write_text(json.dumps(fleet))
            options.append(str(file))
        super().__init__(directory / "up.log", "up", "--json", *options, *flags)
        started = json.loads(self.printed(r'^\{.*"server".*\}$'))
        self.server: str = started["server"]
        self.dashboard: str = started["dashboard"]

    def run(self, *arguments: str) -> None:
        command = [weir_binary(), *arguments, "--server", self.server]
        subprocess.run(command, check=True, timeout=PATIENCE_SECONDS)

    def apply(self, pipeline: dict[str, Any], *flags: str) -> None:
        file = self.directory / f"{pipeline['name']}.json"
        file.write_text(json.dumps(pipeline))
        self.run("apply", str(file), *flags)

    def apply_misplaced(self) -> None:
        """Applies the pipeline `advised`, which is advised to move its filter to the edge."""
        source = {"path": "readings.jsonl", "rate": 300, "loop": True}
        urgent, sink = {"expression": "level == 'high'"}, {"path": "a.jsonl"}
        pipeline = {
            "name": "advised",
            "mode": "advise",
            "operators": [
                {"name": "in", "kind": "file-source", "pin": "edge-1", "config": source},
                {"name": "urgent", "kind": "filter", "config": urgent},
                {"name": "out", "kind": "file-sink", "pin": "cloud-1", "config": sink},
            ],
            "streams": [{"from": "in", "to": "urgent"}, {"from": "urgent", "to": "out"}],
            "placement": {"urgent": "cloud-1"},
        }
        self.apply(pipeline)
