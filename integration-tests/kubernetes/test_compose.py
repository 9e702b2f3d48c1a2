"""deploy/compose, on the emulated runtime. Prometheus is real, and the trace viewer a stand-in."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from emulated.compose import Compose
from emulated.network import Network
from support import CHECKOUT, WEIR, Json, run, until

PROGRAMS = ["analyzer", "monitor", "planner", "tuner", "edge-1", "cloud-1"]


@pytest.fixture(scope="module")
def config() -> Json:
    file = CHECKOUT / "deploy/compose/compose.yaml"
    return dict(json.loads(run("docker-compose", "--file", file, "config", "--format=json")))


@pytest.fixture
def compose(config: Json, network: Network, scratch: Path) -> Iterator[Compose]:
    (scratch / "compose").mkdir()
    with closing(Compose(config, network, scratch / "compose", without="jaeger")) as compose:
        sandbox, collector = compose.sandboxes["jaeger"], "emulated.collector"
        command = [sys.executable, "-m", collector, f"{sandbox.address}:4317"]
        with (
            (compose.directory / "senders").open("w") as senders,
            subprocess.Popen(
                ["nsenter", f"--net={sandbox.namespace}", *command], stdout=senders
            ) as process,
        ):
            yield compose
            process.kill()


def test_ports_are_published_on_loopback_only(config: Json) -> None:
    ports = [port for service in config["services"].values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_services_run_a_pipeline_are_scraped_and_send_traces(compose: Compose) -> None:
    def weir(*arguments: str | Path) -> Json:
        server = f"--server={compose.sandboxes['analyzer'].address}:7700"
        return dict(json.loads(run(WEIR, "--json", server, *arguments, "--insecure")))

    def prometheus(path: str) -> Json:
        url = f"http://{compose.sandboxes['prometheus'].address}:9090/api/v1/{path}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as answer:
            return dict(json.load(answer)["data"])

    until(lambda: [name for name in PROGRAMS if not compose.is_healthy(name)], lambda ill: not ill)
    until(lambda: [node["state"] for node in weir("status")["nodes"]] == ["ready"] * 2)
    weir("apply", CHECKOUT / "examples/counts.yaml")
    weir("migrate", "counts/count", "--to", "cloud-1")
    until(lambda: compose.containers["cloud-1"].execute("tail", "/srv/weir/counts.jsonl").stdout)
    assert "counts" in compose.containers["analyzer"].execute("weir", "status").stdout

    scraper = compose.containers["prometheus"]
    checked = scraper.execute("promtool", "check", "config", "/etc/prometheus/prometheus.yml")
    assert checked.returncode == 0, checked
    until(lambda: prometheus("query?query=up==1")["result"], lambda up: len(up) == len(PROGRAMS))
    until(lambda: prometheus("query?query=weir_pipeline_state")["result"])
    assert prometheus("rules")["groups"]
    until(
        lambda: set((compose.directory / "senders").read_text().split()),
        lambda senders: senders >= {"weir-analyzer", "weir-monitor", "weir-agent"},
    )
    assert [compose.containers[name].stop(45) for name in PROGRAMS] == [0] * len(PROGRAMS)
