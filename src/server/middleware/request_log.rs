//! A request's id, its line in the log, its span, and its count in the metrics.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use vllm_inferencer::Tenant;

use crate::api::error::Failure;
use crate::logging::REQUEST_LOG;
use crate::server::meter::Meter;
use crate::server::metrics::ModelMetrics;
use crate::server::traces::Traces;
use crate::server::traces::request::{RequestSpan, Summary, parent, trace_id};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const CACHE: HeaderName = HeaderName::from_static("x-cache");

/// What probes and scrapers ask, which gets no span.
const UNTRACED: [&str; 3] = ["/health", "/livez", "/metrics"];

/// nginx's status for a request whose client left before its end.
const CLIENT_LEFT: u16 = 499;

/// Is written when the last part of the answer lets go of it. It takes nothing from the path, the
/// query or the body, any of which could hold a Prompt or a key.
pub struct RequestLog {
    pub arrived: Instant,
    pub id: String,
    traceparent: Option<String>,
    trace_id: Option<String>,
    pub span: Option<RequestSpan>,
    method: Method,
    route: Option<MatchedPath>,
    /// If its route runs a Model, where it is counted unless it gets as far as choosing one.
    metrics: Option<Arc<ModelMetrics>>,
    pub model: OnceLock<Arc<ModelMetrics>>,
    pub tenant: OnceLock<Tenant>,
    pub meter: OnceLock<Arc<Meter>>,
    /// `hit` or `miss`, if it was looked up in the response cache.
    pub cache: OnceLock<&'static str>,
    /// Whether its Generations have yet to end.
    pub generating: AtomicBool,
    /// What went wrong, even if a stream had begun with 200.
    pub failure: OnceLock<Failure>,
    status: OnceLock<StatusCode>,
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let (took, failure) = (self.arrived.elapsed(), self.failure.get());
        let answered = self.status.get().copied().filter(|_| !self.generating.load(Relaxed));
        let status = failure.map(|failure| failure.status).or(answered);
        let status =
            status.unwrap_or_else(|| StatusCode::from_u16(CLIENT_LEFT).unwrap_or_default());
        if let Some(metrics) = &self.metrics {
            self.model.get().unwrap_or(metrics).count_request(status, took);
        }
        let tokens = self.meter.get().map(|meter| meter.tokens());
        let (tenant, model) =
            (self.tenant.get().map(Tenant::name), self.model.get().map(|model| &*model.name));
        let error = failure.map(|failure| failure.code);
        if let Some(span) = &self.span {
            let history = self
                .meter
                .get()
                .map(|meter| std::mem::take(&mut *meter.history()))
                .unwrap_or_default();
            span.end(Summary {
                status,
                error,
                tenant,
                model,
                tokens,
                finish_reasons: history.finish_reasons,
                marks: history.marks,
            });
        }
        tracing::info!(
            target: REQUEST_LOG,
            request_id = self.id,
            traceparent = self.traceparent,
            trace_id = self.trace_id,
            method = format!("{:.16}", self.method.as_str()),
            route = self.route.as_ref().map(MatchedPath::as_str),
            status = status.as_u16(),
            error,
            duration_ms = took.as_micros() as f64 / 1000.0,
            tenant,
            model,
            tokens_in = tokens.map(|[tokens, _]| tokens),
            tokens_out = tokens.map(|[_, tokens]| tokens),
            cache = self.cache.get(),
            "request"
        );
    }
}

pub struct Tracker {
    /// Where requests to the `counted` routes count until they have a Model.
    pub metrics: Arc<ModelMetrics>,
    pub counted: &'static [&'static str],
    pub traces: Option<Traces>,
}

/// Gives each request its [`RequestLog`].
pub async fn track(
    State(tracker): State<Arc<Tracker>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (Tracker { metrics, counted, traces }, headers) = (&*tracker, request.headers());
    let header = |name: &str, allowed: fn(&u8) -> bool| {
        let text = headers.get(name)?.to_str().ok()?;
        ((1..=128).contains(&text.len()) && text.as_bytes().iter().all(allowed))
            .then(|| text.to_owned())
    };
    let id = header(REQUEST_ID.as_str(), u8::is_ascii_graphic);
    let traceparent = header("traceparent", |&byte| byte.is_ascii_hexdigit() || byte == b'-');
    let (method, route) = (request.method().clone(), request.extensions().get::<MatchedPath>());
    let counts =
        method == Method::POST && route.is_some_and(|route| counted.contains(&route.as_str()));
    let (id, parent) =
        (id.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>())), parent(headers));
    let traced = traces
        .as_ref()
        .zip(route.map(MatchedPath::as_str).filter(|route| !UNTRACED.contains(route)));
    let span = traced
        .map(|(traces, route)| RequestSpan::start(&traces.tracer, &parent, &method, route, &id));
    let log = Arc::new(RequestLog {
        arrived: Instant::now(),
        id,
        traceparent,
        trace_id: trace_id(span.as_ref().map_or(&parent, RequestSpan::context)),
        span,
        method,
        route: route.cloned(),
        metrics: counts.then(|| Arc::clone(metrics)),
        model: OnceLock::new(),
        tenant: OnceLock::new(),
        meter: OnceLock::new(),
        cache: OnceLock::new(),
        generating: AtomicBool::new(false),
        failure: OnceLock::new(),
        status: OnceLock::new(),
    });
    request.extensions_mut().insert(Arc::clone(&log));
    let mut response = next.run(request).await;
    let _ = log.status.set(response.status());
    if let Some(&failure) = response.extensions().get() {
        let _ = log.failure.set(failure);
    }
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(&log.id).map(|id| (REQUEST_ID, id)));
    headers.extend(log.cache.get().map(|result| (CACHE, HeaderValue::from_static(result))));
    response
}
