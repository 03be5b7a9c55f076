//! The Prometheus metrics. No label takes its value from a request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, TextEncoder,
};
use vllm_inferencer::Occupancy;

use crate::logging::stderr;

/// Histogram buckets, from a step on a GPU to the longest wait in the queue.
const SECONDS: [f64; 17] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    60.0, 120.0,
];

/// The only metric with a `tenant` label.
const TOKENS: &str = "inference_tokens_total";

pub struct Metrics {
    registry: Registry,
    /// In the order of the registry.
    pub models: Vec<Arc<ModelMetrics>>,
    pub client_memory: IntGauge,
    pub redis_down: IntGauge,
    pub tenants_file_rejected: IntGauge,
    pub tls_files_rejected: IntGauge,
}

/// The metrics of one Model or adapter.
pub struct ModelMetrics {
    pub name: String,
    requests: IntCounterVec,
    tokens: IntCounterVec,
    lookups: IntCounterVec,
    pub queue: Histogram,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    total: Histogram,
    pub prefix_hits: IntCounter,
    pub prefix_misses: IntCounter,
    pub drafts_proposed: IntCounter,
    pub drafts_accepted: IntCounter,
    pub preemptions: IntCounter,
}

/// One tenant's counters for one Model.
pub struct TokenCounters {
    pub input: IntCounter,
    pub output: IntCounter,
}

fn listed<C: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<C>,
) -> prometheus::Result<C> {
    made.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    /// There is at least one name.
    pub fn new(names: &[&str]) -> prometheus::Result<Self> {
        let registry = Registry::new();
        let gauge = |name, help| listed(&registry, IntGauge::new(name, help));
        let of_model = |name: &&str| ModelMetrics::new(&registry, name).map(Arc::new);
        Ok(Self {
            models: names.iter().map(of_model).collect::<prometheus::Result<_>>()?,
            client_memory: gauge("client_memory_bytes", "What counts against --client-memory-mb.")?,
            redis_down: gauge(
                "redis_circuit_open",
                "1 while this replica does without the Redis that it was given.",
            )?,
            tenants_file_rejected: gauge(
                "tenants_file_rejected",
                "1 while the tenants file is bad and an older one is in force.",
            )?,
            tls_files_rejected: gauge(
                "tls_files_rejected",
                "1 while the certificate or its key is bad and an older pair is in force.",
            )?,
            registry: registry.clone(),
        })
    }

    /// Starts a tenant's series at zero, or a rate would miss its first request.
    pub fn start_tenant(&self, tenant: &str) {
        self.models.iter().for_each(|model| _ = model.tokens_of(tenant));
    }

    /// All metrics as text, with each loaded Model's name and load, and the bytes in use on the GPU.
    /// Unless `by_tenant`, Tokens are summed over the tenants.
    pub fn render(
        &self,
        loads: &[(&str, Occupancy)],
        gpu_bytes: Option<u64>,
        by_tenant: bool,
    ) -> prometheus::Result<String> {
        let now = Registry::new();
        for (name, load) in loads {
            show_load(&now, name, *load)?;
        }
        if let Some(bytes) = gpu_bytes {
            let help = "Memory in use on the GPU, by any process.";
            listed(&now, Gauge::new("gpu_memory_used_bytes", help))?.set(bytes as f64);
        }
        let help = "Lines of the log that were dropped because its reader was too slow.";
        listed(&now, IntCounter::new("log_lines_dropped_total", help))?
            .inc_by(stderr::dropped_lines());
        let mut families = self.registry.gather();
        for tokens in families.extract_if(.., |family| !by_tenant && family.name() == TOKENS) {
            show_totals(&now, &tokens)?;
        }
        TextEncoder::new().encode_to_string(&[families, now.gather()].concat())
    }
}

/// Shows the `tokens` without their `tenant` label.
fn show_totals(registry: &Registry, tokens: &MetricFamily) -> prometheus::Result<()> {
    let totals = IntCounterVec::new(Opts::new(TOKENS, tokens.help()), &["direction", "model"]);
    let totals = listed(registry, totals)?;
    for series in tokens.get_metric() {
        let labels = series.get_label().iter().filter(|label| label.name() != "tenant");
        let labels: HashMap<_, _> = labels.map(|label| (label.name(), label.value())).collect();
        totals.get_metric_with(&labels)?.inc_by(series.get_counter().get_value() as u64);
    }
    Ok(())
}

