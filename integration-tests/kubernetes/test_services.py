"""The containers of deploy/kubernetes at work, on the emulated kubelet."""

import json
import signal
import socket
import ssl

from cluster import MANIFESTS, SERVICES, Cluster
from emulated.policies import ports_of
from support import CHECKOUT, WEIR, attempt, run, until

PROBES = ["startupProbe", "readinessProbe", "livenessProbe"]


def test_every_container_starts_at_once_and_passes_its_three_probes(cluster: Cluster) -> None:
    for pod in [*map(cluster.ready, SERVICES), *cluster.pods("agent")]:
        [container] = pod.granted
        assert all(kind in container and pod.probe(container, kind) for kind in PROBES), pod.name
        assert pod.restarts == 0, pod.log.read_text()


def test_a_service_that_hangs_fails_its_liveness_probe(cluster: Cluster) -> None:
    pod = cluster.ready("planner")
    pod.containers["planner"].send(signal.SIGSTOP)
    try:
        assert not pod.probe(pod.granted[0], "livenessProbe")
    finally:
        pod.containers["planner"].send(signal.SIGCONT)


def test_health_checks_who_answers(cluster: Cluster) -> None:
    agent = f"{cluster.ready('agent', 'edge-1').sandbox.address}:7704"
    assert cluster.weir("health")["serving"]
    assert cluster.weir("health", agent, "--node", "edge-1") == {"address": agent, "serving": True}
    for wrong in ([agent], [agent, "--node", "cloud-1"], [agent.replace("7704", "7709")]):
        ended = cluster.try_weir("health", *wrong)
        assert (ended.returncode, f"cannot check {wrong[0]}" in ended.stderr) == (1, True), ended
    without_tls = attempt(WEIR, "health", agent)
    assert (without_tls.returncode, "--insecure" in without_tls.stderr) == (2, True), without_tls


def test_each_service_has_its_own_role_and_the_scraper_reads_only_metrics(cluster: Cluster) -> None:
    for service in SERVICES:
        assert "weir_build_info" in cluster.scrape(cluster.ready(service))
    assert "a scraper may not" in cluster.scrape(cluster.ready("analyzer"), "/")
    for service in SERVICES:
        env = cluster.admin() | {"WEIR_TLS_DIR": str(cluster.certs / service)}
        assert f" {service} may not" in attempt(WEIR, "status", env=env).stderr


def test_an_agent_has_only_its_own_token_and_cannot_write_to_cgroups(cluster: Cluster) -> None:
    agent = cluster.ready("agent", "edge-1").containers["agent"]
    assert agent.execute("ls", "/run/weir").stdout == "token\n"
    assert "No such file" in agent.execute("ls", "/etc/weir/invitations").stderr
    assert "Read-only" in agent.execute("touch", "/host/cgroup/new").stderr


def test_policies_allow_only_the_calls_that_weir_makes(cluster: Cluster) -> None:
    pods = {name: cluster.ready(name) for name in [*SERVICES, "agent", "api"]}
    policies = cluster.kubelet.policies()
    allowed = {
        source: [
            target
            for target, pod in pods.items()
            if target != source
            and policies.allow(pods[source].latest, pod.latest, ports_of(pod.latest)[0])
        ]
        for source in pods
    }
    assert {source: targets for source, targets in allowed.items() if targets} == {
        "analyzer": ["monitor", "planner", "tuner"],
        "agent": ["analyzer", "monitor", "api"],
    }
    agent = pods["agent"].containers["agent"]
    health = ["weir", "health", "--tls-dir=/var/lib/weir/agent/identity", "--timeout=1s"]
    assert "certificate" in agent.execute(*health, "monitor.weir.svc:7701").stderr
    assert "certificate" not in agent.execute(*health, "tuner.weir.svc:7703").stderr


def test_a_pipeline_moves_between_agents_and_outlives_every_pod(cluster: Cluster) -> None:
    output = cluster.kubelet.nodes["cloud-1"].root / "srv/weir/counts.jsonl"

    def until_it_grows() -> None:
        size = output.stat().st_size if output.exists() else 0
        until(lambda: output.exists() and output.stat().st_size > size + 10_000)

    cluster.weir("apply", CHECKOUT / "examples/counts.yaml")
    until_it_grows()
    other = {"edge-1": "cloud-1", "cloud-1": "edge-1"}[
        cluster.pipeline("counts")["placement"]["count"]
    ]
    cluster.weir("migrate", "counts/count", "--to", other)

    old = [*map(cluster.ready, SERVICES), *cluster.pods("agent")]
    # An agent that has joined needs no token.
    cluster.api.kubectl("delete", "secret", "invitations", "--namespace", "weir-agents")
    cluster.delete(*old)
    assert [pod.exit_statuses for pod in old] == [[0]] * 6
    cluster.until_attached()
    until_it_grows()
    assert cluster.pipeline("counts")["placement"]["count"] == other
    until(lambda: cluster.pipeline("counts")["p95_ms"])
    cluster.weir("delete", "counts")

    counts: dict[str, set[int]] = {}
    for record in map(json.loads, output.read_text().split("\n")[:-1]):
        counts.setdefault(record["sensor"], set()).add(record["n"])
    assert counts
    assert all(seen == set(range(1, len(seen) + 1)) for seen in counts.values())


def test_a_removed_node_is_invited_again_and_others_are_left_alone(cluster: Cluster) -> None:
    cluster.weir("node", "remove", "edge-1", "--force")
    said = run(MANIFESTS / "invite-nodes", "cluster", env=cluster.admin()).splitlines()
    assert {"cloud-1 has joined already", "edge-1 is invited"} <= set(said)
    cluster.delete(*cluster.pods("agent", "edge-1"))
    cluster.until_attached()


def test_certificates_are_renewed_in_place_and_never_under_a_second_authority(
    cluster: Cluster,
) -> None:
    stray = attempt(MANIFESTS / "make-secrets", cluster.directory / "other", env=cluster.env)
    assert (stray.returncode, "has an authority already" in stray.stderr) == (1, True)

    pod, admin = cluster.ready("planner"), cluster.certs / "admin"
    client = ssl.create_default_context(cafile=admin / "ca.pem")
    client.load_cert_chain(admin / "cert.pem", admin / "key.pem")

    def serial() -> object:
        with client.wrap_socket(socket.socket(), server_hostname="planner.weir.svc") as connection:
            connection.connect((pod.sandbox.address, 7702))
            return (connection.getpeercert() or {})["serialNumber"]

    before = serial()
    run(MANIFESTS / "make-secrets", cluster.certs, env=cluster.env)
    pod.volumes.refresh()
    until(serial, lambda now: now != before)
    assert pod.restarts == 0
