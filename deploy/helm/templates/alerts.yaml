{{- if .Values.monitoring.enabled -}}
{{- $own := printf `namespace="%s", service="%s-metrics"` .Release.Namespace .Release.Name -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- with .Values.monitoring.alerts }}
  groups:
    - name: vllm-inferencer
      rules:
        - alert: InferenceSlow
          expr: >-
            histogram_quantile(0.95, sum by (namespace, service, le)
            (rate(inference_duration_seconds_bucket{ {{- $own }}, operation="total"}[5m]))) > {{ .latencySeconds }}
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "p95 latency is over {{ .latencySeconds }} s"}
        - alert: InferenceFirstTokenSlow
          expr: >-
            histogram_quantile(0.95, sum by (namespace, service, le)
            (rate(inference_duration_seconds_bucket{ {{- $own }}, operation="first_token"}[5m]))) > {{ .firstTokenSeconds }}
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "p95 time to the first Token is over {{ .firstTokenSeconds }} s"}
        - alert: InferenceErrors
          expr: >-
            sum by (namespace, service) (rate(inference_requests_total{ {{- $own }}, status=~"5.."}[5m]))
            / sum by (namespace, service) (rate(inference_requests_total{ {{- $own }}, status=~"[25].."}[5m])) > {{ .errorShare }}
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "The share of 5xx answers is over {{ .errorShare }}"}
        - alert: InferenceQueueDeep
          expr: avg by (namespace, service) (sum without (model_name) (avg_over_time(vllm:num_requests_waiting{ {{- $own -}} }[1m]))) > {{ .waitingPerReplica }}
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "Over {{ .waitingPerReplica }} requests wait on each replica"}
        - alert: InferenceDown
          expr: absent(up{ {{- $own -}} } == 1)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "No replica answers"}
        - alert: InferenceWithoutRedis
          expr: max by (namespace, service) (max_over_time(redis_circuit_open{ {{- $own -}} }[1m])) == 1
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "A replica enforces quotas on its own"}
        - alert: InferenceTenantsFileRejected
          expr: max by (namespace, service) (tenants_file_rejected{ {{- $own -}} }) == 1
          for: 1m
          labels: {severity: critical}
          annotations: {summary: "The tenants file is bad, so no new replica can start"}
  {{- end }}
{{- end }}
