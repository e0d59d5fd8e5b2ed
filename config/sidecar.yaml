# Every key is described in docs/configuration.md. `sidecar check config/sidecar.yaml` finds mistakes.
service: orders                   # the name in errors, logs and metrics
upstream: http://127.0.0.1:8000   # or https://host:port, or unix:/path
listen: 8800
admin: 8802
timeout: 30s                      # for requests that match no route

routes:
  GET /orders/{id}: 800ms
  POST /orders: 2s
  /exports/*:
    timeout: ${EXPORT_TIMEOUT:-60m}
    stream: true
