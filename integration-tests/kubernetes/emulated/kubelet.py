"""Plays the kubelet of every node, and kube-proxy, cluster DNS and a network plugin."""

import threading
from pathlib import Path

from control_plane import ControlPlane, Refusal
from emulated.cgroups import Cgroups
from emulated.network import Network
from emulated.pod import TICK_SECONDS, Node, Pod
from emulated.policies import Policies, ports_of
from support import Json, cpu_of


def requested(containers: list[Json]) -> int:
    return sum(cpu_of(container)[0] for container in containers)


class Kubelet:
    def __init__(self, api: ControlPlane, network: Network, directory: Path) -> None:
        self.api, self.network, self.directory = api, network, directory
        self.cgroups, self.hosts = Cgroups(), directory / "hosts"
        self.nodes: dict[str, Node] = {}
        self.pods: dict[str, Pod] = {}
        self.ending = threading.Event()
        self.thread = threading.Thread(target=self._keep_syncing)
        self.thread.start()

    def add_node(self, name: str, millicores: int, taints: list[Json] | None = None) -> Node:
        root = self.directory / name
        (root / "sys/fs/cgroup").mkdir(parents=True)
        self.nodes[name] = Node(name, millicores, root, self.api, self.cgroups, self.hosts)
        labels = {"kubernetes.io/os": "linux", "kubernetes.io/hostname": name}
        node = {
            "metadata": {"name": name, "labels": labels},
            "status": {
                "capacity": {"cpu": f"{millicores}m", "memory": "16Gi", "pods": "110"},
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        self.api.call("POST", "/api/v1/nodes", node)
        # The API server taints a new node as not ready.
        self.api.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})
        return self.nodes[name]

    def close(self) -> None:
        self.ending.set()
        self.thread.join()
        for pod in self.pods.values():
            pod.ending.set()
        for pod in self.pods.values():
            pod.thread.join()
        self.cgroups.close()

    def policies(self) -> Policies:
        namespaces = [own["metadata"] for own in self.api.items("/api/v1/namespaces")]
        return Policies(
            self.api.items("/apis/networking.k8s.io/v1/networkpolicies"),
            {namespace["name"]: namespace["labels"] for namespace in namespaces},
        )

    def _keep_syncing(self) -> None:
        while not self.ending.wait(TICK_SECONDS):
            placed = [pod for pod in self.api.items("/api/v1/pods") if "nodeName" in pod["spec"]]
            known = dict(self.pods)
            for pod in placed:
                if (uid := pod["metadata"]["uid"]) not in known:
                    node = self.nodes[pod["spec"]["nodeName"]]
                    known[uid] = Pod(node, pod, self.network.sandbox())
                known[uid].latest = pod
            self._connect(list(known.values()))
            for uid in known.keys() - self.pods.keys():
                known[uid].thread.start()
            self.pods = known
            for own in known.values():
                if "deletionTimestamp" in own.latest["metadata"]:
                    self._remove(own)
                else:
                    self._resize(own)

    def _remove(self, pod: Pod) -> None:
        pod.ending.set()
        if pod.thread.is_alive():
            return
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
        try:
            self.api.call("DELETE", pod.path, options)
        except Refusal as refusal:
            assert refusal.status in (404, 409), refusal
        self.pods = {uid: other for uid, other in self.pods.items() if other is not pod}

    def _resize(self, pod: Pod) -> None:
        """As Kubernetes documents it: requests count, and limits do not."""
        wanted, room = pod.latest["spec"]["containers"], pod.node.allocatable_millicores
        neighbours = (own for own in self.pods.values() if own.node is pod.node and own is not pod)
        used, asked = sum(requested(own.granted) for own in neighbours), requested(wanted)
        if wanted == pod.granted or asked + used <= room:
            pod.granted, pod.pending = wanted, None
        else:
            pod.pending = {
                "status": "True",
                "reason": "Infeasible" if asked > room else "Deferred",
                "message": f"it requests {asked}m, and others have {used}m of {room}m",
            }

    def _connect(self, pods: list[Pod]) -> None:
        # First, since a service is made before its slices.
        slices = self.api.items("/apis/discovery.k8s.io/v1/endpointslices")
        services = {
            f"{own['metadata']['name']}.{own['metadata']['namespace']}.svc": own["spec"]
            for own in self.api.items("/api/v1/services")
        }
        lines = [f"{service['clusterIP']} {name}\n" for name, service in services.items()]
        if not self.hosts.exists() or self.hosts.read_text() != "".join(lines):
            self.hosts.write_text("".join(lines))
        routes = []
        for found in slices:
            name = found["metadata"]["labels"]["kubernetes.io/service-name"]
            # A slice outlasts its service for a moment.
            service = services.get(f"{name}.{found['metadata']['namespace']}.svc", {"ports": []})
            routes += [
                (service["clusterIP"], port["port"], endpoint["addresses"][0], target["port"])
                for endpoint in found["endpoints"] or []
                for port in service["ports"]
                for target in found["ports"]
                if endpoint["conditions"]["ready"] and port["name"] == target["name"]
            ]
        policies = self.policies()
        refused = [
            (source.sandbox.address, target.sandbox.address, port["containerPort"])
            for source in pods
            for target in pods
            for port in ports_of(target.latest)
            if not policies.allow(source.latest, target.latest, port)
        ]
        self.network.route(routes, refused)
