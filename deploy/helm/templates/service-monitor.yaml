{{- if .Values.monitoring.enabled -}}
# This release's pods alone, so that a canary has series of its own.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels:
    {{- include "selector" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector:
    {{- include "selector" . | nindent 4 }}
  ports:
    - {name: http, port: 3000, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- with .Values.secrets.metricsKey }}
      authorization:
        credentials: {name: {{ quote . }}, key: metrics-key}
      {{- end }}
{{- end }}
