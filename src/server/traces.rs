//! OpenTelemetry traces over OTLP, configured by the standard `OTEL_` variables.

pub mod request;

use std::env;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry::{InstrumentationScope, Key};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};

/// How long shutdown waits for the remaining spans to be exported.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// A background thread exports the spans. Spans are dropped while its queue is full.
#[derive(Clone)]
pub struct Traces {
    provider: SdkTracerProvider,
    pub tracer: SdkTracer,
}

fn variable(name: &str) -> Option<String> {
    env::var(name)
        .ok()
        .map(|value| value.trim().to_ascii_lowercase())
        .filter(|value| !value.is_empty())
}

fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

impl Traces {
    /// A cluster may set these variables for all its programs, so an unsupported setting only disables traces.
    pub fn from_environment() -> Option<Self> {
        let is_wanted = match variable("OTEL_TRACES_EXPORTER") {
            Some(names) => names.split(',').any(|name| name.trim() == "otlp"),
            None => otlp_variable("ENDPOINT").is_some(),
        };
        let is_on = is_wanted && variable("OTEL_SDK_DISABLED").is_none_or(|value| value != "true");
        is_on
            .then(Self::start)?
            .inspect_err(|cause| tracing::warn!("no traces are sent: {cause}"))
            .ok()
    }

    fn start() -> Result<Self, String> {
        if otlp_variable("PROTOCOL").is_some_and(|protocol| protocol != "http/protobuf") {
            return Err("set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf, which collectors take on port 4318".into());
        }
        // The crate's error may quote an address, with its password.
        let unusable = |_| "check the OTEL_EXPORTER_OTLP_ variables: the endpoint must be a URL, and compression gzip or none";
        let exporter =
            opentelemetry_otlp::SpanExporter::builder().with_http().build().map_err(unusable)?;
        let named = Resource::builder()
            .build()
            .get(&Key::from("service.name"))
            .filter(|name| !name.as_str().starts_with("unknown_service"));
        let resource = Resource::builder()
            .with_service_name(named.unwrap_or(env!("CARGO_PKG_NAME").into()))
            .build();
        let provider = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_batch_exporter(Watched { exporter, is_failing: false.into() })
            .build();
        let scope = InstrumentationScope::builder(env!("CARGO_PKG_NAME"))
            .with_version(env!("CARGO_PKG_VERSION"));
        Ok(Self { tracer: provider.tracer_with_scope(scope.build()), provider })
    }

    /// Exports the remaining spans and shuts the exporter down.
    pub fn flush(&self) {
        let _ = self.provider.shutdown_with_timeout(LAST_WAIT);
    }
}

/// An exporter that warns once for each outage of the collector.
#[derive(Debug)]
struct Watched {
    exporter: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Watched {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.exporter.export(batch).await;
        if !self.is_failing.swap(outcome.is_err(), Relaxed) && outcome.is_err() {
            tracing::warn!(
                "the collector does not take our spans, so they are dropped: check the collector and OTEL_EXPORTER_OTLP_ENDPOINT"
            );
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
