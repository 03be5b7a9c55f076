{{- define "selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "selector" . | nindent 2 }}
{{- end }}

{{/* Pods with the same pool are behind one Service. */}}
{{- define "pool" -}}
vllm-inferencer/pool: {{ .Values.canaryOf | default .Release.Name | quote }}
{{- end }}

{{- define "autoscaled" -}}
{{- if and .Values.autoscaling.enabled (not .Values.canaryOf) }}yes{{ end }}
{{- end }}

{{/* What both containers have. */}}
{{- define "container" -}}
{{- $tag := printf "%s%s" .Chart.AppVersion (ternary "-cuda" "" .Values.gpu) -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default $tag }}"
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "env" -}}
- {name: HF_HOME, value: /models}
{{- if .Values.models }}
- {name: INFERENCER_MODELS, value: /config/models.yaml}
{{- else }}
- {name: INFERENCER_MODEL, value: {{ .Values.model.id | quote }}}
- {name: INFERENCER_REVISION, value: {{ .Values.model.revision | quote }}}
{{- end }}
- {name: INFERENCER_LOG_FORMAT, value: json}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A variable from a Secret, if that has a name: (list VARIABLE SECRET KEY). */}}
{{- define "secret" -}}
{{- if index . 1 -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}
{{- end }}
