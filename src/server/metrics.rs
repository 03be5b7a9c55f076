//! The Prometheus metrics. No label takes its value from a request.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, TextEncoder,
};
use vllm_inferencer::{Engine, Occupancy};

/// From a step on a GPU to the longest wait in the queue.
const SECONDS: [f64; 17] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    60.0, 120.0,
];

pub struct Metrics {
    registry: Registry,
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
    pub redis_down: IntGauge,
    pub tenants_file_rejected: IntGauge,
}

fn listed<C: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<C>,
) -> prometheus::Result<C> {
    made.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    pub fn new(model: &str) -> prometheus::Result<Self> {
        let registry = Registry::new();
        let of_model = |name, help| Opts::new(name, help).const_label("model", model);
        let family = |name, help, labels: &[&str]| {
            listed(&registry, IntCounterVec::new(of_model(name, help), labels))
        };
        let counter = |name, help| listed(&registry, IntCounter::new(name, help));
        let flag = |name, help| listed(&registry, IntGauge::new(name, help));
        let help = "Time in the queue, to the first Token, between Tokens, and in total.";
        let durations = HistogramOpts::from(of_model("inference_duration_seconds", help));
        let durations = HistogramVec::new(durations.buckets(SECONDS.into()), &["operation"]);
        let durations = listed(&registry, durations)?;
        let help = "Requests to generate, by HTTP status. 499 means that the client left.";
        let requests = family("inference_requests_total", help, &["status"])?;
        let help = "Prompt Tokens in and generated Tokens out.";
        let tokens = family("inference_tokens_total", help, &["tenant", "direction"])?;
        let help = "Requests looked up in the response cache.";
        let lookups = family("response_cache_lookups_total", help, &["result"])?;
        let metrics = Self {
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
            redis_down: flag(
                "redis_circuit_open",
                "1 while this replica does without the Redis that it was given.",
            )?,
            tenants_file_rejected: flag(
                "tenants_file_rejected",
                "1 while the tenants file is bad and an older one is in force.",
            )?,
            registry: registry.clone(),
        };
        // A rate misses the first count of a series that did not start at zero.
        ["200", "500", "503"]
            .iter()
            .for_each(|status| _ = metrics.requests.with_label_values(&[status]));
        Ok(metrics)
    }

    /// All of them as text, with the state of the `engine` if that is loaded.
    pub fn render(&self, engine: Option<&Engine>) -> prometheus::Result<String> {
        let mut families = self.registry.gather();
        families.extend(engine.map(gauges).transpose()?.iter().flat_map(Registry::gather));
        TextEncoder::new().encode_to_string(&families)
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

    /// The tenant's counters of Tokens in and out.
    pub fn tokens_of(&self, tenant: &str) -> [IntCounter; 2] {
        ["in", "out"].map(|direction| self.tokens.with_label_values(&[tenant, direction]))
    }
}

/// The Engine's state now. The `vllm:` names are those that inference gateways route on.
fn gauges(engine: &Engine) -> prometheus::Result<Registry> {
    let (registry, Occupancy { waiting, running, block_size, blocks, blocks_used, .. }) =
        (Registry::new(), engine.occupancy());
    let show =
        |options, value| listed(&registry, Gauge::with_opts(options)).map(|gauge| gauge.set(value));
    show(Opts::new("vllm:num_requests_waiting", "Sequences in the queue."), waiting as f64)?;
    show(Opts::new("vllm:num_requests_running", "Sequences in the batch."), running as f64)?;
    let help = "The share of the KV pool that running sequences hold, from 0 to 1.";
    show(Opts::new("vllm:kv_cache_usage_perc", help), blocks_used as f64 / blocks as f64)?;
    let pool = Opts::new("vllm:cache_config_info", "The size of the KV pool, on any device.");
    let pool = pool.const_label("block_size", block_size.to_string());
    show(pool.const_label("num_gpu_blocks", blocks.to_string()), 1.0)?;
    if let Some(bytes) = engine.gpu_memory_used() {
        let help = "Memory in use on the GPU, by any process.";
        show(Opts::new("gpu_memory_used_bytes", help), bytes as f64)?;
    }
    Ok(registry)
}
