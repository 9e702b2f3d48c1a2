# Goes after compose.yaml, and gives it two of each service, with the analyzers' store in PostgreSQL.
# Its name is another, so it shares no volume with a single analyzer. It needs Compose 2.24.4 or later.
# To try a failover, run these commands in this directory:
#   export COMPOSE_FILE=compose.yaml:compose.ha.yaml WEIR_STORE_PASSWORD=PASSWORD
#   export WEIR_SERVER=127.0.0.1:7700,127.0.0.1:7710
#   docker compose build && docker compose up --detach --wait
#   docker compose kill analyzer && weir status
name: weir-ha

x-servers: &servers
  WEIR_SERVER: analyzer:7700,analyzer-2:7700

x-store: &store
  <<: *servers
  WEIR_STORE: postgres://weir@postgres/weir?sslmode=disable
  PGPASSWORD: &password ${WEIR_STORE_PASSWORD:?choose a password for PostgreSQL}

x-addresses:
  - &monitors --monitor=monitor:7701,monitor-2:7701
  - &planners --planner=planner:7702,planner-2:7702
  - &tuners --tuner=tuner:7703,tuner-2:7703

services:
  # An analyzer waits for it, so nothing depends on it here.
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment: {POSTGRES_USER: weir, POSTGRES_PASSWORD: *password}
    healthcheck: {test: [CMD, pg_isready, --host=127.0.0.1, --username=weir], interval: 5s, start_period: 30s}
    volumes: ["postgres:/var/lib/postgresql/data"]

  analyzer:
    command:
      - analyzer
      - --listen=0.0.0.0:7700
      - --advertise=analyzer:7700
      - --data-dir=/var/lib/weir/analyzer
      - *monitors
      - *planners
      - *tuners
    environment: *store

  analyzer-2:
    extends: {file: compose.yaml, service: analyzer}
    build: !reset null
    command:
      - analyzer
      - --listen=0.0.0.0:7700
      - --advertise=analyzer-2:7700
      - --data-dir=/var/lib/weir/analyzer
      - *monitors
      - *planners
      - *tuners
    environment: *store
    ports: !override ["127.0.0.1:7710:7700"]
    volumes: ["analyzer-2:/var/lib/weir"]

  monitor-2:
    extends: {file: compose.yaml, service: monitor}

  planner-2:
    extends: {file: compose.yaml, service: planner}

  tuner-2:
    extends: {file: compose.yaml, service: tuner}
    volumes: ["tuner-2:/var/lib/weir"]

  edge-1:
    command:
      - agent
      - --name=edge-1
      - --site=edge
      - --cores=1
      - --listen=0.0.0.0:7704
      - --advertise=edge-1:7704
      - *monitors
      - --data-dir=/var/lib/weir/agent
      - --allow-path=/srv/weir
      - --enforcement=cooperative
    environment: *servers

  cloud-1:
    command:
      - agent
      - --name=cloud-1
      - --site=cloud
      - --site-kind=cloud
      - --listen=0.0.0.0:7704
      - --advertise=cloud-1:7704
      - *monitors
      - --data-dir=/var/lib/weir/agent
      - --allow-path=/srv/weir
      - --enforcement=cooperative
    environment: *servers

  prometheus:
    volumes: ["./prometheus.ha.yml:/etc/prometheus/prometheus.yml:ro"]

volumes:
  postgres:
  analyzer-2:
  tuner-2:
