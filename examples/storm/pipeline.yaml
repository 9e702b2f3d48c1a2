# The graph is the topology's own. `run` fills in the name.
name: $NAME
slo: {p95: 1s, high: 500ms}
# A move is weighed against this, and on a slow machine new JVMs take longer than the default.
pause_budget: 1min
engine:
  kind: storm
  pin: cloud-1
  config: {resume_timeout: 3min}
operators:
  - {name: read, pin: edge-1}
  - {name: store, pin: cloud-1}
placement: {parse: cloud-1, filter: cloud-1}
