# Do not scale these workloads up; for replicas, apply ../kubernetes-ha.
# ../helm/weir/values.yaml says what Prometheus, traces and files need, and
# integration-tests/kubernetes/overlays/files is an overlay that adds files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - analyzer.yaml
  - monitor.yaml
  - planner.yaml
  - tuner.yaml
  - agent.yaml
  - rbac.yaml
  - network-policies.yaml
# There is no public image. Build deploy/Dockerfile, and put your registry's name for it in `newName`.
images:
  - name: weir
    newName: localhost/weir
    newTag: 0.1.0
