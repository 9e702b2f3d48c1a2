# The base's policies already let an analyzer call every service, and so the other analyzer.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: analyzer-calls-store
  namespace: weir
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: analyzer}
  policyTypes: [Egress]
  egress:
    # The server may be anywhere. Add a `to` that names yours.
    - ports: [{port: 5432}]
