# A plant sends every raw reading to the cloud. Try `weir evaluate` and `weir plan` on it.
sites:
  - {name: plant, kind: edge, lan: {latency: 0.3ms, bandwidth: 100Mbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0.1ms, bandwidth: 10Gbps}}
links:
  - {between: [plant, cloud], latency: 60ms, bandwidth: 50Mbps}
nodes:
  - {name: gw-1, site: plant, cores: 2, speed: 0.5, memory: 1GiB}
  - {name: vm-1, site: cloud, cores: 8, speed: 4, memory: 32GiB}
operators:
  - {name: sensors, rate: 3000, event_size: 380B, pin: gw-1}
  - {name: clean, cpu: 40us, memory: 100KB, selectivity: 0.8, size_ratio: 0.4}
  - {name: average, cpu: 10us, memory: 100KB, selectivity: 0.05, window: 20}
  - {name: archive, pin: vm-1}
streams:
  - {from: sensors, to: clean}
  - {from: clean, to: average}
  - {from: average, to: archive}
placement: {clean: vm-1, average: vm-1}
pause_budget: 2s
