{{- $access := compact (list .Values.secrets.apiKey .Values.secrets.tenants .Values.noAuth) }}
{{- if gt (len $access) 1 }}
{{- fail "set only one of secrets.apiKey, secrets.tenants and noAuth" }}
{{- end }}
{{- $byHand := toJson (list .Values.args .Values.env) | regexMatch "--(api-key|tenants|no-auth)|INFERENCER_(API_KEY|TENANTS|NO_AUTH)" }}
{{- if not (or $access $byHand) }}
{{- fail "the server needs a key: set secrets.apiKey or secrets.tenants, or admit everyone with noAuth=true" }}
{{- end }}
{{- $isGpt2 := has .Values.model.id (list "gpt2" "openai-community/gpt2") }}
{{- if and (not $isGpt2) (eq .Values.model.revision "607a30d783dfa663caf39e06633721c8d4cfcd7e") }}
{{- fail "model.revision is still GPT-2's: give a commit of this model.id" }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  {{- if not (include "autoscaled" .) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "selector" . | nindent 8 }}
        {{- include "pool" . | nindent 8 }}
      {{- with .Values.models }}
      # Unlike a ConfigMap, this rolls the pods, and an old pod that restarts keeps the list that it fetched.
      annotations:
        vllm-inferencer/models: {{ toJson (dict "models" .) | quote }}
      {{- end }}
    spec:
      # A Service named "inferencer" would otherwise set INFERENCER_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: fetch
          {{- include "container" . | nindent 10 }}
          args: [--download-only]
          env:
            {{- include "env" . | nindent 12 }}
            {{- include "secret" (list "HF_TOKEN" .Values.secrets.hub "token") | nindent 12 }}
          # The CUDA build needs the driver's library even to download, and that comes with the GPU.
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: models, mountPath: /models}
            {{- if .Values.models }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
      containers:
        - name: server
          {{- include "container" . | nindent 10 }}
          args:
            - --offline
            - --host=0.0.0.0
            - --port=3000
            - --device={{ ternary "cuda" "cpu" .Values.gpu }}
            - --drain-timeout={{ .Values.drain.timeoutSeconds }}
            {{- if .Values.secrets.tenants }}
            - --tenants=/tenants/tenants.toml
            {{- end }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "env" . | nindent 12 }}
            {{- include "secret" (list "INFERENCER_API_KEY" .Values.secrets.apiKey "api-key") | nindent 12 }}
            {{- include "secret" (list "INFERENCER_METRICS_KEY" .Values.secrets.metricsKey "metrics-key") | nindent 12 }}
            {{- if .Values.noAuth }}
            - {name: INFERENCER_NO_AUTH, value: "true"}
            {{- end }}
            {{- include "secret" (list "INFERENCER_REDIS_URL" .Values.secrets.redis "url") | nindent 12 }}
            {{- if (.Values.tracing).endpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote .Values.tracing.endpoint }}}
            - {name: OTEL_SERVICE_NAME, value: {{ quote .Release.Name }}}
            - {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
            - {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote .Values.tracing.sampleRatio }}}
            {{- include "secret" (list "OTEL_EXPORTER_OTLP_HEADERS" .Values.secrets.tracing "headers") | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 3000}
          resources: {{ toJson $resources }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- if .Values.drain.delaySeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ .Values.drain.delaySeconds }}}
          {{- end }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            {{- if .Values.models }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if .Values.secrets.tenants }}
            # The whole folder, since a subPath is never updated.
            - {name: tenants, mountPath: /tenants, readOnly: true}
            {{- end }}
      volumes:
        - name: models
          emptyDir: {sizeLimit: {{ .Values.model.storage | quote }}}
        {{- if .Values.models }}
        - name: config
          downwardAPI:
            items:
              - path: models.yaml
                fieldRef: {fieldPath: "metadata.annotations['vllm-inferencer/models']"}
        {{- end }}
        {{- with .Values.secrets.tenants }}
        - name: tenants
          secret: {secretName: {{ quote . }}}
        {{- end }}
