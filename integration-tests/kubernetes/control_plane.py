"""A real etcd, API server, controller manager and scheduler."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack
from http.client import HTTPSConnection
from pathlib import Path

from emulated.network import GATEWAY
from support import Json, attempt, run, until

PORT = 6443
AGENT_ACCOUNT = "system:serviceaccount:weir-agents:agent"
# Not `node-lifecycle-controller`, which would miss the heartbeats of a real kubelet.
CONTROLLERS = [
    "daemonset",
    "deployment",
    "disruption",
    "endpointslice",
    "garbage-collector",
    "persistentvolume-binder",
    "replicaset",
    "serviceaccount",
    "statefulset",
]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class ControlPlane:
    def __init__(self, directory: Path, stack: ExitStack, *more_controllers: str) -> None:
        self.directory, self.stack, self.token = directory, stack, secrets.token_hex()
        self.authority = directory / "apiserver.crt"
        self.kubeconfig = directory / "kubeconfig"
        self.env = {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(directory / "cache")}
        self.env["HOME"] = str(directory)
        self._write_files()
        self._start_api_server()
        until(lambda: self.authority.exists() and self.try_kubectl("get", "--raw=/readyz")[0])
        self.trust = ssl.create_default_context(cafile=self.authority)
        client = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        controllers = ",".join(f"{name}-controller" for name in [*CONTROLLERS, *more_controllers])
        manager = [f"--controllers={controllers}", f"--root-ca-file={self.authority}"]
        self.start("kube-controller-manager", *client, *manager)
        self.start("kube-scheduler", *client)

    def _write_files(self) -> None:
        run("openssl", "genrsa", "-out", self.directory / "accounts.key", "2048")
        (self.directory / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        server = {
            "server": f"https://{GATEWAY}:{PORT}",
            "certificate-authority": str(self.authority),
        }
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        audit = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "users": [AGENT_ACCOUNT]}],
        }
        (self.directory / "audit.json").write_text(json.dumps(audit))

    def _start_api_server(self) -> None:
        etcd, key = "http://127.0.0.1:2379", self.directory / "accounts.key"
        self.start(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        self.start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={GATEWAY}",
            f"--advertise-address={GATEWAY}",
            f"--secure-port={PORT}",
            f"--cert-dir={self.directory}",
            f"--token-auth-file={self.directory / 'tokens'}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--service-account-issuer=https://{GATEWAY}:{PORT}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--audit-policy-file={self.directory / 'audit.json'}",
            f"--audit-log-path={self.directory / 'audit'}",
        )

    def start(self, *command: str) -> None:
        with (self.directory / f"{command[0]}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def call(self, method: str, path: str, body: Json | None = None, token: str = "") -> Json:
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self.token}",
            "Content-Type": f"application/{kind}",
        }
        connection = HTTPSConnection(GATEWAY, PORT, context=self.trust, timeout=60)
        try:
            connection.request(method, path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            answer: Json = json.load(response)
        finally:
            connection.close()
        if response.status >= 300:
            raise Refusal(response.status, answer["message"])
        return answer

    def items(self, path: str) -> list[Json]:
        return list(self.call("GET", path)["items"])

    def kubectl(self, *arguments: str | Path, given: str = "") -> str:
        return run("kubectl", *arguments, given=given, env=self.env)

    def try_kubectl(self, *arguments: str | Path, given: str = "") -> tuple[bool, str]:
        """Whether it succeeded, and its errors and warnings."""
        ended = attempt("kubectl", *arguments, given=given, env=self.env)
        return ended.returncode == 0, ended.stderr

    def calls_by_agents(self) -> list[Json]:
        """Those with the token of a pod, from the audit log."""
        lines = (self.directory / "audit").read_text().split("\n")[:-1]
        bound = "authentication.kubernetes.io/pod-name"
        return [call for call in map(json.loads, lines) if bound in call["user"].get("extra", {})]
