apiVersion: v1
kind: Namespace
metadata:
  name: weir
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# No stricter profile allows a host path. The agents meet all else that `restricted` asks, but for
# the init container that hands them their directory.
apiVersion: v1
kind: Namespace
metadata:
  name: weir-agents
  labels:
    pod-security.kubernetes.io/enforce: privileged
