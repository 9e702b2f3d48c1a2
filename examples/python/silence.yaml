# Runs silence.py as a keyed operator. Start the cluster with `weir up --allow-program python3`.
# The file is read once, in 10 s, and each sensor is reported 5 s after its last reading.
name: silences
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: readings.jsonl, rate: 2}}
  - name: silence
    kind: external
    replicas: {min: 1, max: 4}
    config: {command: [python3, silence.py], files: [silence.py], key: sensor, settings: {seconds: 5}}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: silences.jsonl}}
streams:
  - {from: in, to: silence}
  - {from: silence, to: out}
