# Two of the sites of examples/factories, to run on one machine:
#   weir up examples/two-factories.yaml
#   weir apply examples/factories
sites:
  - {name: lyon, kind: edge, lan: {latency: 0.2ms, bandwidth: 1Gbps}}
  - {name: toledo, kind: edge, lan: {latency: 0.2ms, bandwidth: 1Gbps}}
  - {name: frankfurt, kind: cloud, lan: {latency: 0.1ms, bandwidth: 10Gbps}}
  - {name: virginia, kind: cloud, lan: {latency: 0.1ms, bandwidth: 10Gbps}}
links:
  - {between: [frankfurt, virginia], latency: 45ms, bandwidth: 1Gbps}
  - {between: [lyon, frankfurt], latency: 8ms, bandwidth: 20Mbps}
  - {between: [toledo, virginia], latency: 30ms, bandwidth: 5Mbps}
nodes:
  - {name: lyon-1, site: lyon, memory: 1GiB, labels: {role: plc}}
  - {name: lyon-2, site: lyon, memory: 1GiB}
  - {name: toledo-1, site: toledo, memory: 1GiB, labels: {role: plc}}
  - {name: frankfurt-1, site: frankfurt, cores: 2, memory: 8GiB}
  - {name: virginia-1, site: virginia, cores: 2, memory: 8GiB}
