# Depend on this chart with `alias: sidecar`, and set these under `sidecar:` in your own values.

# false renders your workloads and their Services as they were without the sidecar.
enabled: true

# The sidecar's config file, as values. The chart fills in `service`, `upstream` and the ports.
config: {}
  # routes:
  #   GET /orders/{id}: 800ms

# No image is published: build it, and push it to a registry of your own.
image:
  repository: deadline-sidecar
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:…, in place of the tag
  pullPolicy: IfNotPresent
  pullSecrets: []  # names, added to the pod's

# The container that is the service. By default, the first.
serviceContainer: ""
# Where it listens. By default, its only port or the one named `http`.
servicePort: 0

# An init container that starts before the service and stops after it (Kubernetes 1.29 or newer).
# false makes it an ordinary container.
native: true
# How long a pod that is being deleted goes on serving, while balancers drop it.
shutdownDelaySeconds: 5

# A Secret with tls.crt and tls.key, as cert-manager writes it. The sidecar has it in /etc/sidecar-tls.
tls:
  secretName: ""
  listen: true  # callers connect with TLS. false if the Secret is only for a dependency's `tls`.
  requireClientCertificate: false  # from an authority in the Secret's ca.crt

# With `config.outbound`, the service gets http_proxy and no_proxy.
proxyEnv:
  enabled: true
  noProxy: []  # added to loopback and the clouds' credential addresses

# There is no CPU limit, because a throttled sidecar fires its deadlines late.
# The sidecar reads its memory limit, and refuses requests rather than pass it.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 128Mi

securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# For ${NAME} in the config.
env: []
# Of the pod's volumes: for `tls.ca_file`, or the service's Unix socket.
volumeMounts: []

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
alerts:
  enabled: false
  labels: {}  # of the PrometheusRule
  alertLabels:
    severity: warning
  selector: ""  # picks this workload's series, like `job="orders"`. By default, the PodMonitor's job.
  timeoutRatio: 0.05
  shedRatio: 0.01
  loopLagSeconds: 0.1
  certificateDays: 7

# A ConfigMap for Grafana to load. It shows every sidecar, so one release in a cluster is enough.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
