apiVersion: 1
providers:
  - name: selfright
    type: file
    options:
      path: /etc/grafana/dashboards
