//! One request's span, with the names of OpenTelemetry's conventions. No text of the request gets into it.

use std::collections::HashMap;
use std::time::{Instant, SystemTime};

use axum::http::{HeaderMap, Method, StatusCode};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Array, Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;

use crate::api::json::Rest;
use crate::server::meter::{Phases, Tally};

/// Fields of a body, each with its name below `gen_ai.request`. A later field wins.
const COUNTS: [(&str, &str); 6] = [
    ("max_tokens", "max_tokens"),
    ("max_completion_tokens", "max_tokens"),
    ("max_output_tokens", "max_tokens"),
    ("n", "choice.count"),
    ("seed", "seed"),
    ("top_k", "top_k"),
];
const SHARES: [&str; 4] = ["temperature", "top_p", "frequency_penalty", "presence_penalty"];

/// W3C Trace Context asks for at least this much of `tracestate`.
const LONGEST_HEADER: usize = 512;

pub struct RequestSpan {
    tracer: SdkTracer,
    pub context: Context,
    /// When the span began, by the monotonic clock and by the wall clock.
    start: (Instant, SystemTime),
    /// `None` unless the route runs a Model.
    operation: Option<&'static str>,
}

/// How a request ended.
pub struct Summary<'a> {
    pub status: StatusCode,
    pub error: Option<&'static str>,
    pub tenant: Option<&'a str>,
    pub model: Option<&'a str>,
    /// `None` unless the request reserved Tokens.
    pub tally: Option<Tally>,
}

/// The caller's span, as its `traceparent` names it.
pub fn parent(headers: &HeaderMap) -> Context {
    let header = |name: &str| {
        let text = headers.get(name)?.to_str().ok().filter(|text| text.len() <= LONGEST_HEADER)?;
        Some((name.to_owned(), text.to_owned()))
    };
    let carrier: HashMap<_, _> =
        ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier)
}

pub fn trace_id(context: &Context) -> Option<String> {
    Some(context.span().span_context())
        .filter(|span| span.is_valid())
        .map(|span| span.trace_id().to_string())
}

/// An attribute for each text that is present.
fn text_attributes<const N: usize>(texts: [(&'static str, Option<&str>); N]) -> Vec<KeyValue> {
    let attribute = |(name, text): (_, Option<&str>)| Some(KeyValue::new(name, text?.to_owned()));
    texts.into_iter().filter_map(attribute).collect()
}

impl RequestSpan {
    pub fn start(
        tracer: &SdkTracer,
        parent: &Context,
        scheme: &str,
        method: &Method,
        route: &str,
        operation: Option<&'static str>,
        id: &str,
    ) -> Self {
        let method = if [Method::GET, Method::POST, Method::DELETE].contains(method) {
            method.as_str()
        } else {
            "_OTHER"
        };
        let attributes = text_attributes([
            ("http.request.method", Some(method)),
            ("http.route", Some(route)),
            ("url.scheme", Some(scheme)),
            ("vllm_inferencer.request_id", Some(id)),
            ("gen_ai.operation.name", operation),
            ("gen_ai.provider.name", operation.map(|_| env!("CARGO_PKG_NAME"))),
        ]);
        let start = (Instant::now(), SystemTime::now());
        let span = tracer
            .span_builder(format!("{method} {route}"))
            .with_kind(SpanKind::Server)
            .with_start_time(start.1)
            .with_attributes(attributes);
        Self {
            context: parent.with_span(span.start_with_context(tracer, parent)),
            tracer: tracer.clone(),
            start,
            operation,
        }
    }

    /// Records the body's numeric settings, and no text.
    pub fn note_settings(&self, body: &Rest) {
        let count = |(field, name)| Some((name, Value::from(body.get(field)?.as_i64()?)));
        let share = |name| Some((name, Value::from(body.get(name)?.as_f64()?)));
        let counts = COUNTS.into_iter().filter_map(count);
        let settings: HashMap<_, _> = counts.chain(SHARES.into_iter().filter_map(share)).collect();
        let attribute = |(name, value)| KeyValue::new(format!("gen_ai.request.{name}"), value);
        self.context.span().set_attributes(settings.into_iter().map(attribute));
    }

    pub fn end(&self, Summary { status, error, tenant, model, tally }: Summary) {
        let (span, end) = (self.context.span(), Instant::now());
        span.set_attributes(text_attributes([
            ("error.type", error),
            ("vllm_inferencer.tenant", tenant),
            ("gen_ai.request.model", model),
            ("gen_ai.response.model", model),
        ]));
        span.set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
        if let Some(Tally { usage, .. }) = &tally {
            span.set_attribute(KeyValue::new("gen_ai.usage.input_tokens", usage.input as i64));
            span.set_attribute(KeyValue::new("gen_ai.usage.output_tokens", usage.output as i64));
        }
        let Tally { phases, finish_reasons, .. } = tally.unwrap_or_default();
        if !finish_reasons.is_empty() {
            let reasons = Array::String(finish_reasons.into_iter().map(Into::into).collect());
            span.set_attribute(KeyValue::new(
                "gen_ai.response.finish_reasons",
                Value::Array(reasons),
            ));
        }
        if let Some((operation, model)) = self.operation.zip(model) {
            span.update_name(format!("{operation} {model}"));
        }
        if status.is_server_error() {
            span.set_status(Status::error(error.unwrap_or_default()));
        }

        let time =
            |instant: Instant| self.start.1 + instant.saturating_duration_since(self.start.0);
        let mut from = Some(self.start.0);
        let ends = phases.map(|Phases { started, first_token, last_token }| {
            [("queue", started), ("prefill", first_token), ("decode", last_token)]
        });
        for (name, until) in ends.into_iter().flatten() {
            let Some(from) = std::mem::replace(&mut from, until) else { break };
            let phase = self.tracer.span_builder(name).with_start_time(time(from));
            phase
                .start_with_context(&self.tracer, &self.context)
                .end_with_timestamp(time(until.unwrap_or(end)));
        }
        span.end_with_timestamp(time(end));
    }
}
