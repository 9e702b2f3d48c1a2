# RIoTBench's ETL, which for taxis has no Bloom filter and no interpolation.
name: taxi-etl
slo: {p95: 300ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: taxi.senml.csv, rate: 200, loop: true}}
  - name: split
    kind: split
    config: {fields: [trip_time_in_secs, trip_distance, fare_amount, tip_amount, tolls_amount]}
  - name: range
    kind: range-filter
    config:
      parts: true
      otherwise: clear
      ranges:
        trip_time_in_secs: {min: 140, max: 3155}
        trip_distance: {min: 1.37, max: 29.86}
        fare_amount: {min: 6, max: 201}
        tip_amount: {min: 0.65, max: 38.55}
        tolls_amount: {min: 2.5, max: 18}
  - {name: join, kind: join}
  - name: annotate
    kind: annotate
    config: {key: taxi_identifier, table: taxi-metadata.txt, key_separator: ":", columns: [taxi_identifier, company, city]}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: taxi-etl.senml, format: senml}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: taxi-etl.rejected.jsonl}}
dead_letters: bad
streams:
  - {from: in, to: split}
  - {from: split, to: range}
  - {from: range, to: join}
  - {from: join, to: annotate}
  - {from: annotate, to: out}
