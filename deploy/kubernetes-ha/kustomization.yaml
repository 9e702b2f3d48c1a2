# Two of each service, with the analyzers' store in a PostgreSQL server that the Secret `store` names.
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
