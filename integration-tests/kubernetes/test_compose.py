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

FILES = {"single": ["compose.yaml"], "replicated": ["compose.yaml", "compose.ha.yaml"]}


@pytest.fixture(scope="module", params=FILES)
def config(request: pytest.FixtureRequest) -> Json:
    files = [f"--file={CHECKOUT / 'deploy/compose' / name}" for name in FILES[request.param]]
    env = {"WEIR_STORE_PASSWORD": "secret"}
    return dict(json.loads(run("docker-compose", *files, "config", "--format=json", env=env)))


@pytest.fixture
def compose(config: Json, network: Network, scratch: Path) -> Iterator[Compose]:
    directory = scratch / f"compose-{config['name']}"
    directory.mkdir()
    with closing(Compose(config, network, directory, without="jaeger")) as compose:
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
    assert len({port["published"] for port in ports}) == len(ports)


def test_the_services_run_a_pipeline_are_scraped_and_send_traces(compose: Compose) -> None:
    programs = [name for name, own in compose.services.items() if "weir" in own["image"]]
    analyzers = [name for name in programs if name.startswith("analyzer")]
    server = "--server=" + ",".join(f"{compose.sandboxes[own].address}:7700" for own in analyzers)

    def weir(*arguments: str | Path) -> Json:
        return dict(json.loads(run(WEIR, "--json", server, *arguments, "--insecure")))

    def prometheus(path: str) -> Json:
        url = f"http://{compose.sandboxes['prometheus'].address}:9090/api/v1/{path}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as answer:
            return dict(json.load(answer)["data"])

    def until_one_leads() -> str:
        def leaders() -> list[str]:
            found = prometheus("query?query=weir_analyzer_leading==1")["result"]
            names = (own["metric"]["instance"].split(":")[0] for own in found)
            return [name for name in names if compose.containers[name].is_running()]

        return until(leaders, lambda names: len(names) == 1)[0]

    probed = [name for name, own in compose.services.items() if "healthcheck" in own]
    assert set(programs) <= set(probed)
    until(lambda: [name for name in probed if not compose.is_healthy(name)], lambda ill: not ill)
    until(lambda: compose.containers["analyzer"].execute("weir", "status").returncode == 0)
    until(lambda: [node["state"] for node in weir("status")["nodes"]] == ["ready"] * 2)
    weir("apply", CHECKOUT / "examples/counts.yaml")
    weir("migrate", "counts/count", "--to", "cloud-1")
    until(lambda: compose.containers["cloud-1"].execute("tail", "/srv/weir/counts.jsonl").stdout)
    for name in analyzers:
        status = compose.containers[name].execute("weir", "status", "--server=127.0.0.1:7700")
        assert "counts" in status.stdout, status

    scraper = compose.containers["prometheus"]
    checked = scraper.execute("promtool", "check", "config", "/etc/prometheus/prometheus.yml")
    assert checked.returncode == 0, checked
    until(lambda: prometheus("query?query=up==1")["result"], lambda up: len(up) == len(programs))
    until(lambda: prometheus("query?query=weir_pipeline_state")["result"])
    assert prometheus("rules")["groups"]
    until(
        lambda: set((compose.directory / "senders").read_text().split()),
        lambda senders: senders >= {"weir-analyzer", "weir-monitor", "weir-agent"},
    )
    leader = until_one_leads()
    if len(analyzers) > 1:
        for name in (leader, "monitor", "planner", "tuner"):
            compose.containers[name].stop(0)
            programs.remove(name)
        until_one_leads()
        until(lambda: [node["state"] for node in weir("status")["nodes"]] == ["ready"] * 2)
        until(lambda: weir("status", "counts")["pipelines"][0]["p95_ms"])
        weir("migrate", "counts/count", "--to", "edge-1")
    assert [compose.containers[name].stop(45) for name in programs] == [0] * len(programs)
