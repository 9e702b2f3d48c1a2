# RIoTBench's PRED: classifies each row, predicts one reading, and scales the error by a recent average.
name: city-pred
slo: {p95: 300ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: city.senml.csv, rate: 200, loop: true}}
  - {name: classify, kind: decision-tree, config: {model: city-tree.yaml}}
  - {name: predict, kind: linear-regression, config: {model: city-linear.yaml}}
  - name: average
    kind: count-window
    config: {key: source, size: 5, aggregates: {average: mean(airquality_raw)}}
  - {name: pair, kind: join, config: {key: source, latest: average}}
  - name: error
    kind: map
    config:
      keep: [source, timestamp, airquality_raw, prediction]
      set:
        error: "has(record.average) && average != 0 ? (airquality_raw - prediction) / average : null"
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: city-pred.jsonl}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: city-pred.rejected.jsonl}}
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
