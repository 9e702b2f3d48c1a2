# RIoTBench's ETL: each reading is checked and repaired on its own, and the rows are put together again.
name: city-etl
slo: {p95: 300ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: city.senml.csv, rate: 200, loop: true}}
  - {name: split, kind: split, config: {fields: [temperature, humidity, light, dust, airquality_raw]}}
  - name: range
    kind: range-filter
    config:
      parts: true
      otherwise: clear
      ranges:
        temperature: {min: 0.7, max: 35.1}
        humidity: {min: 20.3, max: 69.1}
        light: {min: 0, max: 5153}
        dust: {min: 83.36, max: 3322.67}
        airquality_raw: {min: 12, max: 49}
  - name: bloom
    kind: bloom-filter
    config: {field: source, members: city-metadata.txt, key_separator: ":", otherwise: clear, clear: value}
  - {name: interpolate, kind: interpolate, config: {key: [source, field], fields: value, history: 5, default: 0}}
  - {name: join, kind: join}
  - name: annotate
    kind: annotate
    config: {key: source, table: city-metadata.txt, key_separator: ":", columns: [source, location, type]}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: city-etl.senml, format: senml}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: city-etl.rejected.jsonl}}
dead_letters: bad
streams:
  - {from: in, to: split}
  - {from: split, to: range}
  - {from: range, to: bloom}
  - {from: bloom, to: interpolate}
  - {from: interpolate, to: join}
  - {from: join, to: annotate}
  - {from: annotate, to: out}
