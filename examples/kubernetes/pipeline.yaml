# Tunes the CPU of the pods of api.yaml. `kubectl apply -k` starts those, and `weir apply` takes this file.
name: api
slo: {p95: 100ms}
cpu_limit: {min: 100m, max: 2}
engine:
  kind: kubernetes
  pin: {site: cluster}
  config:
    namespace: shop
    selector: {app: api}
    port: 9100
    histogram: request_duration_seconds
