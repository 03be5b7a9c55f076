{{- if not .Values.canaryOf -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  selector:
    app.kubernetes.io/name: {{ .Chart.Name }}
    {{- include "pool" . | nindent 4 }}
  ports:
    - {name: http, port: 3000, targetPort: http}
{{- end }}
