"""The agents of the DaemonSet resize pods, with their own tokens. The kubelet is emulated."""

import signal
from collections.abc import Iterator
from contextlib import closing
from itertools import count

import pytest

from cluster import EXAMPLE, Cluster
from control_plane import Refusal
from shop import PODS, Shop
from support import Json, cpu_of, until

NUMBERS = count(1)
# At the default interval, a cut can take twelve of them.
TUNING_SECONDS = 300


@pytest.fixture
def shop(cluster: Cluster) -> Iterator[Shop]:
    with closing(Shop(cluster, f"case{next(NUMBERS):02}")) as shop:
        yield shop


def test_the_example_is_cut_to_what_it_needs_and_gets_its_own_limit_back(shop: Shop) -> None:
    cluster, pod = shop.cluster, shop.cluster.ready("api")
    cluster.weir("apply", EXAMPLE / "pipeline.yaml")

    def is_tuned(status: Json) -> bool:
        [worker] = status["workers"]
        is_cut = 0 < worker["limit_millicores"] == shop.enforced(pod) <= 500
        return is_cut and status["late"] is False and 30 < status["offered_per_second"] < 70

    until(lambda: cluster.pipeline("api"), is_tuned, TUNING_SECONDS)
    moving = cluster.try_weir("migrate", f"api/{pod.node.name}", "--to", "edge-1")
    assert moving.returncode != 0
    assert "Kubernetes decides where pods run" in moving.stderr
    cluster.weir("delete", "api")
    shop.until_it_has(pod, 100, 1000)
    assert pod.restarts == 0


def test_a_starved_pod_is_raised_until_it_meets_its_objective(shop: Shop) -> None:
    pod = shop.start(shop.container(50, 150, per_second=100))
    shop.apply(mode="advise")
    # Only its cgroup tells of throttling.
    until(shop.status, lambda now: now["late"] and now["workers"][0]["throttled_share"] > 0.1)
    shop.apply()
    until(shop.status, lambda now: now["late"] is False, TUNING_SECONDS)
    assert shop.enforced(pod) > 200


def test_advice_changes_no_pod_until_it_is_approved(shop: Shop) -> None:
    pod = shop.start(shop.container(100, 1000))
    shop.apply(mode="advise", cpu_limit={"max": "800m"})

    def advice() -> list[Json]:
        decisions = shop.cluster.weir("decisions", shop.name)["decisions"]
        return [own for own in decisions if own["outcome"] == "advised"]

    latest = until(advice, seconds=TUNING_SECONDS)[-1]
    assert shop.asked(pod) == (100, 1000)
    shop.cluster.weir("approve", str(latest["id"]))
    until(lambda: shop.enforced(pod), lambda limit: limit < 800)


def test_a_resize_keeps_the_qos_class(shop: Shop) -> None:
    guaranteed, burstable = (shop.start(shop.container(request, 500)) for request in (500, 400))
    # The server refuses what a resize of the limit alone would do to either.
    for pod in (guaranteed, burstable):
        limit = "600m" if pod is guaranteed else "400m"
        spec = {"containers": [{"name": "api", "resources": {"limits": {"cpu": limit}}}]}
        with pytest.raises(Refusal, match="QOS Class may not change"):
            shop.cluster.api.call("PATCH", f"{pod.path}/resize", {"spec": spec})
    for each, request in ((200, 199), (600, 400)):
        shop.hold_at(2 * each)
        shop.until_it_has(guaranteed, each, each)
        shop.until_it_has(burstable, request, each)
    shop.delete()
    shop.until_it_has(guaranteed, 500, 500)
    shop.until_it_has(burstable, 400, 500)


def test_a_deferred_or_infeasible_resize_is_reported_with_the_limit_in_force(shop: Shop) -> None:
    # The node has 1500m, of which its agent requests 100m.
    pod = shop.start(shop.container(400, 400))
    with closing(Shop(shop.cluster, "neighbour")) as neighbour:
        neighbour.start(neighbour.container(800, 800))
        shop.hold_at(900)
        shop.until_reported({"edge-1": 400}, f"the resize of pod {pod.name} is deferred")
        assert (shop.asked(pod), shop.enforced(pod)) == ((900, 900), 400)
    shop.until_reported({"edge-1": 900})
    shop.hold_at(1800)
    shop.until_reported({"edge-1": 900}, f"the resize of pod {pod.name} is infeasible")
    shop.hold_at(700)
    shop.until_reported({"edge-1": 700})
    shop.delete()
    shop.until_it_has(pod, 400, 400)


def test_a_resize_that_admission_refuses_is_reported_and_tried_again(shop: Shop) -> None:
    pod, ranges = shop.start(shop.container(100, 500)), "/api/v1/namespaces/shop/limitranges"
    limits = [{"type": "Container", "max": {"cpu": "600m"}}]
    shop.cluster.api.call("POST", ranges, {"metadata": {"name": "cap"}, "spec": {"limits": limits}})
    try:
        shop.hold_at(800)
        shop.until_reported({"edge-1": 500}, "maximum cpu usage per Container is 600m")
    finally:
        shop.cluster.api.call("DELETE", f"{ranges}/cap")
    shop.until_it_has(pod, 100, 800)


