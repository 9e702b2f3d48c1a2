"""Pods like those of examples/kubernetes, and a pipeline that tunes them."""

import json
import subprocess
from copy import deepcopy

from cluster import Cluster
from emulated.pod import Pod
from support import Json, cpu_of, until

PODS = "/api/v1/namespaces/shop/pods"


def resources(request: int, limit: int) -> Json:
    """Memory is requested in full, so a pod is guaranteed if its CPU is."""
    cpu = {"requests": request, "limits": limit}
    return {
        kind: {"memory": "64Mi"} | ({"cpu": f"{own}m"} if own else {}) for kind, own in cpu.items()
    }


class Shop:
    """The pods have `name` as their label, and the pipeline has it as its name."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name, self.made = cluster, name, 0
        self.file = cluster.directory / f"{name}.json"
        example = cluster.api.call("GET", "/apis/apps/v1/namespaces/shop/deployments/api")
        self.template: Json = example["spec"]["template"]["spec"]

    def container(self, request: int, limit: int, per_second: int = 5) -> Json:
        load = {"name": "REQUESTS_PER_SECOND", "value": str(per_second)}
        own: Json = deepcopy(self.template["containers"][0])
        return own | {"resources": resources(request, limit), "env": [load]}

    def start(self, *containers: Json, node: str = "edge-1", name: str = "") -> Pod:
        self.made += 1
        name = name or f"{self.name}-{self.made}"
        spec = self.template | {"containers": containers, "nodeName": node}
        metadata = {"name": name, "labels": {"app": self.name}}
        self.cluster.api.call("POST", PODS, {"metadata": metadata, "spec": spec})
        return self.cluster.ready(name)

    def try_apply(
        self, config: Json | None = None, **keys: object
    ) -> subprocess.CompletedProcess[str]:
        pods = {"namespace": "shop", "selector": {"app": self.name}, "port": 9100}
        config = pods | {"histogram": "request_duration_seconds"} | (config or {})
        engine = {"kind": "kubernetes", "pin": "cloud-1", "config": config}
        pipeline = {"name": self.name, "slo": {"p95": "250ms"}, "engine": engine}
        self.file.write_text(json.dumps(pipeline | keys))
        return self.cluster.try_weir("apply", self.file)

    def apply(self, config: Json | None = None, **keys: object) -> None:
        ended = self.try_apply(config, **keys)
        assert ended.returncode == 0, ended

    def hold_at(self, millicores: int, config: Json | None = None) -> None:
        """Bounds that leave the tuner no choice."""
        self.apply(config, cpu_limit={"min": f"{millicores}m", "max": f"{millicores}m"})

    def status(self) -> Json:
        return self.cluster.pipeline(self.name)

    def until_reported(self, limits: dict[str, int], problem: str = "") -> None:
        def look() -> tuple[dict[str, int], str]:
            status = self.status()
            reported = {own["node"]: own["limit_millicores"] for own in status["workers"]}
            return reported, "; ".join(status["problems"])

        until(look, lambda now: now[0] == limits and (problem in now[1] if problem else not now[1]))

    def asked(self, pod: Pod) -> tuple[int, int]:
        return cpu_of(self.cluster.api.call("GET", pod.path)["spec"]["containers"][0])

    def enforced(self, pod: Pod) -> int:
        return self.cluster.kubelet.cgroups.millicores(pod.ids["api"])

    def until_it_has(self, pod: Pod, request: int, limit: int) -> None:
        wanted = ((request, limit), limit)
        until(lambda: (self.asked(pod), self.enforced(pod)), lambda now: now == wanted)

    def delete(self) -> None:
        self.cluster.weir("delete", self.name)

    def close(self) -> None:
        self.cluster.try_weir("delete", self.name)
        self.cluster.delete(*self.cluster.pods(self.name))
