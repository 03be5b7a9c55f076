//! `GET /metrics`. No label takes its value from a request.

use std::{
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, TEXT_FORMAT, TextEncoder, core::Collector,
};
use vllm_inferencer::{Engine, InferenceError, Occupancy};

use super::{error::ApiError, state::Shared};

/// From a step on a GPU to the longest wait in the queue.
const SECONDS: [f64; 17] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    60.0, 120.0,
];

static MODEL: OnceLock<String> = OnceLock::new();

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    Metrics::new(MODEL.get().map_or("", String::as_str))
        .expect("the names of the metrics are valid")
});

/// Sets the `model` label. It must come before the first use of [`METRICS`].
pub fn name_model(name: &str) {
    MODEL.get_or_init(|| name.to_owned());
}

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
    fn new(model: &str) -> prometheus::Result<Self> {
        let registry = Registry::new();
        let of_model = |name, help| Opts::new(name, help).const_label("model", model);
        let family = |name, help, labels: &[&str]| {
            listed(&registry, IntCounterVec::new(of_model(name, help), labels))
        };
        let counter = |name, help| listed(&registry, IntCounter::new(name, help));
        let flag = |name, help| listed(&registry, IntGauge::new(name, help));
        let durations = of_model(
            "inference_duration_seconds",
            "Time in the queue, to the first Token, between Tokens, and in total.",
        );
        let durations = listed(
            &registry,
            HistogramVec::new(
                HistogramOpts::from(durations).buckets(SECONDS.into()),
                &["operation"],
            ),
        )?;
        let metrics = Self {
            requests: family(
                "inference_requests_total",
                "Requests to generate, by HTTP status. 499 means that the client left.",
                &["status"],
            )?,
            tokens: family(
                "inference_tokens_total",
                "Prompt Tokens in and generated Tokens out.",
                &["tenant", "direction"],
            )?,
            lookups: family(
                "response_cache_lookups_total",
                "Requests looked up in the response cache.",
                &["result"],
            )?,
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
    let usage = Opts::new(
        "vllm:kv_cache_usage_perc",
        "The share of the KV pool that running sequences hold, from 0 to 1.",
    );
    show(usage, blocks_used as f64 / blocks as f64)?;
    let pool = Opts::new("vllm:cache_config_info", "The size of the KV pool, on any device.");
    show(
        pool.const_label("block_size", block_size.to_string())
            .const_label("num_gpu_blocks", blocks.to_string()),
        1.0,
    )?;
    if let Some(bytes) = engine.gpu_memory_used() {
        show(
            Opts::new("gpu_memory_used_bytes", "Memory in use on the GPU, by any process."),
            bytes as f64,
        )?;
    }
    Ok(registry)
}

/// Prometheus metrics.
#[utoipa::path(get, path = "/metrics", security(()), responses(
    (status = OK, description = "In the text format", content_type = "text/plain", body = String),
))]
pub async fn metrics(state: Shared) -> Result<impl IntoResponse, ApiError> {
    let failed = |error: prometheus::Error| InferenceError::HttpError(error.to_string());
    let mut families = METRICS.registry.gather();
    if let Some(engine) = state.engine() {
        families.extend(gauges(engine).map_err(failed)?.gather());
    }
    let text = TextEncoder::new().encode_to_string(&families).map_err(failed)?;
    Ok(([(CONTENT_TYPE, format!("{TEXT_FORMAT}; charset=utf-8"))], text))
}
