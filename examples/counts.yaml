# Numbers each sensor's readings. Under `weir up`, paths start at the data directory.
name: counts
slo: {p95: 200ms}
operators:
  - name: in
    kind: file-source
    pin: edge-1
    config: {path: readings.jsonl, rate: 200, loop: true}
  - name: count
    kind: running-count
    config: {key: sensor, into: n}
  - name: out
    kind: file-sink
    pin: cloud-1
    config: {path: counts.jsonl}
streams:
  - {from: in, to: count}
  - {from: count, to: out}
