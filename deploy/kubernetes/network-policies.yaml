# Nothing comes in or goes out, unless a policy below allows it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
  namespace: weir
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: analyzer-calls-out
  namespace: weir
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: analyzer}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: weir}
      ports: [{port: grpc}]
    # Clusters differ in where their DNS is.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-analyzer-and-clients
  namespace: weir
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: analyzer}
        # Label the namespaces of Prometheus, and of jobs that run `weir`.
        - namespaceSelector:
            matchLabels: {weir-client: "true"}
      ports: [{port: grpc}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-agents
  namespace: weir
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [analyzer, monitor]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: weir-agents}
      ports: [{port: grpc}]
---
# Agents may call out: to the API server, to the pods that they tune, and for sources and sinks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-agents-and-clients
  namespace: weir-agents
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {weir-client: "true"}
      ports: [{port: grpc}]
