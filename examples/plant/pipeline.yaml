# A gateway reads a line over OPC UA and two meters over Modbus, and sums them up. The cloud gets
# each summary once, in PostgreSQL and in Kafka. `./run` starts all of it on this machine.
name: plant
slo: {p95: 2s}
operators:
  - name: line
    kind: opcua-source
    pin: edge-1
    config:
      url: opc.tcp://localhost:4840
      interval: 100ms
      nodes:
        line.speed: "ns=2;s=Line1.Speed"
        line.temperature: /Objects/Line1/Temperature
  - name: meters
    kind: modbus-source
    pin: edge-1
    config:
      interval: 250ms
      devices:
        - {name: oven, url: "tcp://localhost:502", unit: 1}
        - {name: press, url: "tcp://localhost:502", unit: 2}
      registers:
        kilowatts: {address: 0, type: int32, scale: 0.01}
  - name: line-signals
    kind: map
    config: {set: {signal: node}}
  - name: meter-signals
    kind: map
    config: {set: {signal: "device + '.kilowatts'", value: kilowatts}}
  - name: summarise
    kind: time-window
    pin: edge-1
    config:
      key: signal
      size: 2s
      aggregates: {readings: count(value), mean: mean(value), peak: max(value)}
  - name: table
    kind: postgres-sink
    allow: [cloud]
    config: {url: "postgres://weir@localhost:5432/plant", password: {file: postgres-password}, table: summaries}
  - name: topic
    kind: kafka-sink
    allow: [cloud]
    config: {brokers: "localhost:9092", topic: summaries, key: signal}
  - {name: bad, kind: file-sink, pin: cloud-1, config: {path: plant.rejected.jsonl}}
dead_letters: bad
streams:
  - {from: line, to: line-signals}
  - {from: meters, to: meter-signals}
  - {from: line-signals, to: summarise}
  - {from: meter-signals, to: summarise}
  - {from: summarise, to: table}
  - {from: summarise, to: topic}
