"""One pod's life: volumes, init containers, containers, probes and status."""

import secrets
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from control_plane import PORT, ControlPlane, Refusal
from emulated import runtime
from emulated.cgroups import Cgroups
from emulated.network import GATEWAY, Sandbox
from emulated.volumes import Volumes
from support import Json, cpu_of

TICK_SECONDS = 0.25


@dataclass
class Node:
    name: str
    allocatable_millicores: int
    # What host paths start from.
    root: Path
    api: ControlPlane
    cgroups: Cgroups
    hosts: Path


class Pod:
    """If a container ends, all start again, init containers too, as after the loss of a sandbox."""

    def __init__(self, node: Node, pod: Json, sandbox: Sandbox) -> None:
        self.node, self.latest, self.sandbox = node, pod, sandbox
        self.name, self.uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        self.path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{self.name}"
        directory = node.root / "pods" / self.uid
        directory.mkdir(parents=True)
        self.log = directory / f"{self.name}.log"
        self.volumes = Volumes(node.api, pod, directory, node.root)
        # The specs of the containers, as far as the node has granted them.
        self.granted: list[Json] = pod["spec"]["containers"]
        self.pending: Json | None = None
        self.containers: dict[str, runtime.Container] = {}
        self.ids: dict[str, str] = {}
        self.passed: set[tuple[str, str]] = set()
        self.restarts = 0
        self.exit_statuses: list[int] = []
        self.reported: Json = {}
        self.ending = threading.Event()
        self.thread = threading.Thread(target=self._live)

    def _live(self) -> None:
        while not self.ending.is_set():
            try:
                if self._initialise():
                    self._keep_running()
            finally:
                grace = self.latest["metadata"].get("deletionGracePeriodSeconds", 0)
                self.exit_statuses = [own.stop(grace) for own in self.containers.values()]
            self.restarts += 1
            self.ending.wait(TICK_SECONDS)

    def _initialise(self) -> bool:
        while not self.volumes.refresh():
            if self.ending.wait(TICK_SECONDS):
                return False
        for spec in self.latest["spec"].get("initContainers", []):
            container = self._start(spec)
            while not self.ending.wait(TICK_SECONDS) and container.is_running():
                self.volumes.refresh()
            if container.stop(0) != 0:
                return False
        return True

    def _keep_running(self) -> None:
        self.passed = set()
        self.containers = {spec["name"]: self._start(spec) for spec in self.granted}
        self.ids = {name: secrets.token_hex(32) for name in self.containers}
        for spec in filter(lambda spec: cpu_of(spec)[1], self.granted):
            own = self.ids[spec["name"]]
            shown_at = f"sys/fs/cgroup/kubepods/pod{self.uid}/cri-containerd-{own}.scope"
            self.node.cgroups.add(own, self.containers[spec["name"]].pid, self.node.root / shown_at)
        while all(own.is_running() for own in self.containers.values()):
            granted = self.granted
            for spec in granted:
                if limit := cpu_of(spec)[1]:
                    self.node.cgroups.limit(self.ids[spec["name"]], limit)
                # Each probe is tried until it has passed once.
                for kind in ("startupProbe", "readinessProbe"):
                    if (spec["name"], kind) not in self.passed and not self.probe(spec, kind):
                        break
                    self.passed.add((spec["name"], kind))
            self._report(granted)
            if self.ending.wait(TICK_SECONDS):
                return

    def _start(self, container: Json) -> runtime.Container:
        pod, image = self.latest["spec"], runtime.image(container["image"])
        security = pod.get("securityContext", {}) | container.get("securityContext", {})
        env = {"KUBERNETES_SERVICE_HOST": GATEWAY, "KUBERNETES_SERVICE_PORT": str(PORT)}
        env |= {variable["name"]: self._value(variable) for variable in container.get("env", [])}
        command = container.get("command", image.entrypoint) + container.get("args", [])
        for name, value in env.items():
            command = [word.replace(f"$({name})", value) for word in command]
        assert not any("$(" in word or "$$" in word for word in command), "a kubelet expands these"
        user = security.get("runAsUser", image.user[0]), security.get("runAsGroup", image.user[1])
        assert user[0] or not security.get("runAsNonRoot"), "a kubelet would not start it as root"
        mounts = [
            (self.volumes.paths[own["name"]], own["mountPath"], own.get("readOnly", False))
            for own in container.get("volumeMounts", [])
        ]
        # The links in a node's /sys/fs/cgroup lead there.
        mounts += [(tree, str(tree), True) for tree in self.node.cgroups.trees]
        spec = runtime.Spec(command, env, user, image.directory, mounts)
        spec.groups = [security["fsGroup"]] if "fsGroup" in security else []
        spec.capabilities = security.get("capabilities", {}).get("add", [])
        return runtime.Container(spec, self.sandbox, self.node.hosts, self.log)

    def _value(self, variable: Json) -> str:
        match variable.get("valueFrom"):
            case None:
                return str(variable["value"])
            case {"fieldRef": {"fieldPath": path}}:
                return str({"spec.nodeName": self.node.name, "metadata.name": self.name}[path])
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self.volumes.secret({"secretName": name})[key]
            case other:
                raise NotImplementedError(other)

    def probe(self, container: Json, kind: str) -> bool:
        match container.get(kind):
            case None:
                return True
            case {"exec": {"command": command}}:
                return self.containers[container["name"]].execute(*command).returncode == 0
            case {"tcpSocket": {"port": name}}:
                [port] = (own["containerPort"] for own in container["ports"] if own["name"] == name)
                with socket.socket() as probe:
                    return probe.connect_ex((self.sandbox.address, port)) == 0
            case other:
                raise NotImplementedError(other)

    def _report(self, granted: list[Json]) -> None:
        containers = [
            {
                "name": spec["name"],
                "image": spec["image"],
                "imageID": "",
                "containerID": f"containerd://{self.ids[spec['name']]}",
                "state": {"running": {}},
                "started": (spec["name"], "startupProbe") in self.passed,
                "ready": (spec["name"], "readinessProbe") in self.passed,
                "restartCount": self.restarts,
                "resources": spec["resources"],
                "allocatedResources": spec["resources"].get("requests", {}),
            }
            for spec in granted
        ]
        ready = {"type": "Ready", "status": str(all(own["ready"] for own in containers))}
        pending = {"type": "PodResizePending"} | (self.pending or {"$patch": "delete"})
        status = {
            "phase": "Running",
            "podIP": self.sandbox.address,
            "containerStatuses": containers,
            "conditions": [ready, pending],
        }
        if status != self.reported:
            # The pod may have been deleted by force.
            with suppress(Refusal):
                self.node.api.call("PATCH", f"{self.path}/status", {"status": status})
                self.reported = status
