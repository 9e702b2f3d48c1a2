# Watches a cold store with built-in operators alone. `weir test examples/cold-chain` tries it on two nights in which
# the clocks change. To run it, create the tables of schema.sql, and send readings like these:
#   mosquitto_pub -t store/sensors -m '{"sensor": "freezer-1", "timestamp": "2026-10-25T08:00:00Z", "celsius": -19.5}'
#   mosquitto_pub -t store/meters -m '{"meter": "main", "timestamp": "2026-10-25T08:00:00Z", "kwh": 48211.5}'
name: cold-chain
slo: {p95: 1s}
operators:
  - name: sensors
    kind: mqtt-source
    pin: edge-1
    config: {broker: "mqtt://localhost:1883", topic: store/sensors, fields: [sensor, timestamp, celsius]}
  - name: too-warm
    kind: alarm
    config: {key: sensor, when: "celsius > -15", for: 5min, clear: "celsius < -17"}
  - name: silent
    kind: silence
    config: {key: sensor, after: 15min}
  - name: alarms
    kind: postgres-sink
    pin: cloud-1
    config: {url: "postgres://weir@localhost:5432/store", table: alarms}

  - name: meters
    kind: mqtt-source
    pin: edge-1
    config: {broker: "mqtt://localhost:1883", topic: store/meters, fields: [meter, timestamp, kwh]}
  - name: used
    kind: counter
    config: {key: meter, field: kwh}
  - name: daily
    kind: time-window
    config:
      key: meter
      # The reading at midnight tells what was used before it.
      time: increase_since
      size: day
      time_zone: Europe/Berlin
      aggregates: {kwh: sum(increase), partial: partial}
  - name: dated
    kind: map
    config:
      set:
        day: formatTime(window_start, '%Y-%m-%d', 'Europe/Berlin')
        hours: (window_end - window_start) / 3600000
      drop: [window_start, window_end]
  - name: energy
    kind: postgres-sink
    pin: cloud-1
    config: {url: "postgres://weir@localhost:5432/store", table: energy}
streams:
  - {from: sensors, to: too-warm}
  - {from: sensors, to: silent}
  - {from: too-warm, to: alarms}
  - {from: silent, to: alarms}
  - {from: meters, to: used}
  - {from: used, to: daily}
  - {from: daily, to: dated}
  - {from: dated, to: energy}
