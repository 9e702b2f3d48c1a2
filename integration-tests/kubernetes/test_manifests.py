"""What a real API server makes of the manifests."""

import json

import pytest

from cluster import EXAMPLE, MANIFESTS, Cluster
from control_plane import AGENT_ACCOUNT, Refusal
from support import Json

DRY_RUN = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]


def test_manifests_pass_strict_validation_without_a_warning(cluster: Cluster) -> None:
    for directory in (MANIFESTS, EXAMPLE):
        rendered = cluster.api.kubectl("kustomize", directory)
        assert cluster.api.try_kubectl("apply", *DRY_RUN, given=rendered) == (True, "")
        misspelt = rendered.replace("startupProbe", "startUpProbe")
        _, complaint = cluster.api.try_kubectl("apply", *DRY_RUN, given=misspelt)
        assert "unknown field" in complaint


def test_only_host_paths_and_the_chown_keep_agents_from_being_restricted(cluster: Cluster) -> None:
    def admit(spec: Json) -> None:
        pod = {"metadata": {"name": "trial"}, "spec": spec}
        cluster.api.call("POST", "/api/v1/namespaces/weir/pods?dryRun=All", pod)

    agents = cluster.api.call("GET", "/apis/apps/v1/namespaces/weir-agents/daemonsets/agent")
    spec = agents["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
    with pytest.raises(Refusal, match='violates PodSecurity "restricted'):
        admit(spec)
    spec["initContainers"] = [own for own in spec["initContainers"] if own["name"] != "own-data"]
    spec["volumes"] = [
        {"name": own["name"], "emptyDir": {}} if "hostPath" in own else own
        for own in spec["volumes"]
    ]
    admit(spec)


def test_containers_have_resources_and_services_have_no_token(cluster: Cluster) -> None:
    for namespace in ("weir", "weir-agents"):
        pods = cluster.api.items(f"/api/v1/namespaces/{namespace}/pods")
        assert pods
        for spec in (pod["spec"] for pod in pods):
            has_token = any("projected" in volume for volume in spec["volumes"])
            assert has_token == (namespace == "weir-agents")
            for container in spec["containers"] + spec.get("initContainers", []):
                assert container["resources"]["requests"].keys() == {"cpu", "memory"}
                assert "memory" in container["resources"]["limits"]
                assert container["securityContext"]["readOnlyRootFilesystem"]


@pytest.mark.parametrize("namespace", ["shop", "weir", "weir-agents", "default", "kube-system"])
def test_agents_may_only_list_and_resize_pods_where_a_namespace_opts_in(
    cluster: Cluster, namespace: str
) -> None:
    def rights(account: str) -> set[tuple[str, str]]:
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectRulesReview",
            "spec": {"namespace": namespace},
        }
        ask = ["create", f"--as={account}", "--validate=false", "--output=json", "--filename=-"]
        status = json.loads(cluster.api.kubectl(*ask, given=json.dumps(review)))["status"]
        assert not status["incomplete"]
        return {
            (verb, target)
            for rule in status["resourceRules"] + status["nonResourceRules"]
            for verb in rule["verbs"]
            for target in rule.get("resources") or rule["nonResourceURLs"]
        }

    granted = rights(AGENT_ACCOUNT) - rights("system:serviceaccount:default:default")
    assert granted == (
        {("list", "pods"), ("patch", "pods/resize")} if namespace == "shop" else set()
    )
