# Two edge sites that reach the cloud over unequal links. Try `weir up examples/fleet.yaml`.
sites:
  - {name: harbour, kind: edge, lan: {latency: 0.2ms, bandwidth: 1Gbps}}
  - {name: quarry, kind: edge, lan: {latency: 0.5ms, bandwidth: 100Mbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0.1ms, bandwidth: 10Gbps}}
links:
  - {between: [harbour, cloud], latency: 15ms, bandwidth: 200Mbps}
  - {between: [quarry, cloud], latency: 45ms, bandwidth: 10Mbps}
nodes:
  - {name: edge-1, site: harbour, cores: 1, memory: 1GiB}
  - {name: edge-2, site: quarry, cores: 500m, memory: 512MiB}
  - {name: cloud-1, site: cloud, cores: 2, memory: 8GiB}
