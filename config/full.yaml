# Every key. Outside `routes` and `dependencies`, each value is the default, except `service` and `upstream`.
service: orders
upstream: http://127.0.0.1:8000
listen: 8800
admin: 8802
connect: 5s
keepalive: 1s
concurrency: auto                 # or a number, or none
fair_by: none                     # or a header, like X-Tenant
retry_budget: 10%
connect_from: auto
cors_origins: []                  # https://shop.example, or "*"
access_log: false

# For an https upstream:
# tls:
#   ca_file: ca.pem
#   server_name: orders.internal
#   verify: true
#   cert_file: client.crt
#   key_file: client.key

# For callers that connect with TLS:
# listen_tls:
#   cert_file: tls.crt
#   key_file: tls.key
#   client_ca_file: ca.crt
#   alpn: [http/1.1, h2]

# The policy of every route that does not set its own.
timeout: 30s
stream: auto
idle: 5m
margin: 10ms
# grace: 5s                       # by default, `idle` under a number for `concurrency`
inherit: true
retry: false                      # true is {tries: 3, statuses: [502, 503]}
hedge: none                       # or auto, or a duration
detached: none
server_cap: none
reveal_calls: false
mode: enforce

# A top-level key that starts with x- is ignored, so it can hold anchors.
x-bulk: &bulk
  timeout: 10s
  upload: 10m

routes:
  GET /orders/{id}: 800ms
  GET /orders/{id}.pdf: 5s
  POST /orders/{id}:cancel:
    timeout: 2s
    idempotent: true
    propagate: false
    priority: high
  POST /graphql: 3s
  POST /graphql X-Operation=Export:
    name: graphql-export
    timeout: 1m
    stream: 30m
    concurrency: 2
  PUT /files/*: *bulk
  POST /imports?mode=full:
    <<: *bulk
    timeout: 1h30m
  GET /reports/*:
    timeout: 1.5s
    mode: observe

outbound:
  listen: 8801
  timeout: 25s
  concurrency: none
  proxy: none                     # or http://user:password@egress.example:3128
  link_by: []                     # request_id, trace_id
  dependencies:
    inventory:
      upstream: http://inventory:8800
      listen: 8810
      hosts: [inventory.shop.svc]
      retry: true
      routes:
        GET /stock/{sku}:
          timeout: 300ms
          hedge: auto
        PUT /stock/{sku}:
          retry: {tries: 2, statuses: [429, 503]}
    search:
      upstream: https://search.example:9200
      keep_host: true
      deadline_headers: {write: []}
      server_cap:
        query: {timeout: "{ms}ms"}
      routes:
        POST /_reindex:
          detached: 6h

tracing:                          # off unless it is given
  endpoint: http://collector:4318
  sample: 0%

deadline_headers:
  read: [X-Deadline-Ms, grpc-timeout, Connect-Timeout-Ms, x-envoy-expected-rq-timeout-ms]
  write: [X-Deadline-Ms]

drain:
  delay: 0s
  timeout: 25s

limits:
  # memory: 128MiB                # by default, the limit of its cgroup
  head_size: 64KiB
  head_timeout: 10s
  # handshake_timeout: 10s        # by default, head_timeout
  caller_idle: 11m
  # connections: 10000            # by default, as many as the descriptor limit allows
  watches: 10000
  detached: 1000
  connection_age: 1m
