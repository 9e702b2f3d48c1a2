# Scrapes the containers of compose.ha.yaml. Only the analyzer that leads has the series of the fleet.
global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: weir
    static_configs:
      - {targets: ["analyzer:7700", "analyzer-2:7700"], labels: {program: analyzer}}
      - {targets: ["monitor:7701", "monitor-2:7701"], labels: {program: monitor}}
      - {targets: ["planner:7702", "planner-2:7702"], labels: {program: planner}}
      - {targets: ["tuner:7703", "tuner-2:7703"], labels: {program: tuner}}
      - {targets: ["edge-1:7704", "cloud-1:7704"], labels: {program: agent}}
