{{- if .Values.containerPort }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "deadline-sidecar.app.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "deadline-sidecar.app.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "deadline-sidecar.app.selector" . | nindent 4 }}
  ports:
    - name: {{ include "deadline-sidecar.app.scheme" . }}
      port: {{ .Values.service.port }}
      targetPort: {{ include "deadline-sidecar.port" . }}
      {{- with .Values.service.appProtocol }}
      appProtocol: {{ quote . }}
      {{- end }}
{{- end }}
