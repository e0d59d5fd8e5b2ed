{{/* The Grafana dashboard's ConfigMap, if it is enabled: {{ include "deadline-sidecar.dashboard" . }} */}}
{{- define "deadline-sidecar.dashboard" }}
{{- if and .Values.sidecar.enabled .Values.sidecar.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-sidecar-dashboard
  labels: {{ toJson .Values.sidecar.dashboard.labels }}
data:
  deadline-sidecar.json: |
    {{- .Subcharts.sidecar.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}

{{- define "deadline-sidecar.podMonitor" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "deadline-sidecar.metadata" (list . .values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    {{- toYaml (.workload.spec.selector | default (dict "matchLabels" .podLabels)) | nindent 4 }}
  podMetricsEndpoints:
    - port: sidecar-admin
      interval: {{ .values.podMonitor.interval }}
{{- end }}

{{/* A regex for the labels of routes that read or are marked idempotent. No metric says which. */}}
{{- define "deadline-sidecar.readRoutes" }}
  {{- $method := "(?i:GET|HEAD|OPTIONS|QUERY) .*" }}
  {{- $outbound := .config.outbound | default dict }}
  {{- $reads := list }}
  {{- $writes := list }}
  {{- range append (values ($outbound.dependencies | default dict)) .config }}
    {{- range $key, $route := ternary . dict (kindIs "map" .) | dig "routes" dict }}
      {{- $route = ternary $route dict (kindIs "map" $route) }}
      {{- $label := $route.name | default (regexReplaceAll `\s+` (trim $key) " ") }}
      {{- if or (regexMatch (print "^" $method) $key) (eq (toString $route.idempotent) "true") }}
        {{- $reads = append $reads $label }}
      {{- else }}
        {{- $writes = append $writes $label }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $method }}
  {{- range $reads | uniq | sortAlpha }}
    {{- if not (or (has . $writes) (regexMatch (print "^" $method) .)) }}|{{ regexQuoteMeta . }}{{ end }}
  {{- end }}
{{- end }}

{{- define "deadline-sidecar.alerts" }}
{{- $alerts := .values.alerts }}
{{- if not (or $alerts.selector .values.podMonitor.enabled) }}
  {{- fail "the alerts must find this workload's series: set sidecar.podMonitor.enabled, or sidecar.alerts.selector" }}
{{- end }}
{{- $namespace := .workload.metadata.namespace | default .context.Release.Namespace }}
{{- $own := $alerts.selector | default (printf `job="%s/%s"` $namespace .name) }}
{{- $late := printf `sidecar_late_replies_total{%s, code=~"[23]..", grpc_status=~"0|", route!~%q}` $own (include "deadline-sidecar.readRoutes" .) }}
{{- $rejected := printf `sidecar_config_reloads_total{%s, result="rejected"}` $own }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "deadline-sidecar.metadata" (list . $alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ .name }}
      rules:
        - alert: SidecarTimeoutRatioHigh
          expr: |
            sum by (namespace, job, direction, upstream, route) (
              rate(sidecar_timeouts_total{ {{- $own }}, mode="enforce", cause!="slow_caller"}[5m])
              or label_replace(rate(sidecar_inner_timeouts_total{ {{- $own -}} }[5m]), "cause", "inner_timeout", "", "")
              or label_replace(rate(sidecar_call_timeouts_total{ {{- $own -}} }[5m]), "cause", "call_timeout", "", "")
            )
            / sum by (namespace, job, direction, upstream, route) (rate(sidecar_requests_total{ {{- $own -}} }[5m]))
            > {{ $alerts.timeoutRatio }}
          for: 10m
          labels: {{ toJson $alerts.alertLabels }}
          annotations:
            summary: {{ `"{{ $value | humanizePercentage }} of {{ $labels.route }} on {{ $labels.upstream }} times out"` }}
            description: The upstream or something that it calls is slow, or a limit is too short. The log names the cause and the culprit.
        - alert: SidecarShedding
          expr: |
            sum by (namespace, job, direction, upstream) (rate(sidecar_failures_total{ {{- $own }}, cause="shed"}[5m]))
            / sum by (namespace, job, direction, upstream) (rate(sidecar_requests_total{ {{- $own -}} }[5m]))
            > {{ $alerts.shedRatio }}
          for: 5m
          labels: {{ toJson $alerts.alertLabels }}
          annotations:
            summary: {{ `"{{ $value | humanizePercentage }} of the requests to {{ $labels.upstream }} are shed"` }}
            description: The upstream has more work than it can do in time, or has stopped answering. The shed lines in the log name the routes.
        {{- /* A series begins at 1 with the first late reply, which `increase` cannot see. */}}
        - alert: SidecarLateWriteSucceeded
          expr: |
            sum by (namespace, job, direction, upstream, route) (
              increase({{ $late }}[15m]) > 0
              or ({{ $late }} unless last_over_time({{ $late }}[1h] offset 15m))
            )
          labels: {{ toJson $alerts.alertLabels }}
          annotations:
            summary: {{ `"{{ $labels.route }} on {{ $labels.upstream }} succeeded after its caller got a 504"` }}
            description: The caller may repeat or undo work that was done. The late_reply lines in the log have the request ids.
        {{- /* By the digest, it fires for as long as a pod is without this release's config. */}}
        - alert: SidecarConfigRejected
          expr: |
            increase({{ $rejected }}[15m]) > 0
            or (
              {{ $rejected }} > 0
              and ignoring (result, digest, version) sidecar_config_info{ {{- $own }}, digest!="{{ sha256sum .file | trunc 12 }}"}
            )
          for: 5m
          labels: {{ toJson $alerts.alertLabels }}
          annotations:
            summary: {{ `"{{ $labels.pod }} rejected its new config"` }}
            description: It runs on the last good one, but a new pod cannot start. The config_rejected line in the log has the mistakes.
        {{- /* cert-manager renews with a third of the lifetime left, so a short-lived one is not late until then. */}}
        - alert: SidecarCertificateExpiring
          expr: |
            sidecar_certificate_expiry_timestamp_seconds{ {{- $own -}} } - time() < {{ $alerts.certificateDays }} * 86400
            < sidecar_certificate_lifetime_seconds{ {{- $own -}} } / 6
          for: 5m
          labels: {{ toJson $alerts.alertLabels }}
          annotations:
            summary: {{ `"The certificate of {{ $labels.key }} in {{ $labels.pod }} has {{ $value | humanizeDuration }} left"` }}
            description: It has not been renewed, or the sidecar rejected the new one. Look for config_rejected in the log.
        - alert: SidecarLoopLagHigh
          expr: |
            sidecar_loop_lag_seconds{ {{- $own -}} } > {{ $alerts.loopLagSeconds }}
          for: 5m
          labels: {{ toJson $alerts.alertLabels }}
          annotations:
            summary: {{ `"Deadlines in {{ $labels.pod }} fire up to {{ $value | humanizeDuration }} late"` }}
            description: The sidecar is short of CPU. Remove its CPU limit, raise its request, or add pods.
{{- end }}
