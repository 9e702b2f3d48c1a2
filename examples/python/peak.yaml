# Runs peak.py as an operator. Start the cluster with `weir up --allow-program python3`.
name: peaks
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: readings.jsonl, rate: 200, loop: true}}
  - {name: pick, kind: map, config: {keep: sensor, set: {value: temperature}}}
  - {name: peak, kind: external, config: {command: [python3, peak.py], files: [peak.py]}}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: peaks.jsonl}}
streams:
  - {from: in, to: pick}
  - {from: pick, to: peak}
  - {from: peak, to: out}
