"""Weir on the real node, installed with the commands of docs/kubernetes.md."""

import json
import os
import subprocess
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import node
from cluster import EXAMPLE, MANIFESTS, SERVICES
from control_plane import ControlPlane
from database import database
from emulated.network import Network
from support import CHECKOUT, WEIR, Json, attempt, run, until

NAMESPACES = {"kustomize": "weir", "helm": "ops", "replicated": "ops-ha"}
PORTS = count(7700)
STARTING_SECONDS = 300
VALUES = {
    "analyzer": {"extraArgs": ["--interval=2s"]},
    "agent": {
        "tuneNamespaces": ["shop"],
        "extraArgs": ["--report-interval=1s", "--allow-path=/srv/weir"],
        "extraVolumes": [{"name": "files", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "files", "mountPath": "/srv/weir"}],
    },
}


def is_ready(pod: Json) -> bool:
    conditions = {own["type"]: own["status"] for own in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class Installation:
    """The manifests are as shipped. The chart has another namespace, and a faster loop."""

    def __init__(
        self, api: ControlPlane, network: Network, way: str, directory: Path, stack: ExitStack
    ) -> None:
        self.api, self.way, self.directory, self.stack = api, way, directory, stack
        self.namespace, self.replicas = NAMESPACES[way], 2 if way == "replicated" else 1
        certs = directory / "weir-certs"
        (directory / "weir").symlink_to(WEIR)
        self.env = api.env | {
            "PATH": f"{directory}:{os.environ['PATH']}",
            "WEIR_NAMESPACE": self.namespace,
        }
        for number in range(2):
            node.add_disk(api, f"{way}-{number}")
        api.kubectl("apply", "--kustomize", EXAMPLE)
        if way == "kustomize":
            api.kubectl("apply", "--kustomize", MANIFESTS)
            stack.callback(api.kubectl, "delete", "--kustomize", MANIFESTS)
        else:
            self._install_chart(network)
        run(MANIFESTS / "make-secrets", certs, env=self.env)
        run(WEIR, "certs", "issue", "admin", "admin", "--dir", certs)
        self.env["WEIR_TLS_DIR"] = str(certs / "admin")
        self.connect()
        run(MANIFESTS / "invite-nodes", "cluster", env=self.env)
        invited = time.monotonic()
        self.ready("agent")
        print(f"The agent was ready {time.monotonic() - invited:.0f} s after its invitation.")
        self.until_attached()

    def _install_chart(self, network: Network) -> None:
        helm, chart = ["helm", f"--namespace={self.namespace}"], CHECKOUT / "deploy/helm/weir"
        options = [
            "--create-namespace",
            "--values=-",
            f"--set=agent.hostPath=/var/lib/weir-{self.way}",
            f"--set=highAvailability.enabled={json.dumps(self.replicas > 1)}",
        ]
        run(*helm, "install", "weir", chart, *options, given=json.dumps(VALUES), env=self.env)
        profile = "pod-security.kubernetes.io/enforce=restricted"
        self.api.kubectl("label", "namespace", self.namespace, profile)
        if self.replicas > 1:
            server = database(self.directory / "store", network.sandbox(), Path("/etc/hosts"))
            url, authority = self.stack.enter_context(server)
            self.api.kubectl(
                *["create", "secret", "generic", "store", f"--namespace={self.namespace}"],
                f"--from-literal=url={url}?sslrootcert=/etc/weir/store/ca.pem",
                f"--from-file=ca.pem={authority}",
            )
        self.stack.callback(run, *helm, "uninstall", "weir", "--wait", env=self.env)

    def connect(self) -> None:
        """A tunnel ends with the pod that it leads to, so each has a port of its own."""
        for service in SERVICES:
            self.ready(service)
        port = next(PORTS)
        forward = ["kubectl", "port-forward", "service/analyzer", f"{port}:7700"]
        with (node.LOGS / "port-forward.log").open("a") as log:
            command = [*forward, f"--namespace={self.namespace}"]
            tunnel = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        self.stack.enter_context(tunnel)
        self.stack.callback(tunnel.kill)
        self.env["WEIR_SERVER"] = f"127.0.0.1:{port}"
        until(lambda: attempt(WEIR, "status", env=self.env).returncode == 0)

    def pods(self, name: str) -> list[Json]:
        namespace = {"agent": f"{self.namespace}-agents", "api": "shop"}.get(name, self.namespace)
        pods = self.api.items(f"/api/v1/namespaces/{namespace}/pods")
        return [pod for pod in pods if pod["metadata"]["name"].startswith(name)]

    def ready(self, name: str) -> Json:
        """Waits for every replica, and returns the first."""
        wanted = self.replicas if name in SERVICES else 1

        def are_ready(pods: list[Json]) -> bool:
            return sum(map(is_ready, pods)) == wanted

        return next(filter(is_ready, until(lambda: self.pods(name), are_ready, STARTING_SECONDS)))

    def kubectl_on(self, name: str, verb: str, *arguments: str, given: str = "") -> str:
        own = self.ready(name)["metadata"]
        where = [f"--namespace={own['namespace']}", f"pod/{own['name']}"]
        return self.api.kubectl(verb, *where, *arguments, given=given)

    def execute(self, name: str, *command: str, given: str = "") -> str:
        return self.kubectl_on(name, "exec", "--stdin", "--", *command, given=given)

    def weir(self, *arguments: str | Path) -> Json:
        return dict(json.loads(run(WEIR, "--json", *arguments, env=self.env)))

    def apply(self, pipeline: Json) -> None:
        file = self.directory / "pipeline.json"
        file.write_text(json.dumps(pipeline))
        self.weir("apply", file)

    def pipeline(self, name: str) -> Json:
        return dict(self.weir("status", name)["pipelines"][0])

    def until_attached(self) -> None:
        until(lambda: [own["state"] for own in self.weir("status")["nodes"]] == ["ready"])
