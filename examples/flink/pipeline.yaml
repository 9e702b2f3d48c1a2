# The graph is the job's own. `run` fills in what is in capitals.
name: $NAME
slo: {p95: 500ms}
engine:
  kind: flink
  pin: cloud-1
  config:
    rest: $REST
    jar: averages.jar
    args: [$INPUT, $OUTPUT]
operators:
  - {name: read, pin: edge-1}
  - {name: store, pin: cloud-1}
placement: {filter: cloud-1, count: cloud-1, average: cloud-1}
