# Scrapes a cluster on this machine, at the default ports. Under mutual TLS, uncomment the rest.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: weir
    static_configs:
      - {targets: ["127.0.0.1:7700"], labels: {program: analyzer}}
      - {targets: ["127.0.0.1:7701"], labels: {program: monitor}}
      - {targets: ["127.0.0.1:7702"], labels: {program: planner}}
      - {targets: ["127.0.0.1:7703"], labels: {program: tuner}}
      - {targets: ["127.0.0.1:7704"], labels: {program: agent}}
    # The identity is from `weir certs issue scraper scraper`, and may only read metrics.
    # scheme: https
    # tls_config: {ca_file: scraper/ca.pem, cert_file: scraper/cert.pem, key_file: scraper/key.pem}
