# Each replica has an address of its own, which stays when its pod is replaced. It leads to a pod that is not
# ready too, since an analyzer can take the lead before its first probe.
apiVersion: v1
kind: Service
metadata: {name: analyzer-0, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: analyzer-0}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7700, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: analyzer-1, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: analyzer-1}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7700, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: monitor-0, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: monitor-0}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7701, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: monitor-1, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: monitor-1}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7701, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: planner-0, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: planner-0}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7702, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: planner-1, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: planner-1}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7702, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: tuner-0, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: tuner-0}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7703, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: tuner-1, namespace: weir}
spec:
  selector: {statefulset.kubernetes.io/pod-name: tuner-1}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: 7703, targetPort: grpc}]
