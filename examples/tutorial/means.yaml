# The pipeline of docs/tutorial.md. `mean` starts in the cloud, so every reading crosses the WAN.
name: means
mode: advise
slo: {p95: 300ms}
operators:
  - name: in
    kind: file-source
    pin: edge-1
    config: {path: readings.jsonl, rate: 1000, loop: true}
  - name: mean
    kind: window-average
    config: {key: sensor, fields: [temperature], size: 10}
  - name: out
    kind: file-sink
    pin: cloud-1
    config: {path: means.jsonl}
streams:
  - {from: in, to: mean}
  - {from: mean, to: out}
placement: {mean: cloud-1}
