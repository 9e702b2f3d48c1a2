# RIoTBench's STATS: for each sensor and reading, an average and a smoothed forecast; and a count of sensors.
name: city-stats
slo: {p95: 300ms}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: city.senml.csv, rate: 200, loop: true}}
  - name: split
    kind: split
    config: {fields: [temperature, humidity, light, dust, airquality_raw]}
  - name: average
    kind: count-window
    config: {key: [source, field], size: 5, aggregates: {average: mean(value)}}
  - {name: kalman, kind: kalman, config: {key: [source, field], field: value, initial_estimate: 0}}
  - {name: trend, kind: sliding-regression, config: {key: [source, field], field: estimate}}
  - {name: forecast, kind: map, config: {keep: [source, field, timestamp, estimate, forecast]}}
  - {name: distinct, kind: distinct-count, config: {field: source}}
  - {name: census, kind: map, config: {keep: [timestamp, distinct]}}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: city-stats.jsonl}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: city-stats.rejected.jsonl}}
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
