import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Browser, Page, expect

from harness import PATIENCE_SECONDS, Cluster, chromium
from shops import FLEET

expect.set_options(timeout=PATIENCE_SECONDS * 1000)

ALARMS = {
    "name": "alarms",
    # Only the tests move its operator.
    "pause_budget": "0s",
    "slo": {"p95": "2s", "high": "500ms"},
    "operators": [
        {
            "name": "in",
            "kind": "file-source",
            "pin": "edge-1",
            "priority": {"field": "level"},
            "config": {"path": "readings.jsonl", "rate": 150, "loop": True},
        },
        {"name": "count", "kind": "running-count", "config": {"key": "level"}},
        {"name": "out", "kind": "file-sink", "pin": "cloud-1", "config": {"path": "out.jsonl"}},
    ],
    "streams": [{"from": "in", "to": "count"}, {"from": "count", "to": "out"}],
    "placement": {"count": "edge-1"},
}


@dataclass
class Traffic:
    """What a page has asked for and complained of."""

    requests: list[tuple[str, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # The browser logs each failed request as an error, so a test that causes them must say so.
    may_fail: bool = False

    def unexpected_errors(self) -> list[str]:
        excused = ("Failed to load resource",) if self.may_fail else ()
        return [error for error in self.errors if not error.startswith(excused)]


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def traffic() -> Traffic:
    return Traffic()


@pytest.fixture
def page(browser: Browser, traffic: Traffic) -> Iterator[Page]:
    """A page that fails its test if it logs an error, writes, or talks to another origin."""
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    page.on("request", lambda request: traffic.requests.append((request.method, request.url)))
    page.on("pageerror", lambda error: traffic.errors.append(str(error)))
    page.on("console", lambda log: traffic.errors.append(log.text) if log.type == "error" else None)
    yield page
    origin = urlsplit(page.url)[:2]
    page.close()
    assert traffic.unexpected_errors() == []
    assert {(method, urlsplit(url)[:2]) for method, url in traffic.requests} == {("GET", origin)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """A cluster that runs `alarms`, whose events have all three priorities."""
    directory: Path = tmp_path_factory.mktemp("cluster")
    rows = [json.dumps({"level": level}) + "\n" for level in ("high", "medium", "low")]
    (directory / "readings.jsonl").write_text("".join(rows))
    cluster = Cluster(directory)
    try:
        cluster.apply(ALARMS)
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def shops(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    cluster = Cluster(tmp_path_factory.mktemp("shops"), fleet=FLEET)
    try:
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def amended_page(page: Page) -> Iterator[Page]:
    yield page
    page.unroute_all(behavior="ignoreErrors")
