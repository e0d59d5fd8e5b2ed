{{/*
Renders a template of yours, with the sidecar in each workload and its ConfigMap beside it.

  {{- define "orders.deployment" }}
  apiVersion: apps/v1
  kind: Deployment
  …
  {{- end }}
  {{ include "deadline-sidecar.inject" (dict "context" . "template" "orders.deployment") }}

A third key, "config", stands in for `sidecar.config` in that template alone.
*/}}
{{- define "deadline-sidecar.inject" }}
  {{- $call := . }}
  {{- if not (and .context .template) }}
    {{- fail `deadline-sidecar.inject takes (dict "context" . "template" "NAME")` }}
  {{- end }}
  {{- if not (hasKey .context.Subcharts "sidecar") }}
    {{- fail "write `alias: sidecar` on the deadline-sidecar-lib dependency in Chart.yaml" }}
  {{- end }}
  {{- $kinds := list }}
  {{- $injected := false }}
  {{- $text := include .template .context }}
  {{- $enabled := .context.Values.sidecar.enabled }}
  {{- if not $enabled }}{{ printf "\n---\n%s\n" $text }}{{ end }}
  {{- range regexSplit `(?m)^---(\s|$)` $text -1 }}
    {{- $object := fromYaml . }}
    {{- if hasKey $object "Error" }}
      {{- fail (printf "%s is not valid YAML: %s" $call.template $object.Error) }}
    {{- end }}
    {{- $pod := dig "spec" "jobTemplate" "spec" "template" (dig "spec" "template" dict $object) $object }}
    {{- if dig "spec" "containers" list $pod }}
      {{- $injected = true }}
      {{- $values := $call.context.Values.sidecar }}
      {{- include (ternary "deadline-sidecar.workload" "deadline-sidecar.noteOwnPort" $enabled) (dict
        "context" $call.context "values" $values "workload" $object "pod" $pod.spec
        "podLabels" (dig "metadata" "labels" dict $pod)
        "config" (deepCopy ($call.config | default $values.config | default dict))) }}
    {{- else if $object }}
      {{- $kinds = append $kinds $object.kind }}
      {{- if $enabled }}{{ include "deadline-sidecar.document" $object }}{{ end }}
    {{- end }}
  {{- end }}
  {{- if and $kinds (not $injected) }}
    {{- fail (printf "%s has no workload with a pod template, only: %s" .template (join ", " $kinds)) }}
  {{- end }}
{{- end }}

{{/*
The port for your Service to target.

  targetPort: {{ include "deadline-sidecar.port" . }}

It is a number, because before Kubernetes 1.33 a Service cannot find a native sidecar's port by name.
With `sidecar.enabled: false` it is the service's own: `sidecar.servicePort`, or else the port named `http`.
*/}}
{{- define "deadline-sidecar.port" }}
  {{- $values := .Values.sidecar }}
  {{- if $values.enabled }}
    {{- include "deadline-sidecar.portNumber" (list "listen" (get ($values.config | default dict) "listen") 8800) }}
  {{- else if $values.servicePort }}
    {{- int $values.servicePort }}
  {{- else }}
    {{- $_ := set $values "_targetsHttp" true }}
    {{- include "deadline-sidecar.checkOwnPort" $values }}http
  {{- end }}
{{- end }}

{{/* The sidecar's image, for a container of your own: {{ include "deadline-sidecar.image" . }} */}}
{{- define "deadline-sidecar.image" }}
  {{- $image := .Values.sidecar.image }}
  {{- if $image.digest }}
    {{- printf "%s@%s" $image.repository $image.digest }}
  {{- else }}
    {{- printf "%s:%s" $image.repository ($image.tag | default .Subcharts.sidecar.Chart.AppVersion) }}
  {{- end }}
{{- end }}

{{/* The rest is private. Each step takes the one dict that `inject` made, and adds to it. */}}
{{- define "deadline-sidecar.workload" }}
  {{- $name := required "a workload needs metadata.name, since its ConfigMap is named after it" .workload.metadata.name }}
  {{- $_ := set . "name" (printf "%s-sidecar" $name) }}
  {{- $_ := set . "isJob" (has .workload.kind (list "Job" "CronJob")) }}
  {{- /* An ordinary container would keep a Job from ever ending. */}}
  {{- $_ := set . "native" (or .values.native .isJob) }}
  {{- include "deadline-sidecar.findService" . }}
  {{- include "deadline-sidecar.fillConfig" . }}
  {{- include "deadline-sidecar.fitShutdown" . }}
  {{- include "deadline-sidecar.addProxyEnv" . }}
  {{- include "deadline-sidecar.addContainer" . }}
  {{- $_ := set . "file" (printf "%s\n" (toYaml .config)) }}

  {{- include "deadline-sidecar.configMap" . }}
  {{- include "deadline-sidecar.document" .workload }}
  {{- if and .values.podMonitor.enabled (not .isJob) }}
    {{- include "deadline-sidecar.podMonitor" . }}
  {{- end }}
  {{- if and .values.alerts.enabled (not .isJob) }}
    {{- include "deadline-sidecar.alerts" . }}
  {{- end }}
{{- end }}

{{/* A Service and its workload are rendered in either order, so each leaves a note in the values. */}}
{{- define "deadline-sidecar.noteOwnPort" }}
  {{- include "deadline-sidecar.findService" . }}
  {{- $names := list }}
  {{- range .service.ports }}{{ $names = append $names .name }}{{ end }}
  {{- if and .service.ports (not (has "http" $names)) (not (has .workload.kind (list "Job" "CronJob"))) }}
    {{- $_ := set .values "_lacksHttp" .workload.metadata.name }}
  {{- end }}
  {{- include "deadline-sidecar.checkOwnPort" .values }}
{{- end }}

{{- define "deadline-sidecar.checkOwnPort" }}
  {{- if and (hasKey . "_targetsHttp") (hasKey . "_lacksHttp") }}
    {{- fail (printf "with the sidecar off, the Service needs the port of %s: name it `http`, or set sidecar.servicePort" (get . "_lacksHttp")) }}
  {{- end }}
{{- end }}

{{- define "deadline-sidecar.document" }}
  {{- printf "\n---\n%s\n" (toYaml .) }}
{{- end }}

{{/* Of an object that goes with the workload. Takes (list state moreLabels). */}}
{{- define "deadline-sidecar.metadata" }}
  {{- $state := first . }}
  {{- $metadata := pick $state.workload.metadata "namespace" }}
  {{- $_ := set $metadata "name" $state.name }}
  {{- with merge dict (last . | default dict) ($state.workload.metadata.labels | default dict) }}
    {{- $_ := set $metadata "labels" . }}
  {{- end }}
  {{- toYaml $metadata }}
{{- end }}

{{- define "deadline-sidecar.configMap" }}
  {{- $metadata := include "deadline-sidecar.metadata" (list . dict) | fromYaml }}
  {{- /* A hook can run before the release's other objects exist, so its config is a hook just before it. */}}
  {{- $annotations := .workload.metadata.annotations | default dict }}
  {{- with get $annotations "helm.sh/hook" }}
    {{- $weight := sub (get $annotations "helm.sh/hook-weight" | toString | atoi) 1 }}
    {{- $_ := set $metadata "annotations" (dict "helm.sh/hook" . "helm.sh/hook-weight" (toString $weight)) }}
  {{- end }}
  {{- include "deadline-sidecar.document" (dict
    "apiVersion" "v1" "kind" "ConfigMap" "metadata" $metadata "data" (dict "sidecar.yaml" .file)) }}
{{- end }}
