{{- if .Values.sidecar.enabled }}
{{- $name := include "deadline-sidecar.app.name" . }}
{{- $sidecar := .Values.sidecar }}
{{- $config := $sidecar.config | default dict }}
{{- $common := dict
  "image" (include "deadline-sidecar.image" .) "imagePullPolicy" $sidecar.image.pullPolicy
  "resources" $sidecar.resources "securityContext" $sidecar.securityContext }}
{{- $pullSecrets := .Values.imagePullSecrets | default list }}
{{- range $sidecar.image.pullSecrets }}
  {{- $pullSecrets = append $pullSecrets (dict "name" .) | uniq }}
{{- end }}
{{- $mounted := list }}
{{- range $sidecar.volumeMounts }}
  {{- $mounted = append $mounted .name }}
{{- end }}
{{- $mounts := append ($sidecar.volumeMounts | default list) (dict "name" "deadline-sidecar" "mountPath" "/etc/sidecar") }}
{{- $secretMount := dict "name" "deadline-sidecar-tls" "mountPath" "/etc/sidecar-tls" }}
{{- if $sidecar.tls.secretName }}{{ $mounts = append $mounts $secretMount }}{{ end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  {{- /* Not the selector's labels, or the Service would send requests here. */}}
  labels:
    app.kubernetes.io/name: {{ $name }}-test
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 240
  automountServiceAccountToken: false
  imagePullSecrets: {{ toJson $pullSecrets }}
  {{- include "deadline-sidecar.app.given" (list .Values "serviceAccountName" "nodeSelector" "tolerations") | nindent 2 }}
  {{- /* Running pods outlive a config with a mistake in it, so only this shows that a new pod could start. */}}
  {{ ternary "initContainers" "containers" (not (empty .Values.containerPort)) }}:
    - name: config
      args: [check, /etc/sidecar/sidecar.yaml]
      env: {{ toJson $sidecar.env }}
      volumeMounts: {{ toJson $mounts }}
      {{- toYaml $common | nindent 6 }}
  {{- if .Values.containerPort }}
  containers:
    - name: request
      command: [python, -c, {{ .Files.Get "files/helm_test.py" | toJson }}]
      env:
        - {name: ADDRESS, value: "{{ $name }}:{{ .Values.service.port }}"}
        - {name: TARGET, value: {{ quote .Values.test.path }}}
        - {name: SCHEME, value: {{ include "deadline-sidecar.app.scheme" . }}}
        {{- /* With any of these keys anywhere, an expired request may rightly be let through. */}}
        - {name: ENFORCED, value: "{{ not (regexMatch `"mode":"(observe|\$)|"inherit":(false|")|"read":` (omit $config "outbound" | toJson)) }}"}
      {{- if $sidecar.tls.secretName }}
      volumeMounts: [{{ toJson $secretMount }}]
      {{- end }}
      {{- toYaml $common | nindent 6 }}
  {{- end }}
  volumes:
    - {name: deadline-sidecar, configMap: {name: {{ $name }}-sidecar}}
    {{- with $sidecar.tls.secretName }}
    - {name: deadline-sidecar-tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range .Values.volumes }}
    {{- if has .name $mounted }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end }}
