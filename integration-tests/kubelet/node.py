"""A real node: containerd, a kubelet, kube-proxy and CoreDNS, inside what `isolate` has made."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path

from control_plane import ControlPlane
from emulated.network import GATEWAY, Network
from support import Json, attempt, run, until

NAME = "node-1"
CONFIG = Path(__file__).parent / "config"
LOGS = Path("/var/log")
PROGRAMS = ["containerd", "coredns", "kube-apiserver", "kube-proxy", "kubelet"]


def start(directory: Path, stack: ExitStack) -> tuple[ControlPlane, Network]:
    is_isolated = os.getppid() == 1 and not os.access("/proc/sys/vm/swappiness", os.W_OK)
    assert is_isolated, "a kubelet would change this machine; run the tests through `check`"
    network = Network(directory)
    socket.sethostname(NAME)
    with Path("/etc/hosts").open("a") as hosts:
        hosts.write(f"{GATEWAY} {NAME}\n")
    for program in PROGRAMS:
        (directory / f"{program}.log").symlink_to(LOGS / f"{program}.log")
    more = ["namespace", "node-lifecycle", "root-ca-certificate-publisher"]
    api = ControlPlane(directory, stack, *more, "persistentvolumeclaim-protection")

    cache = Path(os.environ["WEIR_NODE_CACHE"])
    Path("/run/cni").mkdir()
    Path("/run/cni/bin").symlink_to(cache / "node/lib/cni")
    Path("/run/cni/config").symlink_to(CONFIG)
    api.start("containerd", f"--config={CONFIG / 'containerd.toml'}")
    until(lambda: attempt("ctr", "version").returncode == 0)
    for image in (cache / "images").glob("*.tar"):
        run("ctr", "--namespace=k8s.io", "images", "import", image)

    client = f"--kubeconfig={api.kubeconfig}"
    api.start("kubelet", client, f"--config={CONFIG / 'kubelet.yaml'}", f"--node-ip={GATEWAY}")
    # The size of the table of connections is a setting of the whole machine.
    api.start("kube-proxy", client, "--proxy-mode=nftables", "--conntrack-max-per-core=0")
    os.environ["KUBECONFIG"] = str(api.kubeconfig)
    api.start("coredns", "-conf", str(CONFIG / "Corefile"))
    until(lambda: [own for own in api.items("/api/v1/nodes") if not own["spec"].get("taints")])
    return api, network


def add_disk(api: ControlPlane, name: str) -> None:
    """It belongs to root, so only `fsGroup` lets a service write to it."""
    path = Path("/var/lib/disks", name)
    path.mkdir(parents=True)
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}
    spec = {
        "capacity": {"storage": "2Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(path)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    api.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})


def quota_millicores(pod: Json) -> int:
    """What the kernel enforces on the pod's first container."""
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    [group] = Path("/sys/fs/cgroup/cpu/kubepods").glob(
        f"**/pod{pod['metadata']['uid']}/{container}"
    )
    quota, period = (int((group / f"cpu.cfs_{own}_us").read_text()) for own in ("quota", "period"))
    return quota * 1000 // period
