global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # /metrics needs no API key. The alerts and the dashboard select this job by its name.
  - job_name: selfright
    static_configs:
      - targets: ["selfright:8000"]
