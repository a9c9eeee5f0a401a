# promtool test rules alerts.test.yml
# In each case the server `bad` must raise the alert, and the server `fine` comes close but must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server is gone, and another misses one scrape
    interval: 1m
    input_series:
      - {series: 'up{job="selfright", instance="bad"}', values: 1 1 0 0 0}
      - {series: 'up{job="selfright", instance="fine"}', values: 1 1 1 0 1}
      - {series: 'up{job="other", instance="fine"}', values: 0x4}
    alert_rule_test:
      - eval_time: 3m
        alertname: SelfrightServerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: selfright, instance: bad}
            exp_annotations:
              summary: bad does not answer
              runbook: docs/monitoring.md#selfrightserverdown

  - name: an engine stays down, another recovers, and a third is loading
    interval: 1m
    input_series:
      - {series: 'selfright_engine_up{instance="bad", engine="0"}', values: 1 0x40}
      - {series: 'selfright_engine_restarts_total{instance="bad", engine="0"}', values: 0 1x40}
      - {series: 'selfright_engine_up{instance="fine", engine="0"}', values: 1 1 0 0 1x37}
      - {series: 'selfright_engine_restarts_total{instance="fine", engine="0"}', values: 0 0 1x39}
      - {series: 'selfright_engine_up{instance="loading", engine="0"}', values: 0x41}
      - {series: 'selfright_engine_restarts_total{instance="loading", engine="0"}', values: 0x41}
    alert_rule_test:
      - eval_time: 3m
        alertname: SelfrightEngineDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, engine: "0"}
            exp_annotations:
              summary: Engine 0 of bad has not come back
              runbook: docs/monitoring.md#selfrightenginedown
      - {eval_time: 29m, alertname: SelfrightSlowStart, exp_alerts: []}
      - eval_time: 35m
        alertname: SelfrightSlowStart
        exp_alerts:
          - exp_labels: {severity: warning, instance: loading, engine: "0"}
            exp_annotations:
              summary: Engine 0 of loading is still loading
              runbook: docs/monitoring.md#selfrightslowstart

  - name: an engine restarts every three minutes, and another five times at once
    interval: 3m
    input_series:
      - {series: 'selfright_engine_restarts_total{instance="bad", engine="1"}', values: 0+1x12}
      - {series: 'selfright_engine_restarts_total{instance="fine", engine="1"}', values: 0x5 5x6}
    alert_rule_test:
      - eval_time: 33m
        alertname: SelfrightRestartLoop
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, engine: "1"}
            exp_annotations:
              summary: Engine 1 of bad keeps restarting
              runbook: docs/monitoring.md#selfrightrestartloop

  - name: a request is convicted now, and others were long ago
    interval: 1m
    input_series:
      - {series: 'selfright_requests_quarantined_total{instance="bad"}', values: 0 0 1x20}
      - {series: 'selfright_requests_quarantined_total{instance="fine"}', values: 3x22}
    alert_rule_test:
      - eval_time: 2m
        alertname: SelfrightRequestQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A request breaks the engine of bad
              runbook: docs/monitoring.md#selfrightrequestquarantined
      - {eval_time: 15m, alertname: SelfrightRequestQuarantined, exp_alerts: []}

  - name: a queue stays full, a server turns requests away, and another takes a burst
    interval: 1m
    input_series:
      - {series: 'selfright_queue_usage_ratio{instance="bad"}', values: 0.9x8}
      - {series: 'selfright_queue_usage_ratio{instance="refusing"}', values: 0.1x8}
      - {series: 'selfright_guard_rejections_total{instance="refusing", code="overloaded"}', values: 0+5x8}
      - {series: 'selfright_queue_usage_ratio{instance="fine"}', values: 0x4 1 1 1 0}
      - {series: 'selfright_guard_rejections_total{instance="fine", code="invalid_value"}', values: 0+5x8}
    alert_rule_test:
      - eval_time: 7m
        alertname: SelfrightQueueSaturated
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: bad has more requests than it can serve
              runbook: docs/monitoring.md#selfrightqueuesaturated
          - exp_labels: {severity: warning, instance: refusing}
            exp_annotations:
              summary: refusing has more requests than it can serve
              runbook: docs/monitoring.md#selfrightqueuesaturated

  - name: one request in ten is slow, and elsewhere one in a hundred
    interval: 1m
    input_series:
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="selfright", instance="bad", le="10.0"}', values: 0+90x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="selfright", instance="bad", le="20.0"}', values: 0+100x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="selfright", instance="bad", le="+Inf"}', values: 0+100x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="selfright", instance="fine", le="10.0"}', values: 0+99x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="selfright", instance="fine", le="20.0"}', values: 0+100x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="selfright", instance="fine", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: SelfrightSlowFirstToken, exp_alerts: []}
      - eval_time: 13m
        alertname: SelfrightSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, job: selfright, instance: bad}
            exp_annotations:
              summary: More than 5% of requests to bad wait over 10 s for a first token
              runbook: docs/monitoring.md#selfrightslowfirsttoken
