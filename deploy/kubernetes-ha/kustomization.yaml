# Two of each service, with the analyzers' store in a PostgreSQL server that the Secret `store` names.
# That server must be outside the namespace `weir`, whose policies would cut it off. The connection uses TLS
# and checks the server's name, and the analyzers read the URL only when they start.
# A third replica needs a Service of its own, and a place in each list of addresses.
# After a move from ../kubernetes, tuner-0 keeps its claim, and the claim data-analyzer-0 is no longer used.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
  - addresses.yaml
  - disruption-budgets.yaml
  - network-policy.yaml
patches:
  # Callers name every replica, so each needs a name that lasts.
  - target: {kind: Deployment, name: monitor}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: StatefulSet}
      - {op: add, path: /spec/serviceName, value: monitor}
      - {op: remove, path: /spec/strategy}
  - target: {kind: Deployment, name: planner}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: StatefulSet}
      - {op: add, path: /spec/serviceName, value: planner}
  - target: {kind: StatefulSet}
    path: replicas.patch.yaml
  - target: {kind: StatefulSet, name: analyzer}
    path: analyzer.patch.yaml
  - target: {kind: DaemonSet, name: agent}
    path: agent.patch.yaml
