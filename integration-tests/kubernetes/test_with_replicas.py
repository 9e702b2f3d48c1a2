"""deploy/kubernetes-ha, to which the cluster moves as docs/kubernetes.md says.

The move is for good, so this file's name puts it after the others.
"""

import json
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from cluster import SERVICES, Cluster
from control_plane import Refusal
from database import database
from emulated.network import Network
from emulated.pod import Pod
from emulated.policies import ports_of
from support import CHECKOUT, WEIR, run, until

REPLICAS = [f"{service}-{number}" for service in SERVICES for number in (0, 1)]


@pytest.fixture(scope="module")
def store(cluster: Cluster, network: Network) -> Iterator[tuple[str, Path]]:
    with database(cluster.directory / "store", network.sandbox(), cluster.kubelet.hosts) as server:
        yield server


@pytest.fixture(scope="module")
def replicated(cluster: Cluster, store: tuple[str, Path]) -> Cluster:
    (url, authority), backup = store, cluster.directory / "weir.backup"
    cluster.weir("apply", CHECKOUT / "examples/counts.yaml")
    cluster.weir("backup", backup)
    single = ["statefulset/analyzer", "statefulset/tuner", "deploy/monitor", "deploy/planner"]
    cluster.api.kubectl("delete", "--namespace=weir", "--cascade=foreground", *single)
    run(WEIR, "restore", backup, env={"WEIR_STORE": f"{url}?sslrootcert={authority}"})
    cluster.api.kubectl(
        *["create", "secret", "generic", "store", "--namespace=weir"],
        f"--from-literal=url={url}?sslrootcert=/etc/weir/store/ca.pem",
        f"--from-file=ca.pem={authority}",
    )
    agents = cluster.pods("agent")
    overlay = Path(__file__).parent / "overlays/replicated"
    strictly = ["--validate=strict", "--warnings-as-errors"]
    cluster.api.kubectl("apply", *strictly, "--kustomize", overlay)
    for name in REPLICAS:
        cluster.ready(name)
    until(lambda: all(pod.ending.is_set() for pod in agents))
    for pod in agents:
        cluster.ready("agent", pod.node.name)
    cluster.until_attached()
    return cluster


def reading(cluster: Cluster, pod: Pod, name: str) -> float:
    lines = cluster.scrape(pod).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.split(" ")[0] == name)


def test_replicas_start_at_once_on_different_nodes_and_pass_their_probes(
    replicated: Cluster,
) -> None:
    for service in SERVICES:
        pods = replicated.pods(service)
        assert sorted(pod.node.name for pod in pods) == ["cloud-1", "edge-1"], service
        for pod in pods:
            assert pod.probe(pod.granted[0], "livenessProbe"), pod.name
            assert pod.restarts == 0, pod.log.read_text()


def test_of_the_services_only_analyzers_may_call_out(replicated: Cluster) -> None:
    pods = {name: replicated.ready(name).latest for name in [*REPLICAS, "agent"]}
    policies = replicated.kubelet.policies()
    server = {"ports": [{"containerPort": 5432, "protocol": "TCP"}]}
    store = {"metadata": {"namespace": "default"}, "spec": {"containers": [server]}}
    targets = {name: pods[name] for name in REPLICAS} | {"store": store}
    for source, pod in pods.items():
        allowed = [name for name, to in targets.items() if policies.allow(pod, to, ports_of(to)[0])]
        # Agents may call anything outside Weir's namespaces.
        expected = {"analyzer": [*REPLICAS, "store"], "agent": [*REPLICAS[:4], "store"]}
        assert allowed == expected.get(source.split("-")[0], []), source


def test_every_monitor_and_tuner_hears_of_the_fleet(replicated: Cluster) -> None:
    def lacking() -> list[str]:
        wanted = [("monitor", "weir_monitor_nodes", 2), ("tuner", "weir_tuner_pipelines", 1)]
        return [
            pod.name
            for service, name, least in wanted
            for pod in replicated.pods(service)
            if reading(replicated, pod, name) < least
        ]

    until(lacking, lambda names: not names)


def test_a_standby_passes_calls_on_and_replaces_a_frozen_leader(replicated: Cluster) -> None:
    def leads(pod: Pod) -> float:
        return reading(replicated, pod, "weir_analyzer_leading")

    standby, leader = sorted(replicated.pods("analyzer"), key=leads)
    assert (leads(standby), leads(leader)) == (0, 1)
    env = replicated.admin() | {"WEIR_SERVER": f"{standby.sandbox.address}:7700"}

    def states() -> list[str]:
        status = json.loads(run(WEIR, "--json", "status", env=env))
        assert "counts" in [pipeline["name"] for pipeline in status["pipelines"]]
        return [node["state"] for node in status["nodes"]]

    assert states() == ["ready"] * 2
    leader.containers["analyzer"].send(signal.SIGSTOP)
    try:
        until(lambda: leads(standby))
        until(states, lambda seen: seen == ["ready"] * 2)
    finally:
        leader.containers["analyzer"].send(signal.SIGCONT)
    until(lambda: not leads(leader))


def test_a_drain_takes_one_replica_of_each_service_and_no_more(replicated: Cluster) -> None:
    def evict(name: str) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        replicated.api.call("POST", f"/api/v1/namespaces/weir/pods/{name}/eviction", eviction)

    def allowed() -> list[int]:
        budgets = replicated.api.items("/apis/policy/v1/namespaces/weir/poddisruptionbudgets")
        return [budget["status"]["disruptionsAllowed"] for budget in budgets]

    until(allowed, lambda seen: seen == [1] * len(SERVICES))
    # So the evicted stay away.
    replicated.api.kubectl("cordon", "cloud-1", "edge-1")
    for service in SERVICES:
        evict(f"{service}-0")
        with pytest.raises(Refusal, match="disruption budget"):
            evict(f"{service}-1")
    until(lambda: not any(replicated.pods(f"{service}-0") for service in SERVICES))
    until(lambda: replicated.try_weir("status").returncode == 0)
    replicated.until_attached()
    until(lambda: replicated.pipeline("counts")["p95_ms"])
    replicated.weir("delete", "counts")
