//! A request's id, its line in the log, and its count in the metrics.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::api::error::Failure;
use crate::logging::REQUEST_LOG;
use crate::server::meter::Meter;
use crate::server::metrics::ModelMetrics;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const CACHE: HeaderName = HeaderName::from_static("x-cache");

/// nginx's status for a request whose client left before its end.
const CLIENT_LEFT: u16 = 499;

/// Is written when the last part of the answer lets go of it. It takes nothing from the path, the
/// query or the body, any of which could hold a Prompt or a key.
pub struct RequestLog {
    pub arrived: Instant,
    pub id: String,
    traceparent: Option<String>,
    method: Method,
    route: Option<MatchedPath>,
    /// If its route runs a Model, where it is counted unless it gets as far as choosing one.
    metrics: Option<Arc<ModelMetrics>>,
    pub model: OnceLock<Arc<ModelMetrics>>,
    pub tenant: OnceLock<Arc<str>>,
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
        tracing::info!(
            target: REQUEST_LOG,
            request_id = self.id,
            traceparent = self.traceparent,
            method = format!("{:.16}", self.method.as_str()),
            route = self.route.as_ref().map(MatchedPath::as_str),
            status = status.as_u16(),
            error = failure.map(|failure| failure.code),
            duration_ms = took.as_micros() as f64 / 1000.0,
            tenant = self.tenant.get().map(|name| &**name),
            model = self.model.get().map(|model| &model.name),
            tokens_in = tokens.map(|[tokens, _]| tokens),
            tokens_out = tokens.map(|[_, tokens]| tokens),
            cache = self.cache.get(),
            "request"
        );
    }
}

/// Gives each request its [`RequestLog`]. Those to the `counted` routes count in the `metrics`.
pub async fn track(
    State((metrics, counted)): State<(Arc<ModelMetrics>, &'static [&'static str])>,
    mut request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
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
    let log = Arc::new(RequestLog {
        arrived: Instant::now(),
        id: id.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>())),
        traceparent,
        method,
        route: route.cloned(),
        metrics: counts.then_some(metrics),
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
