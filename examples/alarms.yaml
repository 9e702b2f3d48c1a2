# Alarms overtake routine readings, from one MQTT broker back to it. With Mosquitto running:
#   mosquitto_sub -v -t 'alarms/#' -t 'summaries/#'
#   mosquitto_pub -t plant/boiler/temperature -m '{"temperature": 93.5}'
name: alarms
slo: {p95: 1s, high: 100ms}
shedding: {up_to: low, older_than: 5s}
operators:
  - name: in
    kind: mqtt-source
    pin: edge-1
    config: {broker: "mqtt://localhost:1883", topic: plant/+/temperature, topic_field: topic, arrival_field: timestamp}
    priority: {expression: "temperature > 90 ? 'high' : 'low'"}
  - name: name
    kind: map
    config: {set: {machine: "topic.split('/')[1]"}, drop: topic}
  - name: hot
    kind: filter
    config: {expression: "temperature > 90"}
  - name: summarise
    kind: time-window
    priority: low
    config:
      key: machine
      size: 10s
      allowed_lateness: 2s
      idle_timeout: 12s
      aggregates: {readings: count, mean: mean(temperature), peak: max(temperature)}
  - {name: alarms, kind: mqtt-sink, pin: edge-1, config: {broker: "mqtt://localhost:1883", topic: "alarms/{machine}"}}
  - {name: summaries, kind: mqtt-sink, pin: cloud-1, config: {broker: "mqtt://localhost:1883", topic: "summaries/{machine}"}}
  - {name: bad, kind: file-sink, pin: edge-1, config: {path: alarms.rejected.jsonl}}
dead_letters: bad
streams:
  - {from: in, to: name}
  - {from: name, to: hot}
  - {from: hot, to: alarms}
  - {from: name, to: summarise}
  - {from: summarise, to: summaries}
