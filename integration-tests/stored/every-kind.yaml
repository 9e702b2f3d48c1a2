# Every kind that keeps state, each with a sink of its own.
name: kinds
mode: advise
checkpoint_interval: 200ms
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: in.csv, follow: true}}
  - {name: count, kind: running-count, pin: edge-1, config: {key: sensor, into: n}}
  - {name: average, kind: window-average, pin: edge-1, config: {key: sensor, fields: [v, w], size: 4}}
  - {name: rows, kind: count-window, pin: edge-1, config: {key: sensor, size: 4, slide: 2, aggregates: {sum: sum(v), last: last(w)}}}
  - {name: days, kind: time-window, pin: edge-1, config: {key: sensor, size: 1d, aggregates: {n: count, sum: sum(v), spread: variance(w)}}}
  - {name: fill, kind: interpolate, pin: edge-1, config: {key: sensor, fields: gappy}}
  - {name: smooth, kind: kalman, pin: edge-1, config: {key: sensor, field: v, forget_after: 1d}}
  - {name: trend, kind: sliding-regression, pin: edge-1, config: {key: sensor, field: v, size: 3, horizon: 1}}
  - {name: distinct, kind: distinct-count, pin: edge-1, config: {field: v, precision: 7}}
  - {name: program, kind: external, pin: edge-1, config: {command: [test-operator], files: [data]}}
  - {name: early, kind: filter, pin: edge-1, config: {expression: "v <= 10"}}
  - {name: late, kind: map, pin: edge-1, config: {keep: sensor, set: {later: "v > 10 ? v : 1 / 0"}}}
  - {name: pair, kind: join, pin: edge-1, config: {key: sensor, within: 1d}}
  - {name: parts, kind: map, pin: edge-1, config: {set: {_split: "v % 10", _parts: "2", field: "v > 10 ? 'b' : 'a'", value: v}, keep: sensor}}
  - {name: whole, kind: join, pin: edge-1, config: {within: 1d}}
  - {name: to-count, kind: file-sink, pin: edge-1, config: {path: count.out}}
  - {name: to-average, kind: file-sink, pin: edge-1, config: {path: average.out}}
  - {name: to-rows, kind: file-sink, pin: edge-1, config: {path: rows.out}}
  - {name: to-days, kind: file-sink, pin: edge-1, config: {path: days.out}}
  - {name: to-fill, kind: file-sink, pin: edge-1, config: {path: fill.out}}
  - {name: to-smooth, kind: file-sink, pin: edge-1, config: {path: smooth.out}}
  - {name: to-trend, kind: file-sink, pin: edge-1, config: {path: trend.out}}
  - {name: to-distinct, kind: file-sink, pin: edge-1, config: {path: distinct.out, columns: [v, distinct]}}
  - {name: to-program, kind: file-sink, pin: edge-1, config: {path: program.out}}
  - {name: to-pair, kind: file-sink, pin: edge-1, config: {path: pair.out}}
  - {name: to-whole, kind: file-sink, pin: edge-1, config: {path: whole.out}}
streams:
  - {from: in, to: count}
  - {from: in, to: average}
  - {from: in, to: rows}
  - {from: in, to: days}
  - {from: in, to: fill}
  - {from: in, to: smooth}
  - {from: in, to: trend}
  - {from: in, to: distinct}
  - {from: in, to: program}
  - {from: in, to: early}
  - {from: in, to: late}
  - {from: in, to: parts}
  - {from: early, to: pair}
  - {from: late, to: pair}
  - {from: parts, to: whole}
  - {from: count, to: to-count}
  - {from: average, to: to-average}
  - {from: rows, to: to-rows}
  - {from: days, to: to-days}
  - {from: fill, to: to-fill}
  - {from: smooth, to: to-smooth}
  - {from: trend, to: to-trend}
  - {from: distinct, to: to-distinct}
  - {from: program, to: to-program}
  - {from: pair, to: to-pair}
  - {from: whole, to: to-whole}
