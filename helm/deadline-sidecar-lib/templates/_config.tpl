{{/* Sets .service, the service's container. */}}
{{- define "deadline-sidecar.findService" }}
  {{- $name := .values.serviceContainer | default (first .pod.containers).name }}
  {{- range .pod.containers }}
    {{- if eq .name $name }}{{ $_ := set $ "service" . }}{{ end }}
  {{- end }}
  {{- if not .service }}
    {{- fail (printf "sidecar.serviceContainer: %s has no container named %s" .workload.metadata.name $name) }}
  {{- end }}
{{- end }}

{{/* Where the service listens, or nothing if it does not. */}}
{{- define "deadline-sidecar.servicePort" }}
  {{- $ports := .service.ports | default list }}
  {{- range $ports }}
    {{- if eq (toString .name) "http" }}{{ $ports = list . }}{{ end }}
  {{- end }}
  {{- if and .values.servicePort (not .isJob) }}
    {{- int .values.servicePort }}
  {{- else if gt (len $ports) 1 }}
    {{- fail (printf "%s has several ports: name one `http`, or set sidecar.servicePort" .service.name) }}
  {{- else if $ports }}
    {{- int (first $ports).containerPort }}
  {{- end }}
{{- end }}

{{/* Takes (list key value default). */}}
{{- define "deadline-sidecar.portNumber" }}
  {{- $port := index . 1 }}
  {{- $port = ternary (index . 2) $port (has $port (list nil "")) | toString }}
  {{- if not (regexMatch `^[1-9][0-9]{0,4}$` $port) }}
    {{- fail (printf "sidecar.config.%s is %s: write only a port, like 8800, since the pod's spec needs it too" (first .) $port) }}
  {{- end }}
  {{- $port }}
{{- end }}

{{/* What `config.listen_tls` says itself stays. */}}
{{- define "deadline-sidecar.fillListenTls" }}
  {{- $tls := .values.tls }}
  {{- if and $tls.requireClientCertificate (not (and $tls.secretName $tls.listen)) }}
    {{- fail "sidecar.tls.requireClientCertificate needs sidecar.tls.secretName, and sidecar.tls.listen left true" }}
  {{- end }}
  {{- if and $tls.secretName $tls.listen }}
    {{- $files := dict "cert_file" "/etc/sidecar-tls/tls.crt" "key_file" "/etc/sidecar-tls/tls.key" }}
    {{- if $tls.requireClientCertificate }}{{ $_ := set $files "client_ca_file" "/etc/sidecar-tls/ca.crt" }}{{ end }}
    {{- $_ := set .config "listen_tls" (merge (.config.listen_tls | default dict) $files) }}
  {{- end }}
{{- end }}

{{/* Completes .config. Sets .outboundPorts, and .ownUpstream if the chart chose the upstream. */}}
{{- define "deadline-sidecar.fillConfig" }}
  {{- $config := .config }}
  {{- $_ := set $config "service" ($config.service | default .workload.metadata.name) }}

  {{- $ports := dict }}
  {{- $listeners := list (list "listen" $config "listen" 8800) (list "admin" $config "admin" 8802) }}
  {{- if kindIs "map" $config.outbound }}
    {{- $listeners = append $listeners (list "outbound.listen" $config.outbound "listen" 8801) }}
    {{- range $name, $dependency := $config.outbound.dependencies }}
      {{- if and (kindIs "map" $dependency) (not (kindIs "invalid" $dependency.listen)) }}
        {{- $listeners = append $listeners (list (printf "outbound.dependencies.%s.listen" $name) $dependency "listen" 0) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $listeners }}
    {{- $path := index . 0 }}{{ $section := index . 1 }}{{ $key := index . 2 }}
    {{- $port := include "deadline-sidecar.portNumber" (list $path (get $section $key) (index . 3)) }}
    {{- if hasKey $ports $port }}
      {{- fail (printf "sidecar.config.%s and %s are both %s: give them different ports" $path (get $ports $port) $port) }}
    {{- end }}
    {{- $_ := set $ports $port $path }}
    {{- $_ := set $section $key (atoi $port) }}
  {{- end }}
  {{- $_ := set . "outboundPorts" (omit $ports (toString $config.listen) (toString $config.admin) | keys | sortAlpha) }}

  {{- $taken := list }}
  {{- if not $config.upstream }}
    {{- with include "deadline-sidecar.servicePort" . }}
      {{- $_ := set $ "ownUpstream" (printf "http://127.0.0.1:%s" .) }}
      {{- $_ := set $config "upstream" $.ownUpstream }}
      {{- $taken = list . }}
    {{- end }}
  {{- end }}
  {{- if not $config.upstream }}
    {{- if not .outboundPorts }}
      {{- fail (printf "%s has no port and no calls to limit: give it a containerPort, or set sidecar.servicePort or sidecar.config.outbound" .workload.metadata.name) }}
    {{- end }}
    {{- /* A worker can share its values with a service, whose routes mean nothing here. */}}
    {{- $_ := unset $ports (toString $config.listen) }}
    {{- range list "listen" "listen_tls" "routes" "tls" }}{{ $_ := unset $config . }}{{ end }}
  {{- else }}
    {{- include "deadline-sidecar.fillListenTls" . }}
  {{- end }}

  {{- range .pod.containers }}
    {{- range .ports }}{{ $taken = append $taken (toString (int .containerPort)) }}{{ end }}
  {{- end }}
  {{- range $taken }}
    {{- if hasKey $ports . }}
      {{- fail (printf "the pod already uses port %s: set sidecar.config.%s to another" . (get $ports .)) }}
    {{- end }}
  {{- end }}
{{- end }}
