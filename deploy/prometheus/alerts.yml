# A single fault pages nobody: the engine is replaced and no request is lost.
groups:
  - name: selfright
    rules:
      - alert: SelfrightServerDown
        expr: up{job="selfright"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          runbook: docs/monitoring.md#selfrightserverdown

      # An engine that has never been restarted is still loading, which has its own alert.
      - alert: SelfrightEngineDown
        expr: selfright_engine_up == 0 and selfright_engine_restarts_total > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Engine {{ $labels.engine }} of {{ $labels.instance }} has not come back"
          runbook: docs/monitoring.md#selfrightenginedown

      - alert: SelfrightSlowStart
        expr: selfright_engine_up == 0 and selfright_engine_restarts_total == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} of {{ $labels.instance }} is still loading"
          runbook: docs/monitoring.md#selfrightslowstart

      # Convicting one bad request takes a few restarts, and that is not a loop.
      - alert: SelfrightRestartLoop
        expr: increase(selfright_engine_restarts_total[30m]) > 8
        labels: {severity: critical}
        annotations:
          summary: "Engine {{ $labels.engine }} of {{ $labels.instance }} keeps restarting"
          runbook: docs/monitoring.md#selfrightrestartloop

      - alert: SelfrightRequestQuarantined
        expr: increase(selfright_requests_quarantined_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request breaks the engine of {{ $labels.instance }}"
          runbook: docs/monitoring.md#selfrightrequestquarantined

      # Requests are also turned away by --queue-timeout and by their bytes, with slots to spare.
      - alert: SelfrightQueueSaturated
        expr: >-
          selfright_queue_usage_ratio > 0.8
          or sum without (code) (rate(selfright_guard_rejections_total{code="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has more requests than it can serve"
          runbook: docs/monitoring.md#selfrightqueuesaturated

      - alert: SelfrightSlowFirstToken
        expr: >-
          histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket{job="selfright"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of requests to {{ $labels.instance }} wait over 10 s for a first token"
          runbook: docs/monitoring.md#selfrightslowfirsttoken
