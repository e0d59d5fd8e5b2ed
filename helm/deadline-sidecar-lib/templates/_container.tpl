{{- define "deadline-sidecar.container" -}}
name: deadline-sidecar
image: {{ include "deadline-sidecar.image" .context | quote }}
imagePullPolicy: {{ .values.image.pullPolicy }}
args: [run, --config, /etc/sidecar/sidecar.yaml]
{{- if .native }}
restartPolicy: Always
{{- if and .config.upstream (not (or .pod.shareProcessNamespace .pod.hostPID)) }}
{{- /* The kubelet runs this at once. Without it, kept connections would get 503s while the service stops. */}}
lifecycle:
  preStop:
    exec: {command: [sh, -c, kill -USR1 1]}
{{- end }}
{{- end }}
{{- /*
What cannot be reloaded stands here, so that a change to it rolls the pods. During the roll the old pods
see the new ConfigMap, and these variables keep them on the ports that they were made with.
*/}}
env:
  - {name: SIDECAR_ADMIN, value: "{{ .config.admin }}"}
  {{- with .config.listen }}
  - {name: SIDECAR_LISTEN, value: "{{ . }}"}
  {{- end }}
  {{- with .ownUpstream }}
  - {name: SIDECAR_UPSTREAM, value: "{{ . }}"}
  {{- end }}
  {{- with .outboundPorts }}
  - {name: ROLL_ON_OUTBOUND_PORTS, value: "{{ join "," . }}"}
  {{- end }}
  {{- with .values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  {{- with .config.listen }}
  - {name: sidecar-http, containerPort: {{ . }}}
  {{- end }}
  - {name: sidecar-admin, containerPort: {{ .config.admin }}}
startupProbe:
  httpGet: {path: /healthz, port: {{ .config.admin }}}
  periodSeconds: 1
  failureThreshold: 60
{{- /* Patient, because a busy sidecar that is restarted or dropped only moves its load to the others. */}}
readinessProbe:
  httpGet: {path: /readyz, port: {{ .config.admin }}}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: {{ .config.admin }}}
  timeoutSeconds: 5
  failureThreshold: 6
resources: {{ toJson .values.resources }}
securityContext: {{ toJson .values.securityContext }}
{{- /* A start that fails then shows its reason in `kubectl describe`. */}}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  {{- /* The whole directory: a subPath is never updated. */}}
  - {name: deadline-sidecar, mountPath: /etc/sidecar, readOnly: true}
  {{- if .values.tls.secretName }}
  - {name: deadline-sidecar-tls, mountPath: /etc/sidecar-tls, readOnly: true}
  {{- end }}
  {{- with .values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "deadline-sidecar.addContainer" }}
  {{- $pod := .pod }}
  {{- $container := include "deadline-sidecar.container" . | fromYaml }}
  {{- /* The user is left to the image or the pod, as OpenShift requires, unless the pod's is root. */}}
  {{- $security := $container.securityContext | default dict }}
  {{- if and (eq (toString ($pod.securityContext | default dict).runAsUser) "0") (not (hasKey $security "runAsUser")) }}
    {{- $_ := set $security "runAsUser" 65532 }}
  {{- end }}
  {{- $place := ternary "initContainers" "containers" .native }}
  {{- $_ := set $pod $place (append (get $pod $place | default list) $container) }}
  {{- $volume := dict "name" "deadline-sidecar" "configMap" (dict "name" .name) }}
  {{- $_ := set $pod "volumes" (append ($pod.volumes | default list) $volume) }}
  {{- with .values.tls.secretName }}
    {{- $_ := set $pod "volumes" (append $pod.volumes (dict "name" "deadline-sidecar-tls" "secret" (dict "secretName" .))) }}
  {{- end }}
  {{- range .values.image.pullSecrets }}
    {{- $_ := set $pod "imagePullSecrets" (append ($pod.imagePullSecrets | default list) (dict "name" .) | uniq) }}
  {{- end }}
{{- end }}

{{/* curl reads only the lower-case http_proxy, and some clients only the upper-case names. */}}
{{- define "deadline-sidecar.addProxyEnv" }}
  {{- if and .outboundPorts .values.proxyEnv.enabled }}
    {{- $proxy := printf "http://127.0.0.1:%d" .config.outbound.listen }}
    {{- /* Cloud SDKs fetch credentials from these, which may refuse a request that came through a proxy. */}}
    {{- $credentials := list "169.254.169.254" "169.254.170.23" "metadata.google.internal" }}
    {{- $direct := concat (list "localhost" "127.0.0.1" "::1") $credentials (.values.proxyEnv.noProxy | default list) | uniq | join "," }}
    {{- $env := .service.env | default list }}
    {{- range $env }}
      {{- if has (lower .name) (list "http_proxy" "no_proxy") }}
        {{- fail (printf "%s already sets %s: remove it (a proxy goes in sidecar.config.outbound.proxy, and hosts in sidecar.proxyEnv.noProxy), or set sidecar.proxyEnv.enabled to false" $.service.name .name) }}
      {{- end }}
    {{- end }}
    {{- range $name, $value := dict "http_proxy" $proxy "HTTP_PROXY" $proxy "no_proxy" $direct "NO_PROXY" $direct }}
      {{- $env = append $env (dict "name" $name "value" $value) }}
    {{- end }}
    {{- /* gRPC's C core takes the first that is set of grpc_proxy, https_proxy and http_proxy. It then stops balancing. */}}
    {{- $names := list }}
    {{- range $env }}{{ $names = append $names .name }}{{ end }}
    {{- if not (or (has "grpc_proxy" $names) (has "https_proxy" $names)) }}
      {{- $env = append $env (dict "name" "grpc_proxy" "value" "") }}
    {{- end }}
    {{- $_ := set .service "env" $env }}
  {{- end }}
{{- end }}
