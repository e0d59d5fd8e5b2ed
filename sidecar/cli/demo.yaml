service: demo
drain:
  timeout: 2s
routes:
  GET /fast: 500ms
  GET /slow: 500ms
  GET /events: 500ms
