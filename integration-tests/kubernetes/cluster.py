"""Weir, installed as docs/kubernetes.md says, on two emulated nodes."""

import json
import os
import shutil
import socket
import ssl
import subprocess
from http.client import HTTPConnection
from pathlib import Path

from control_plane import ControlPlane
from emulated.kubelet import Kubelet
from emulated.pod import Pod
from emulated.policies import ports_of
from support import CHECKOUT, WEIR, Json, attempt, run, until

MANIFESTS = CHECKOUT / "deploy/kubernetes"
EXAMPLE = CHECKOUT / "examples/kubernetes"
SERVICES = ["analyzer", "monitor", "planner", "tuner"]


class Cluster:
    def __init__(self, api: ControlPlane, kubelet: Kubelet, directory: Path, overlay: str) -> None:
        self.api, self.kubelet, self.directory = api, kubelet, directory
        self.certs = directory / "weir-certs"
        (directory / "weir").symlink_to(WEIR)
        self.env = api.env | {"PATH": f"{directory}:{os.environ['PATH']}"}
        for name in ("disk-1", "disk-2", "disk-3"):
            disk = {"capacity": {"storage": "2Gi"}, "hostPath": {"path": f"/{name}"}}
            volume = {"metadata": {"name": name}, "spec": disk | {"accessModes": ["ReadWriteOnce"]}}
            api.call("POST", "/api/v1/persistentvolumes", volume)
        self._add_node("cloud-1", 8000)
        api.kubectl("apply", "--kustomize", Path(__file__).parent / "overlays" / overlay)
        run(MANIFESTS / "make-secrets", self.certs, env=self.env)
        run(WEIR, "certs", "issue", "admin", "admin", "--dir", self.certs)
        for service in SERVICES:
            self.ready(service)
        # It comes second, so that the services are on the other.
        self._add_node("edge-1", 1500)
        until(lambda: self.pods("agent"), lambda agents: len(agents) == 2)
        self.invitations = run(MANIFESTS / "invite-nodes", "cluster", env=self.admin())
        for node in kubelet.nodes:
            self.ready("agent", node)
        self.until_attached()

    def _add_node(self, name: str, millicores: int) -> None:
        files = self.kubelet.add_node(name, millicores).root / "srv/weir"
        files.mkdir(parents=True)
        shutil.copy(CHECKOUT / "examples/readings.jsonl", files)
        os.chown(files, 65532, 65532)

    def pods(self, name: str, node: str = "") -> list[Pod]:
        return [
            pod
            for pod in self.kubelet.pods.values()
            if pod.name.startswith(name) and node in ("", pod.node.name) and not pod.ending.is_set()
        ]

    def ready(self, name: str, node: str = "") -> Pod:
        def look() -> list[Pod]:
            ready = {"type": "Ready", "status": "True"}.items()
            return [
                pod
                for pod in self.pods(name, node)
                if any(ready <= own.items() for own in pod.latest["status"].get("conditions", []))
            ]

        return until(look)[0]

    def delete(self, *pods: Pod) -> None:
        for pod in pods:
            self.api.call("DELETE", pod.path)
        until(lambda: all(pod.uid not in self.kubelet.pods for pod in pods))

    def admin(self) -> dict[str, str]:
        """Straight to the analyzer's pod, as `kubectl port-forward` goes."""
        server = f"{self.ready('analyzer').sandbox.address}:7700"
        return self.env | {"WEIR_SERVER": server, "WEIR_TLS_DIR": str(self.certs / "admin")}

    def scrape(self, pod: Pod, path: str = "/metrics") -> str:
        """As Prometheus would, with the identity from `make-secrets`."""
        own, host = self.certs / "scraper", pod.latest["spec"].get("hostname")
        host = host or pod.latest["metadata"]["labels"]["app.kubernetes.io/component"]
        client = ssl.create_default_context(cafile=own / "ca.pem")
        client.load_cert_chain(own / "cert.pem", own / "key.pem")
        address = pod.sandbox.address, ports_of(pod.latest)[0]["containerPort"]
        plain, connection = socket.create_connection(address, 30), HTTPConnection(*address)
        with client.wrap_socket(plain, server_hostname=f"{host}.weir.svc") as connection.sock:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def try_weir(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return attempt(WEIR, *arguments, env=self.admin())

    def weir(self, *arguments: str | Path) -> Json:
        return dict(json.loads(run(WEIR, "--json", *arguments, env=self.admin())))

    def pipeline(self, name: str) -> Json:
        return dict(self.weir("status", name)["pipelines"][0])

    def until_attached(self) -> None:
        def states() -> dict[str, str]:
            return {node["name"]: node["state"] for node in self.weir("status")["nodes"]}

        until(states, lambda seen: seen == {"cloud-1": "ready", "edge-1": "ready"})