def test_pods_share_their_nodes_limit_as_they_come_and_go(shop: Shop) -> None:
    first = shop.start(shop.container(100, 1000))
    shop.hold_at(600)
    second = shop.start(shop.container(100, 900))
    far = shop.start(shop.container(100, 800), node="cloud-1")
    for pod, limit in ((first, 300), (second, 300), (far, 600)):
        shop.until_it_has(pod, 100, limit)
    shop.until_reported({"cloud-1": 600, "edge-1": 600})
    shop.cluster.api.call("PATCH", first.path, {"metadata": {"labels": {"app": None}}})
    shop.until_it_has(first, 100, 1000)
    shop.until_it_has(second, 100, 600)
    shop.cluster.delete(far)
    shop.until_reported({"edge-1": 600})


def test_a_killed_agent_remembers_what_pods_had_and_tells_a_successor_apart(shop: Shop) -> None:
    lasting, replaced = (shop.start(shop.container(100, limit)) for limit in (700, 800))
    shop.hold_at(600)
    shop.until_reported({"edge-1": 600})
    agent = shop.cluster.ready("agent", "edge-1")
    process = agent.containers["agent"]
    process.send(signal.SIGSTOP)
    try:
        shop.cluster.delete(replaced)
        successor = shop.start(shop.container(100, 900), name=replaced.name)
    finally:
        process.send(signal.SIGKILL)
    shop.until_it_has(successor, 100, 300)
    assert agent.restarts == 1
    shop.delete()
    shop.until_it_has(lasting, 100, 700)
    shop.until_it_has(successor, 100, 900)


def test_one_container_of_several_is_resized(shop: Shop) -> None:
    sidecar = {"name": "log", "command": ["sleep", "infinity"], "ports": [], "startupProbe": None}
    pod = shop.start(shop.container(100, 500), shop.container(50, 60) | sidecar)
    assert "name one in `container`" in shop.try_apply().stderr
    shop.hold_at(300, {"container": "api"})
    shop.until_it_has(pod, 100, 300)
    assert cpu_of(pod.granted[1]) == (50, 60)


def test_what_cannot_be_tuned_is_refused_with_its_cause(shop: Shop) -> None:
    def refusal(config: Json | None = None) -> str:
        ended = shop.try_apply(config)
        assert ended.returncode == 2, ended
        return ended.stderr

    example = {"selector": {"app": "api"}}
    assert "no running pod has the labels" in refusal()
    assert 'cannot list resource "pods"' in refusal({"namespace": "weir"})
    assert "request_duration_seconds" in refusal(example | {"histogram": "request_duration_second"})
    assert "cannot reach" in refusal(example | {"port": 9101})
    assert "has no container `web`" in refusal(example | {"container": "web"})
    unlimited = shop.start(shop.container(100, 0))
    assert "has no CPU limit" in refusal()
    shop.cluster.delete(unlimited)
    policy = [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]
    shop.start(shop.container(100, 500) | {"resizePolicy": policy})
    assert "restarts when its CPU is resized" in refusal()


def test_a_pod_on_a_node_without_an_agent_is_left_alone(shop: Shop) -> None:
    shop.cluster.kubelet.add_node("closed-1", 2000, [{"key": "closed", "effect": "NoSchedule"}])
    far = shop.start(shop.container(100, 1000), node="closed-1")
    assert "only where there is no agent, as on closed-1" in shop.try_apply().stderr
    near = shop.start(shop.container(100, 1000))
    shop.hold_at(600)
    shop.until_reported({"edge-1": 600})
    assert (shop.asked(near), shop.asked(far)) == ((100, 600), (100, 1000))


def test_agents_use_both_their_rights_and_nothing_else(shop: Shop) -> None:
    pod = shop.start(shop.container(100, 500))
    shop.hold_at(400)
    shop.until_reported({"edge-1": 400})
    used = {
        (call["verb"], call["objectRef"]["resource"], call["objectRef"].get("subresource"))
        for call in shop.cluster.api.calls_by_agents()
    }
    assert used == {("list", "pods", None), ("patch", "pods", "resize")}
    agent = shop.cluster.ready("agent", "edge-1").containers["agent"]
    token = agent.execute("cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout
    assert shop.cluster.api.call("GET", PODS, token=token)["items"]
    relabel = {"metadata": {"labels": {"app": "other"}}}
    for method, path, body in (
        ("PATCH", pod.path, relabel),
        ("DELETE", pod.path, None),
        ("GET", "/api/v1/namespaces/weir/secrets/authority", None),
    ):
        with pytest.raises(Refusal, match="403"):
            shop.cluster.api.call(method, path, body, token)