impl ModelMetrics {
    fn new(registry: &Registry, model: &str) -> prometheus::Result<Self> {
        let of_model = |name, help| Opts::new(name, help).const_label("model", model);
        let family = |name, help, labels: &[&str]| {
            listed(registry, IntCounterVec::new(of_model(name, help), labels))
        };
        let counter = |name, help| listed(registry, IntCounter::with_opts(of_model(name, help)));
        let help = "Time in the queue, to the first Token, between Tokens, and in total.";
        let durations = HistogramOpts::from(of_model("inference_duration_seconds", help));
        let durations = HistogramVec::new(durations.buckets(SECONDS.into()), &["operation"]);
        let durations = listed(registry, durations)?;
        let help = "Requests to generate, embed or rerank, by HTTP status. 499 means that the client left.";
        let requests = family("inference_requests_total", help, &["status"])?;
        let help = "Prompt Tokens in and generated Tokens out.";
        let tokens = family(TOKENS, help, &["tenant", "direction"])?;
        let help = "Requests looked up in the response cache.";
        let lookups = family("response_cache_lookups_total", help, &["result"])?;
        let metrics = Self {
            name: model.into(),
            requests,
            tokens,
            lookups,
            queue: durations.with_label_values(&["queue"]),
            first_token: durations.with_label_values(&["first_token"]),
            between_tokens: durations.with_label_values(&["between_tokens"]),
            total: durations.with_label_values(&["total"]),
            prefix_hits: counter(
                "kv_cache_hits_total",
                "Prompt Tokens that the prefix cache supplied.",
            )?,
            prefix_misses: counter(
                "cache_misses_total",
                "Prompt Tokens that the prefix cache did not supply.",
            )?,
            drafts_proposed: counter(
                "draft_tokens_proposed_total",
                "Guessed Tokens that speculation verified.",
            )?,
            drafts_accepted: counter(
                "draft_tokens_accepted_total",
                "Guessed Tokens that were right.",
            )?,
            preemptions: counter(
                "preemptions_total",
                "Times that a sequence gave up its KV blocks.",
            )?,
        };
        // A rate misses the first count of a series that did not start at zero.
        ["200", "500", "503"]
            .iter()
            .for_each(|status| _ = metrics.requests.with_label_values(&[status]));
        Ok(metrics)
    }

    pub fn count_request(&self, status: StatusCode, took: Duration) {
        self.requests.with_label_values(&[status.as_str()]).inc();
        if status.is_success() {
            self.total.observe(took.as_secs_f64());
        }
    }

    pub fn count_lookup(&self, result: &'static str) {
        self.lookups.with_label_values(&[result]).inc();
    }

    pub fn tokens_of(&self, tenant: &str) -> TokenCounters {
        let counter = |direction| self.tokens.with_label_values(&[tenant, direction]);
        TokenCounters { input: counter("in"), output: counter("out") }
    }
}

/// The names are vLLM's, which inference gateways route on.
fn show_load(registry: &Registry, model: &str, load: Occupancy) -> prometheus::Result<()> {
    let show = |options: Opts, value| {
        let gauge = Gauge::with_opts(options.const_label("model_name", model));
        listed(registry, gauge).map(|gauge| gauge.set(value))
    };
    let Occupancy { waiting, running, block_size, blocks, blocks_used, .. } = load;
    show(Opts::new("vllm:num_requests_waiting", "Sequences in the queue."), waiting as f64)?;
    show(Opts::new("vllm:num_requests_running", "Sequences in the batch."), running as f64)?;
    if blocks == 0 {
        return Ok(());
    }
    let help = "The share of the KV pool that running sequences hold, from 0 to 1.";
    show(Opts::new("vllm:kv_cache_usage_perc", help), blocks_used as f64 / blocks as f64)?;
    let pool = Opts::new("vllm:cache_config_info", "The size of the KV pool, on any device.");
    let pool = pool.const_label("block_size", block_size.to_string());
    show(pool.const_label("num_gpu_blocks", blocks.to_string()), 1.0)
}
