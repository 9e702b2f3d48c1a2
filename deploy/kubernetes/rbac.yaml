apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent
  namespace: weir-agents
---
# Bound nowhere as yet. A namespace opts in with a RoleBinding, as in examples/kubernetes/api.yaml.
# RBAC cannot narrow these rights to a node or to CPU, so any agent's token can resize memory there too.
# An agent outside a pod needs them through --kube-api and --kube-credentials, and must be named after its node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir-resize-pods
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
