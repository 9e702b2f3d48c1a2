# Four pipelines share one gateway. Try `weir simulate` on it; docs/simulator.md has the command.
sites:
  - {name: plant, kind: edge, lan: {latency: 0.2ms, bandwidth: 1Gbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0.1ms, bandwidth: 10Gbps}}
links:
  - {between: [plant, cloud], latency: 110ms, bandwidth: 100Mbps}
nodes:
  - {name: gw, site: plant, cores: 4, memory: 4GiB}
  # It has room for one worker at the least limit, so all tuning is on the gateway.
  - {name: vm, site: cloud, cores: 150m, memory: 1GiB}
operators:
  - {name: steady, rate: 1500, event_size: 380B, cpu: 100us, pin: gw}
  - {name: steady-etl, cpu: 300us, pin: gw}
  - {name: daily, rate: 900, event_size: 380B, cpu: 400us, pin: gw}
  - {name: daily-etl, cpu: 400us, pin: gw}
  - {name: bursty, rate: 800, event_size: 380B, cpu: 250us, pin: gw}
  - {name: bursty-etl, cpu: 250us, pin: gw}
  # Its sink is far away, which puts a floor under its latency.
  - {name: drifting, rate: 300, event_size: 380B, cpu: 200us, pin: gw}
  - {name: drifting-model, cpu: 1300us, pin: gw}
  - {name: drifting-sink, pin: vm}
streams:
  - {from: steady, to: steady-etl}
  - {from: daily, to: daily-etl}
  - {from: bursty, to: bursty-etl}
  - {from: drifting, to: drifting-model}
  - {from: drifting-model, to: drifting-sink}
