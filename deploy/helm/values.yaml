image:
  # Build it from deploy/Dockerfile and push it where the cluster can pull it.
  repository: vllm-inferencer
  # By default the chart's appVersion, with -cuda if gpu is true.
  tag: ""
  # Such as [{name: registry}].
  pullSecrets: []

model:
  id: openai-community/gpt2
  # A commit, so that every replica and every rollback has the same weights.
  revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
  # Each pod's disk for them.
  storage: 2Gi

# Several Models, in place of model.id and model.revision: the entries of a --models file, each with a commit.
models: []

# One GPU for each replica.
gpu: false

# More flags, such as ["--max-batch=32", "--response-cache-ttl=300"].
args: []
# More variables for both containers, such as HF_ENDPOINT.
env: []

# The names of existing Secrets, each with the key shown. Set apiKey or tenants, or else noAuth below.
secrets:
  apiKey: "" # api-key
  tenants: "" # tenants.toml
  metricsKey: "" # metrics-key, with which Prometheus gets each tenant's use and not only totals
  redis: "" # url. Without it, each pod has its own quotas and knows only its own stored responses
  hub: "" # token
  tracing: "" # headers, as OTEL_EXPORTER_OTLP_HEADERS has them

# Serve without a key, to anyone whom the network lets through.
noAuth: false

# Enough for GPT-2 with the default KV pool. The CPU limit sets the number of threads.
resources:
  requests: {cpu: "2", memory: 2Gi}
  limits: {cpu: "2", memory: 2Gi}

drain:
  # How long a pod that is being removed still takes requests, while proxies learn of that.
  delaySeconds: 10
  # How long its accepted requests then get.
  timeoutSeconds: 60

# With no spare GPU for a new pod, use {maxUnavailable: 1, maxSurge: 0}.
rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}

# The name of the release whose Service this one joins. Its share is its share of the pods.
canaryOf: ""

# Without autoscaling.
replicas: 2

autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 8
  # cpu, or queue, which needs an adapter that serves vllm:num_requests_waiting as a pod metric.
  # auto is queue with a GPU, where CPU use says nothing.
  metric: auto
  cpuPercent: 70
  waitingPerReplica: 4

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may call, Prometheus and the ingress controller included.
  from:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Pods may reach DNS and these: the Hub, and Redis.
  egressPorts: [443, 6379]

# A ServiceMonitor and alert rules, which need the Prometheus Operator.
monitoring:
  enabled: false
  # Those by which Prometheus selects them.
  labels: {}
  alerts:
    latencySeconds: 5
    firstTokenSeconds: 1
    errorShare: 0.01
    waitingPerReplica: 16

# OpenTelemetry traces. Other OTEL_ variables go in env.
tracing:
  # A collector's OTLP/HTTP address, such as http://otel-collector.monitoring:4318. The network policy opens its port.
  endpoint: ""
  # The share of traces to keep, of those that no caller has decided on.
  sampleRatio: 1

nodeSelector: {}
tolerations: []
