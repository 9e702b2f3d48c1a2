# Watches the machines of every factory, and counts the alarms of all of them in one place.
# A gateway follows SITE.jsonl, whose lines are like {"machine": "press-1", "g": 0.4}.
name: vibration
for_each: {kind: factory}
# No operator, and no copy of one's state, leaves its factory's region.
allow: {region: "${labels.region}"}
slo: {p95: 500ms}
failover: true
rollout: {batch: 5, soak: 30s}
operators:
  - name: sensors
    kind: file-source
    pin: {role: plc}
    config: {path: "${site}.jsonl", follow: true}
  - name: peaks
    kind: count-window
    config: {key: machine, size: 10, aggregates: {peak: max(g), spread: stddev(g)}}
  - name: shaking
    kind: filter
    config: {expression: "peak > ${labels.limit}"}
  - name: alarm
    kind: map
    config: {set: {factory: "'${site}'", region: "'${labels.region}'"}}
  - name: tally
    kind: running-count
    fleet_wide: true
    allow: frankfurt
    config: {key: region, into: alarms_in_region}
  - name: report
    kind: file-sink
    fleet_wide: true
    allow: frankfurt
    config: {path: alarms.jsonl}
streams:
  - {from: sensors, to: peaks}
  - {from: peaks, to: shaking}
  - {from: shaking, to: alarm}
  - {from: alarm, to: tally}
  - {from: tally, to: report}
