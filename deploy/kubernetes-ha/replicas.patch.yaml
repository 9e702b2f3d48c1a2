- {op: replace, path: /spec/replicas, value: 2}
# A replica that cannot start must not hold up the other.
- {op: add, path: /spec/podManagementPolicy, value: Parallel}
# In an update, agents and analyzers get this long to reach a new replica before the other one stops.
- {op: add, path: /spec/minReadySeconds, value: 30}
- op: add
  path: /spec/template/spec/topologySpreadConstraints
  value:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: DoNotSchedule
      # Replicas may share a node if every other is tainted, as during a drain.
      nodeTaintsPolicy: Honor
      labelSelector: {matchLabels: {app.kubernetes.io/name: weir}}
      matchLabelKeys: [app.kubernetes.io/component]
    - topologyKey: topology.kubernetes.io/zone
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {app.kubernetes.io/name: weir}}
      matchLabelKeys: [app.kubernetes.io/component]
