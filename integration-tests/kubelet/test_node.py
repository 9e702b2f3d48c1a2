"""What only a real kubelet and runtime can show. Run with `-s` to see the figures."""

import json
import time
from collections.abc import Iterator

import pytest
import yaml

import node
from cluster import EXAMPLE, SERVICES
from installation import Installation, is_ready
from support import CHECKOUT, Json, cpu_of, millicores, until

# At the default interval, a cut can take twelve of them.
TUNING_SECONDS = 400


class Example:
    """The pod of examples/kubernetes, and its pipeline."""

    def __init__(self, installed: Installation) -> None:
        self.installed, self.first = installed, installed.ready("api")
        self.pipeline = yaml.safe_load((EXAMPLE / "pipeline.yaml").read_text())

    def quota(self) -> int:
        return node.quota_millicores(self.first)

    def status(self) -> Json:
        return self.installed.pipeline("api")

    def hold_at(self, limit: int) -> None:
        bounds = {"min": f"{limit}m", "max": f"{limit}m"}
        self.installed.apply(self.pipeline | {"cpu_limit": bounds})

    def until_it_has(self, limit: int) -> None:
        """In the kernel, and by the kubelet's own account."""

        def look() -> tuple[int, int]:
            [container] = self.installed.ready("api")["status"]["containerStatuses"]
            return self.quota(), cpu_of(container)[1]

        until(look, lambda seen: seen == (limit, limit))


@pytest.fixture
def example(installed: Installation) -> Iterator[Example]:
    example = Example(installed)
    example.until_it_has(1000)
    yield example
    installed.weir("delete", "api")
    example.until_it_has(1000)
    assert installed.ready("api")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_every_pod_starts_at_once_and_is_confined(installed: Installation) -> None:
    for name in [*SERVICES, "agent"]:
        status = installed.ready(name)["status"]
        containers = status["containerStatuses"] + status.get("initContainerStatuses", [])
        assert all(own["restartCount"] == 0 for own in containers), name
        lines = installed.execute(name, "cat", "/proc/1/status").splitlines()
        process = {key: value.split()[0] for key, value in (own.split(":", 1) for own in lines)}
        assert (process["Name"], process["Uid"], int(process["CapBnd"], 16)) == ("weir", "65532", 0)
        assert (process["NoNewPrivs"], process["Seccomp"]) == ("1", "2")
    assert not installed.execute(
        "agent", "find", "/host/cgroup", "-writable", "-not", "-name", "cgroup.event_control"
    )


def test_the_example_is_cut_to_what_it_needs_without_a_restart(example: Example) -> None:
    started = time.monotonic()
    example.installed.weir("apply", EXAMPLE / "pipeline.yaml")

    def is_tuned(status: Json) -> bool:
        limits = [worker["limit_millicores"] for worker in status["workers"]]
        return limits == [example.quota()] and limits[0] <= 500 and status["late"] is False

    status = until(example.status, is_tuned, TUNING_SECONDS)
    print(
        f"After {time.monotonic() - started:.0f} s: {example.quota()}m, p95 {status['p95_ms']} ms."
    )


def test_a_starved_pods_throttling_is_read_from_its_cgroup(example: Example) -> None:
    example.hold_at(60)
    example.until_it_has(60)
    container = example.first["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    statistics = f"cat /host/cgroup/cpu/kubepods/*/*/{container}/cpu.stat"
    assert "throttled_time" in example.installed.execute("agent", "sh", "-c", statistics)
    until(example.status, lambda now: any(own["throttled_share"] for own in now["workers"]))


def test_a_stopped_agent_gives_the_limit_back_and_its_successor_takes_over(
    example: Example,
) -> None:
    installed = example.installed
    example.hold_at(400)
    example.until_it_has(400)
    agents = ["daemonset/agent", f"--namespace={installed.namespace}-agents"]

    def select(label: str | None) -> None:
        patch = {"spec": {"template": {"spec": {"nodeSelector": {"absent": label}}}}}
        installed.api.kubectl("patch", *agents, "--patch", json.dumps(patch))

    select("true")
    example.until_it_has(1000)
    select(None)
    example.until_it_has(400)


def test_the_services_come_back_with_their_data(example: Example) -> None:
    installed = example.installed
    example.hold_at(300)
    example.until_it_has(300)

    def identities() -> set[str]:
        return {pod["metadata"]["uid"] for name in SERVICES for pod in installed.pods(name)}

    old, namespace = identities(), f"--namespace={installed.namespace}"
    # Its own wait can hang on a successor of the same name.
    installed.api.kubectl("delete", "pods", "--all", "--wait=false", namespace)
    until(lambda: old.isdisjoint(identities()))
    installed.connect()
    installed.until_attached()
    assert (example.status()["revision"], example.quota()) == (1, 300)
    example.hold_at(700)
    example.until_it_has(700)


def test_a_resize_that_the_kubelet_defers_is_reported(installed: Installation) -> None:
    api, pods = installed.api, "/api/v1/namespaces/shop/pods"
    spec = installed.ready("api")["spec"]
    fixed = {"cpu": "200m", "memory": "64Mi"}
    spec["containers"][0]["resources"] = {"requests": fixed, "limits": fixed}
    metadata = {"name": "guaranteed", "labels": {"app": "guaranteed"}}
    api.call("POST", pods, {"metadata": metadata, "spec": spec})
    pod = until(lambda: api.call("GET", f"{pods}/guaranteed"), is_ready)
    # It would fit the node alone, but not beside the other pods' requests.
    [own] = api.items("/api/v1/nodes")
    limit = f"{millicores(own['status']['allocatable']['cpu']) - 100}m"
    pipeline = yaml.safe_load((EXAMPLE / "pipeline.yaml").read_text())
    pipeline["engine"]["config"]["selector"] = metadata["labels"]
    installed.apply(pipeline | {"name": "large", "cpu_limit": {"min": limit, "max": limit}})
    try:
        problem = "the resize of pod guaranteed is deferred"
        until(lambda: str(installed.pipeline("large")["problems"]), lambda seen: problem in seen)
        assert node.quota_millicores(pod) == 200
        installed.apply(pipeline | {"name": "large", "cpu_limit": {"min": "300m", "max": "300m"}})
        until(lambda: node.quota_millicores(pod) == 300)
    finally:
        installed.weir("delete", "large")
        api.kubectl("delete", "--namespace=shop", "pod/guaranteed")


def test_workers_run_under_the_runtimes_seccomp_profile(installed: Installation) -> None:
    if installed.way == "kustomize":
        pytest.skip("the manifests as shipped allow no files")
    readings = (CHECKOUT / "examples/readings.jsonl").read_text()
    installed.execute("agent", "sh", "-c", "cat >/srv/weir/readings.jsonl", given=readings)
    pipeline = yaml.safe_load((CHECKOUT / "examples/counts.yaml").read_text())
    for operator in pipeline["operators"]:
        operator["pin"] = node.NAME
    installed.apply(pipeline)
    count = "cat /srv/weir/counts.jsonl 2>/dev/null | wc -l"
    until(lambda: int(installed.execute("agent", "sh", "-c", count)) > 1000)
    installed.weir("delete", "counts")
