# RIoTBench's STATS: for each taxi and reading, an average and a smoothed forecast; and a count of taxis.
name: taxi-stats
slo: {p95: 300ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: taxi.senml.csv, rate: 200, loop: true}}
  - name: split
    kind: split
    config: {fields: [trip_time_in_secs, trip_distance, fare_amount, tip_amount, tolls_amount]}
  - name: average
    kind: count-window
    config: {key: [taxi_identifier, field], size: 10, aggregates: {average: mean(value)}}
  - {name: kalman, kind: kalman, config: {key: [taxi_identifier, field], field: value, initial_estimate: 0}}
  - {name: trend, kind: sliding-regression, config: {key: [taxi_identifier, field], field: estimate}}
  - {name: forecast, kind: map, config: {keep: [taxi_identifier, field, timestamp, estimate, forecast]}}
  - {name: distinct, kind: distinct-count, config: {field: taxi_identifier}}
  - {name: census, kind: map, config: {keep: [timestamp, distinct]}}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: taxi-stats.jsonl}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: taxi-stats.rejected.jsonl}}
dead_letters: bad
streams:
  - {from: in, to: split}
  - {from: split, to: average}
  - {from: average, to: out}
  - {from: split, to: kalman}
  - {from: kalman, to: trend}
  - {from: trend, to: forecast}
  - {from: forecast, to: out}
  - {from: in, to: distinct}
  - {from: distinct, to: census}
  - {from: census, to: out}
