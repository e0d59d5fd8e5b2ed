service: unguarded
concurrency: none
routes:
  GET /work: 500ms
