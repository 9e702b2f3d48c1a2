"""The chart in deploy/helm: what it renders and refuses, and its releases on a real API server."""

import json
import tomllib
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from cluster import MANIFESTS, SERVICES
from control_plane import ControlPlane
from emulated.policies import Policies, ports_of
from support import CHECKOUT, Json, attempt, run, until

CHART = CHECKOUT / "deploy/helm/weir"
REPLICATED = {"highAvailability": {"enabled": True}}
VARIANTS = pytest.mark.parametrize(
    ("values", "manifests"),
    [({}, MANIFESTS), (REPLICATED, CHECKOUT / "deploy/kubernetes-ha")],
    ids=["single", "replicated"],
)
# No node or volume matches these, so the emulated kubelet never runs a release's pods.
PLACED = {
    "nodeSelector": {"pool": "none"},
    "tolerations": [{"key": "pool", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "priorityClassName": "system-cluster-critical",
}
EXTRAS = {
    "resources": {"limits": {"memory": "3Gi"}},
    "podAnnotations": {"note": "1"},
    "podLabels": {"team": "true"},
    "extraArgs": ["--keepalive=30s"],
    "extraEnv": [{"name": "RUST_LOG", "value": "debug"}],
    "extraVolumes": [{"name": "more", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
}
COLLECTOR = {"ports": [{"port": 4317}]}
DATABASE = {"ipBlock": {"cidr": "192.0.2.0/24"}}
EVERYTHING: Json = {
    "image": {"repository": "example.com:5000/weir", "tag": "1", "pullSecrets": ["pull"]},
    "existingSecrets": {name: f"own-{name}" for name in [*SERVICES, "authority", "store"]},
    "networkPolicy": {
        "store": {"port": 6432, "to": [DATABASE]},
        "extraEgress": [COLLECTOR],
        "extraIngress": [{"from": [DATABASE]}],
    },
    "monitor": PLACED | EXTRAS,
    "planner": PLACED | EXTRAS,
    "analyzer": PLACED | EXTRAS | {"storage": {"className": "none"}},
    "tuner": PLACED | EXTRAS | {"storage": {"className": "none", "size": "5Gi"}},
    "agent": PLACED | EXTRAS | {"tuneNamespaces": ["default"], "hostPath": "/mnt/weir"},
}

Objects = dict[tuple[str, str], Json]


def parse(text: str) -> Objects:
    found = [own for own in yaml.safe_load_all(text) if own]
    objects = {(own["kind"], own["metadata"]["name"]): own for own in found}
    assert len(objects) == len(found)
    return objects


def render(values: Json, namespace: str = "weir") -> Objects:
    command = ["helm", "template", "weir", str(CHART), f"--namespace={namespace}", "--values=-"]
    return parse(run(*command, given=json.dumps(values)))


def templates(objects: Objects) -> dict[str, Json]:
    return {
        name: own["spec"]["template"]
        for (kind, name), own in objects.items()
        if kind in ("DaemonSet", "Deployment", "StatefulSet")
    }


def essence(objects: Objects) -> Objects:
    """Leaves out Helm's labels, a default that the chart spells out, and the order of volumes."""
    objects = {key: deepcopy(own) for key, own in objects.items() if key[0] != "NetworkPolicy"}
    for own in objects.values():
        labels = own["metadata"].get("labels", {}).items()
        own["metadata"]["labels"] = {k: v for k, v in labels if "app.kubernetes.io/" not in k}
    for spec in (template["spec"] for template in templates(objects).values()):
        spec["volumes"].sort(key=lambda volume: volume["name"])
        for container in spec["containers"] + spec.get("initContainers", []):
            assert container.pop("imagePullPolicy", "IfNotPresent") == "IfNotPresent"
            container["volumeMounts"].sort(key=lambda mount: mount["name"])
    return objects


def allowed_calls(objects: Objects) -> set[tuple[str, str, int, str]]:
    """Those from or to one of Weir's pods."""
    policies = [deepcopy(own) for (kind, _), own in objects.items() if kind == "NetworkPolicy"]
    for spec in (policy["spec"] for policy in policies):
        for rule in spec.get("ingress", []) + spec.get("egress", []):
            rule["ports"] = [{"protocol": "TCP"} | port for port in rule.get("ports", [])]
    names = ["weir", "weir-agents", "client", "other"]
    namespaces = {name: {"kubernetes.io/metadata.name": name} for name in names}
    namespaces["client"]["weir-client"] = "true"
    own = templates(objects)
    pods = {
        name: {"metadata": {"namespace": name}, "spec": {"containers": []}} for name in names[2:]
    }
    for name, pod in own.items():
        namespace = {"namespace": "weir-agents" if name == "agent" else "weir"}
        pods[name] = pod | {"metadata": pod["metadata"] | namespace}
    others = [{"containerPort": port} for port in (53, 443, 5432)]
    return {
        (source, target, port["containerPort"], protocol)
        for source in pods
        for target in pods
        for port in ports_of(pods[target]) + others
        for protocol in ("TCP", "UDP")
        if {source, target} & own.keys()
        and Policies(policies, namespaces).allow(
            pods[source], pods[target], port | {"protocol": protocol}
        )
    }


def test_the_chart_passes_lint_and_has_weirs_version() -> None:
    for values in ({}, EVERYTHING | REPLICATED):
        run("helm", "lint", "--strict", CHART, "--values=-", given=json.dumps(values))
    workspace = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == workspace["package"]["version"]


@VARIANTS
def test_the_chart_gives_the_objects_of_the_manifests(values: Json, manifests: Path) -> None:
    expected = parse(run("kubectl", "kustomize", manifests))
    # Helm does not own a release's namespace.
    del expected["Namespace", "weir"]
    assert essence(render(values)) == essence(expected)


@VARIANTS
def test_its_policies_allow_the_calls_that_the_manifests_do(values: Json, manifests: Path) -> None:
    expected = allowed_calls(parse(run("kubectl", "kustomize", manifests)))
    assert ("agent", "monitor", 7701, "TCP") in expected
    assert ("agent", "tuner", 7703, "TCP") not in expected
    assert allowed_calls(render(values)) == expected


def test_values_reach_every_workload() -> None:
    objects = render(EVERYTHING | {"highAvailability": {"enabled": True, "replicas": 3}}, "ops")
    assert templates(objects).keys() == {*SERVICES, "agent"}
    secrets = set()
    for pod in templates(objects).values():
        spec, [container] = pod["spec"], pod["spec"]["containers"]
        assert (spec["nodeSelector"]["pool"], pod["metadata"]["labels"]["team"]) == ("none", "true")
        assert all(spec[key] == PLACED[key] for key in PLACED.keys() - {"nodeSelector"})
        assert pod["metadata"]["annotations"] == EXTRAS["podAnnotations"]
        assert spec["imagePullSecrets"] == [{"name": "pull"}]
        assert container["resources"]["limits"] == {"memory": "3Gi"}
        for key in ("Args", "Env", "VolumeMounts"):
            assert container[key[0].lower() + key[1:]][-1:] == EXTRAS[f"extra{key}"]
        assert spec["volumes"][-1:] == EXTRAS["extraVolumes"]
        for own in [container, *spec.get("initContainers", [])]:
            assert own["image"] == "example.com:5000/weir:1"
        secrets |= {own["secret"]["secretName"] for own in spec["volumes"] if "secret" in own}
    assert secrets == {*EVERYTHING["existingSecrets"].values(), "invitations"}

    agent = templates(objects)["agent"]["spec"]
    analyzers = ",".join(f"analyzer-{number}.ops.svc:7700" for number in range(3))
    assert f"--analyzer={analyzers}" in agent["containers"][0]["args"]
    assert agent["volumes"][0]["hostPath"]["path"] == "/mnt/weir"
    assert ("Service", "analyzer-2") in objects
    [claim] = objects["StatefulSet", "tuner"]["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"] == {"requests": {"storage": "5Gi"}}
    store = objects["NetworkPolicy", "analyzer-calls-store"]["spec"]["egress"]
    assert store == [{"ports": [{"port": 6432}], "to": [DATABASE]}]
    assert objects["NetworkPolicy", "extra"]["spec"]["egress"] == [COLLECTOR]
    for name in (".weir.svc", "weir-agents", '"namespace": "weir"'):
        assert name not in json.dumps(list(objects.values()))


def test_a_digest_replaces_the_tag_and_parts_can_be_left_out() -> None:
    digest, off = f"sha256:{'0' * 64}", {"enabled": False}
    objects = render({"image": {"digest": digest}, "agent": off, "networkPolicy": off})
    assert {kind for kind, _ in objects} == {"Deployment", "Service", "StatefulSet"}
    images = {pod["spec"]["containers"][0]["image"] for pod in templates(objects).values()}
    assert images == {f"localhost/weir@{digest}"}
    objects = render({"agent": {"createNamespace": False, "namespace": "nodes"}})
    assert objects["DaemonSet", "agent"]["metadata"]["namespace"] == "nodes"
    assert ("Namespace", "nodes") not in objects


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("highAvailabilty.enabled=true", "highAvailabilty"),
        ("highAvailability.enabled=yes", "/highAvailability/enabled"),
        ("highAvailability.replicas=1", "/highAvailability/replicas"),
        ("highAvailability.replicas=6", "/highAvailability/replicas"),
        ("analyzer.replicas=2", "'replicas' not allowed"),
        ("analyzer.storage.size=2", "/analyzer/storage/size"),
        ("monitor.resources.limits.memory=1GB", "/monitor/resources/limits/memory"),
        ("planner.tolerations[0].effect=Never", "/planner/tolerations/0/effect"),
        (r"tuner.podLabels.app\.kubernetes\.io/component=analyzer", "/tuner/podLabels"),
        ("image.repository=localhost/weir:1", "/image/repository"),
        ("image.digest=latest", "/image/digest"),
        ("existingSecrets.authority=", "/existingSecrets/authority"),
        ("networkPolicy.store.port=0", "/networkPolicy/store/port"),
        ("agent.hostPath=/var/lib", "/agent/hostPath"),
        ("agent.hostPath=/var/lib/weir/..", "/agent/hostPath"),
        ("agent.tuneNamespaces={*}", "/agent/tuneNamespaces/0"),
        ("agent.namespace=weir", "must differ from the release's"),
        ("agent.enabled=false,agent.tuneNamespaces={shop}", "needs agent.enabled"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting: str, complaint: str) -> None:
    ended = attempt("helm", "template", "weir", CHART, "--namespace=weir", "--set", setting)
    assert ended.returncode != 0
    assert complaint in ended.stderr


def test_a_release_is_installed_upgraded_and_uninstalled(api: ControlPlane) -> None:
    def helm(*arguments: str | Path) -> str:
        return run("helm", *arguments, "--namespace=ops", env=api.env)

    def upgrade(values: Json) -> tuple[bool, str]:
        command = ["helm", "upgrade", "--install", "weir", str(CHART), "--namespace=ops"]
        ended = attempt(*command, "--values=-", given=json.dumps(values), env=api.env)
        return ended.returncode == 0, ended.stderr

    def until_pods_are(*expected: str) -> None:
        """A pod exists only once Pod Security has admitted it."""

        def look() -> list[str]:
            pods = api.items("/api/v1/namespaces/ops/pods")
            return sorted(pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in pods)

        until(look, lambda seen: seen == sorted(expected))

    def may_resize(namespace: str) -> bool:
        question = ["auth", "can-i", "patch", "pods", "--subresource=resize"]
        account = "--as=system:serviceaccount:ops-agents:agent"
        return api.try_kubectl(*question, account, f"--namespace={namespace}")[0]

    def agents_arguments() -> list[str]:
        agents = api.call("GET", "/apis/apps/v1/namespaces/ops-agents/daemonsets/agent")
        return list(agents["spec"]["template"]["spec"]["containers"][0]["args"])

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.call("POST", "/api/v1/namespaces", {"metadata": {"name": "ops", "labels": labels}})
    assert upgrade(EVERYTHING) == (True, "")
    assert "export WEIR_NAMESPACE=ops\n" in helm("get", "notes", "weir")
    until_pods_are(*SERVICES)
    until(lambda: may_resize("default"))
    assert not may_resize("ops")

    values = EVERYTHING | {"agent": PLACED | {"extraArgs": ["--no-relay"]}}
    assert upgrade(values) == (True, "")
    before = agents_arguments()
    assert before[-1] == "--no-relay"
    until(lambda: not may_resize("default"))

    is_done, complaint = upgrade(values | REPLICATED)
    assert (is_done, "first take a backup" in complaint) == (False, True), complaint
    assert agents_arguments() == before
    single = ["statefulset/analyzer", "statefulset/tuner", "deploy/monitor", "deploy/planner"]
    api.kubectl("delete", "--namespace=ops", "--cascade=foreground", *single)
    assert upgrade(values | REPLICATED) == (True, "")
    until_pods_are(*SERVICES, *SERVICES)

    helm("uninstall", "weir")
    until_pods_are()
    kinds = "clusterroles,daemonsets,networkpolicies,pdb,serviceaccounts,services,statefulsets"
    assert not api.kubectl("get", kinds, "-A", "--selector=app.kubernetes.io/instance=weir")
    assert "deletionTimestamp" in api.call("GET", "/api/v1/namespaces/ops-agents")["metadata"]
    claims = api.items("/api/v1/namespaces/ops/persistentvolumeclaims")
    kept = [own["metadata"] for own in claims if "deletionTimestamp" not in own["metadata"]]
    assert [own["name"] for own in kept] == ["data-analyzer-0", "data-tuner-0", "data-tuner-1"]
