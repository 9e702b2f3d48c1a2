# A drain takes one replica of a service at a time, and is not held up by one that is broken.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: analyzer, namespace: weir}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: analyzer}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: monitor, namespace: weir}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: monitor}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: planner, namespace: weir}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: planner}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: tuner, namespace: weir}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: tuner}
