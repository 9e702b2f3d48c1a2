"""The live services that tests share."""

import json
import os
import shutil
import sys
from dataclasses import dataclass

import pytest
import weir
from pipelines import counting
from processes import ANY_PORT, REPOSITORY, WEIR, eventually, run, secure_services, service, started


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    """A developer's own settings must not send a test to their fleet."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WEIR_", "OTEL_"))]:
            patch.delenv(name)
        patch.setenv("WEIR_ENFORCEMENT", "cooperative")
        yield


@dataclass
class Cluster:
    addresses: dict[str, str]
    pids: dict[str, int]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """`weir up`, with a measured pipeline `counts` whose `count` has been moved there and back."""
    directory = tmp_path_factory.mktemp("cluster")
    shutil.copy(REPOSITORY / "examples/readings.jsonl", directory)
    options = ["--interval", "1s", "--data-dir", directory, "--allow-program", sys.executable]
    with started("up", "--json", "--listen", ANY_PORT, *options) as line:
        processes = json.loads(line)["processes"]
        addresses = {process["name"]: process["address"] for process in processes}
        with weir.Analyzer(addresses["analyzer"]) as analyzer:
            analyzer.apply_pipeline(counting("counts"))
            analyzer.migrate_operator("counts", "count", to="edge-2")
            analyzer.migrate_operator("counts", "count", to="edge-1")
            eventually(lambda: analyzer.explain_pipeline("counts").latency.stages)
        yield Cluster(addresses, {process["name"]: process["pid"] for process in processes})


@pytest.fixture
def analyzer(cluster):
    """Afterwards, the pipelines that the test has applied are deleted."""
    with weir.Analyzer(cluster.addresses["analyzer"]) as analyzer:
        yield analyzer
        for status in analyzer.get_status().pipelines:
            if (name := status.deployment.pipeline.name) != "counts":
                analyzer.delete_pipeline(name)


@pytest.fixture(scope="session")
def lone_planner():
    with service("planner") as address:
        yield address


@pytest.fixture(scope="session")
def lone_tuner():
    with service("tuner") as address:
        yield address


@pytest.fixture(scope="session")
def identities(tmp_path_factory):
    """The directory of an authority, with an identity in it for each role but `agent`."""
    directory = tmp_path_factory.mktemp("certs")
    run(WEIR, "certs", "init", "--dir", directory)
    for role in ("admin", "viewer", "analyzer", "monitor", "planner", "tuner"):
        run(WEIR, "certs", "issue", role, role, "--dir", directory)
    run(WEIR, "certs", "issue", "service", "service", "--dir", directory, "--host", "control.test")
    return directory


@pytest.fixture(scope="session")
def secure_analyzer(identities, tmp_path_factory):
    """The address of an analyzer under mutual TLS, with the other services and no agent."""
    directory = tmp_path_factory.mktemp("analyzer")
    with secure_services(identities / "service", "--data-dir", directory) as address:
        yield address
