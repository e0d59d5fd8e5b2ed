service: demo
reveal_calls: true
drain:
  timeout: 2s
routes:
  GET /fast: 500ms
  GET /slow: 500ms
  GET /events: 500ms
  GET /chain: 2s
  GET /chain/stuck: 2s
  /flaky:
    timeout: 2s
    retry: true
    hedge: 200ms
  GET /work: 500ms
  GET /overload:
    stream: 1m
outbound:
  listen: 0
  dependencies:
    orders:
      upstream: ${DEMO_DEPENDENCY}
      routes:
        GET /chain/stuck: 1500ms
