apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent
  namespace: weir-agents
---
# Bound nowhere as yet. A namespace opts in with a RoleBinding, as in examples/kubernetes/api.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir-resize-pods
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
