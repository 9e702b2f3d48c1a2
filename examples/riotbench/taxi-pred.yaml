# RIoTBench's PRED: classifies each row, predicts one reading, and scales the error by a recent average.
name: taxi-pred
slo: {p95: 300ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: taxi.senml.csv, rate: 200, loop: true}}
  - {name: classify, kind: decision-tree, config: {model: taxi-tree.yaml}}
  - {name: predict, kind: linear-regression, config: {model: taxi-linear.yaml}}
  - name: average
    kind: count-window
    config: {key: taxi_identifier, size: 10, aggregates: {average: mean(fare_amount)}}
  - {name: pair, kind: join, config: {key: taxi_identifier, latest: average}}
  - name: error
    kind: map
    config:
      keep: [taxi_identifier, timestamp, fare_amount, prediction]
      set:
        error: "has(record.average) && average != 0 ? (fare_amount - prediction) / average : null"
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: taxi-pred.jsonl}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: taxi-pred.rejected.jsonl}}
dead_letters: bad
streams:
  - {from: in, to: classify}
  - {from: classify, to: out}
  - {from: in, to: predict}
  - {from: predict, to: pair}
  - {from: pair, to: error}
  - {from: error, to: out}
  - {from: in, to: average}
  - {from: average, to: pair}
