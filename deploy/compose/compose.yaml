# Weir on one machine, with a trace viewer and Prometheus. It is plaintext, so ports are published on loopback only.
# The dashboard is on port 7700, traces on 16686, and Prometheus, with Weir's alerts, on 9090.
# After `weir apply examples/counts.yaml`, see `docker compose exec cloud-1 tail /srv/weir/counts.jsonl`.
# `docker compose down --volumes` removes everything.
name: weir

x-environment: &environment
  WEIR_INSECURE: "true"
  WEIR_SERVER: analyzer:7700
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317

x-weir: &weir
  image: localhost/weir:0.1.0
  pull_policy: never
  environment: *environment
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 45s

x-checks: &checks
  interval: 5s
  timeout: 5s
  start_period: 30s

services:
  analyzer:
    <<: *weir
    # The others run the image that this builds.
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command:
      - analyzer
      - --listen=0.0.0.0:7700
      - --data-dir=/var/lib/weir/analyzer
      - --monitor=monitor:7701
      - --planner=planner:7702
      - --tuner=tuner:7703
    healthcheck: {<<: *checks, test: [CMD, weir, health, "127.0.0.1:7700"]}
    ports: ["127.0.0.1:7700:7700"]
    volumes: ["analyzer:/var/lib/weir"]
    tmpfs: [/tmp]

  monitor:
    <<: *weir
    command: [monitor, "--listen=0.0.0.0:7701"]
    healthcheck: {<<: *checks, test: [CMD, weir, health, "127.0.0.1:7701"]}

  planner:
    <<: *weir
    command: [planner, "--listen=0.0.0.0:7702"]
    healthcheck: {<<: *checks, test: [CMD, weir, health, "127.0.0.1:7702"]}

  tuner:
    <<: *weir
    command: [tuner, "--listen=0.0.0.0:7703", --data-dir=/var/lib/weir/tuner]
    healthcheck: {<<: *checks, test: [CMD, weir, health, "127.0.0.1:7703"]}
    volumes: ["tuner:/var/lib/weir"]

  edge-1:
    <<: *weir
    command:
      - agent
      - --name=edge-1
      - --site=edge
      - --cores=1
      - --listen=0.0.0.0:7704
      - --advertise=edge-1:7704
      - --monitor=monitor:7701
      - --data-dir=/var/lib/weir/agent
      - --allow-path=/srv/weir
      # A container's cgroups are read-only.
      - --enforcement=cooperative
    environment: {<<: *environment, OTEL_RESOURCE_ATTRIBUTES: service.instance.id=edge-1}
    healthcheck: {<<: *checks, test: [CMD, weir, health, "127.0.0.1:7704"]}
    volumes:
      - edge-1:/var/lib/weir
      - edge-1-files:/srv/weir
      - ../../examples/readings.jsonl:/srv/weir/readings.jsonl:ro

  cloud-1:
    <<: *weir
    command:
      - agent
      - --name=cloud-1
      - --site=cloud
      - --site-kind=cloud
      - --listen=0.0.0.0:7704
      - --advertise=cloud-1:7704
      - --monitor=monitor:7701
      - --data-dir=/var/lib/weir/agent
      - --allow-path=/srv/weir
      - --enforcement=cooperative
    environment: {<<: *environment, OTEL_RESOURCE_ATTRIBUTES: service.instance.id=cloud-1}
    healthcheck: {<<: *checks, test: [CMD, weir, health, "127.0.0.1:7704"]}
    volumes:
      - cloud-1:/var/lib/weir
      - cloud-1-files:/srv/weir

  # It keeps traces in memory.
  jaeger:
    image: jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

volumes:
  analyzer:
  tuner:
  edge-1:
  edge-1-files:
  cloud-1:
  cloud-1-files:
  prometheus:
