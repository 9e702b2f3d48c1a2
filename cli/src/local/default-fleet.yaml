sites:
  - {name: edge, kind: edge, lan: {latency: 0.1ms, bandwidth: 1Gbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0.1ms, bandwidth: 10Gbps}}
links:
  - {between: [edge, cloud], latency: 20ms, bandwidth: 1Gbps}
nodes:
  - {name: edge-1, site: edge, cores: 1, memory: 1GiB}
  - {name: edge-2, site: edge, cores: 1, memory: 1GiB}
  - {name: cloud-1, site: cloud, cores: 2, memory: 8GiB}
