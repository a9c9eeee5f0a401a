# docker compose -f deploy/compose.yaml up                                 on the CPU
# docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml up     on NVIDIA GPUs
name: selfright

services:
  selfright:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [TORCH_INDEX_URL]
    environment: # those without a value come from the shell
      HF_TOKEN:
      SELFRIGHT_API_KEY:
      SELFRIGHT_ENABLE_FAULT_INJECTION:
      SELFRIGHT_MODEL:
      SELFRIGHT_SHUTDOWN_TIMEOUT: "120"
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/data"]
    init: true
    restart: unless-stopped
    stop_grace_period: 150s # the drain, and then time for the engines to end
    ulimits:
      core: 0 # a crashed engine is not replaced until its core is written

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment: # anyone on this machine may look, and nobody may log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/selfright.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/selfright.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/selfright.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/selfright.json:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
