global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: lanemeter
    static_configs:
      - targets: ["lanemeter:4141"]
    # Once the proxy has [[keys]], /metrics needs one with read = true:
    # authorization:
    #   credentials_file: /etc/prometheus/lanemeter-key

  # Found by DNS, so that it is not "down" when the demo profile is off.
  - job_name: lanemeter-demo
    dns_sd_configs:
      - {names: [demo-proxy], type: A, port: 4141, refresh_interval: 15s}
