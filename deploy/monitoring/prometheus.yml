global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: ctrserve
    dns_sd_configs:
      - {names: [ctrserve, replica], type: A, port: 8000}
