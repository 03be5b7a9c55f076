//! Gives each request its [`RequestContext`], and finishes that context with the answer.

use std::sync::Arc;
use std::time::Instant;

use axum::body::HttpBody;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;

use crate::api::error::ApiError;
use crate::server::context::RequestContext;
use crate::server::metrics::ModelMetrics;
use crate::server::traces::Traces;
use crate::server::traces::request::{RequestSpan, parent, trace_id};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const CACHE: HeaderName = HeaderName::from_static("x-cache");
/// TypeSafe's SDK sends this header, and has its own name for the request's id.
pub const TYPESAFE_SDK: &str = "x-typesafe-sdk";
const TYPESAFE_ID: HeaderName = HeaderName::from_static("x-typesafe-request-id");

/// The routes of probes and scrapers, which get no span.
const UNTRACED: [&str; 3] = ["/health", "/livez", "/metrics"];

pub struct Tracker {
    /// The first Model's metrics, which count a request that ends before it has chosen a Model.
    pub metrics: Arc<ModelMetrics>,
    /// For a route that runs a Model, OpenTelemetry's name for what the route does.
    pub operation_of: fn(&str) -> Option<&'static str>,
    pub traces: Option<Traces>,
    /// `http` or `https`.
    pub scheme: &'static str,
}

pub async fn track(
    State(tracker): State<Arc<Tracker>>,
    mut request: Request,
    next: Next,
) -> Response {
    let context = Arc::new(tracker.context_of(&request));
    request.extensions_mut().insert(Arc::clone(&context));
    let is_typesafe = request.headers().contains_key(TYPESAFE_SDK);
    let mut response = next.run(request).await;
    // Only a stream has no known size, and a stream finishes the context at its own end.
    if response.size_hint().exact().is_some() {
        let failure = response.extensions().get().map(ApiError::failure);
        context.finish(failure.map_or(Ok(response.status()), Err)).await;
    }
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(&context.id).map(|id| (REQUEST_ID, id)));
    if is_typesafe {
        headers.extend(HeaderValue::from_str(&context.id).map(|id| (TYPESAFE_ID, id)));
    }
    headers.extend(context.record().cache.map(|result| (CACHE, HeaderValue::from_static(result))));
    response
}

impl Tracker {
    fn context_of(&self, request: &Request) -> RequestContext {
        let (method, route) = (request.method(), request.extensions().get::<MatchedPath>());
        let header = |name: &str, allowed: fn(&u8) -> bool| {
            let text = request.headers().get(name)?.to_str().ok()?;
            ((1..=128).contains(&text.len()) && text.as_bytes().iter().all(allowed))
                .then(|| text.to_owned())
        };
        let id = header(REQUEST_ID.as_str(), u8::is_ascii_graphic)
            .unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
        let (path, parent) = (route.map(MatchedPath::as_str), parent(request.headers()));
        let operation = path.and_then(self.operation_of);
        let traced = self.traces.as_ref().zip(path.filter(|path| !UNTRACED.contains(path)));
        let span = traced.map(|(traces, path)| {
            RequestSpan::start(&traces.tracer, &parent, self.scheme, method, path, operation, &id)
        });
        let is_counted = method == Method::POST && operation.is_some();
        RequestContext {
            arrived: Instant::now(),
            id,
            traceparent: header("traceparent", |&byte| byte.is_ascii_hexdigit() || byte == b'-'),
            trace_id: trace_id(span.as_ref().map_or(&parent, |span| &span.context)),
            span,
            method: method.clone(),
            route: route.cloned(),
            default_metrics: is_counted.then(|| Arc::clone(&self.metrics)),
            record: Default::default(),
        }
    }
}
