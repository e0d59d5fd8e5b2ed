{{/* The release's own name, because callers and other sidecars' configs use it. */}}
{{- define "deadline-sidecar.app.name" }}
  {{- .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "deadline-sidecar.app.selector" -}}
app.kubernetes.io/name: {{ include "deadline-sidecar.app.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "deadline-sidecar.app.labels" -}}
{{ include "deadline-sidecar.app.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "deadline-sidecar.app.image" }}
  {{- $image := .Values.image }}
  {{- if $image.digest }}
    {{- printf "%s@%s" $image.repository $image.digest }}
  {{- else }}
    {{- printf "%s:%s" $image.repository (required "image.tag is missing: set it, or image.digest" $image.tag) }}
  {{- end }}
{{- end }}

{{/* Those of the named values that are set. Takes (list .Values "key" …). */}}
{{- define "deadline-sidecar.app.given" }}
  {{- $values := first . }}
  {{- range $key := rest . }}
    {{- with get $values $key }}
      {{- printf "%s: %s\n" $key (toJson .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "deadline-sidecar.app.scheme" }}
  {{- $sidecar := .Values.sidecar }}
  {{- if and $sidecar.enabled (or (and $sidecar.tls.secretName $sidecar.tls.listen) ($sidecar.config | default dict).listen_tls) }}https{{ else }}http{{ end }}
{{- end }}
