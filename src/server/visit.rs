//! One request from its first byte to its last: its id, what it holds of a quota, and its log line.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use axum::{
    extract::{MatchedPath, Request},
    http::{HeaderName, HeaderValue, Method, StatusCode},
    middleware::Next,
    response::Response,
};
use tokio::task::JoinHandle;

use super::{error::Failure, meter::Meter, metrics::METRICS, quota::Hold, routes::GENERATING};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const CACHE: HeaderName = HeaderName::from_static("x-cache");

/// The `tracing` target of the line for each request.
pub const REQUEST_LOG: &str = "request";

/// nginx's status for a request whose client left before its end.
const CLIENT_LEFT: u16 = 499;

/// Is counted and logged when the last part of the answer lets go of it. It takes nothing from the
/// path, the query or the body, any of which could hold a Prompt or a key.
pub struct Visit {
    pub arrived: Instant,
    id: String,
    traceparent: Option<String>,
    method: Method,
    route: Option<MatchedPath>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
pub struct Notes {
    pub tenant: Option<Arc<str>>,
    pub meter: Option<Arc<Meter>>,
    /// `hit` or `miss`, if it was looked up in the response cache.
    pub cache: Option<&'static str>,
    /// Whether its Generations have yet to end.
    pub generating: bool,
    /// What went wrong, even if a stream had begun with 200.
    pub failure: Option<Failure>,
    /// One of the tenant's concurrent requests.
    pub slot: Option<Hold>,
    /// One of its requests in this minute.
    pub turn: Option<Hold>,
    pub budget: Option<Hold>,
    status: Option<StatusCode>,
}

impl Notes {
    fn tokens(&self) -> Option<[u64; 2]> {
        self.meter.as_ref().map(|meter| meter.tokens())
    }

    fn settle(&mut self) -> [Option<JoinHandle<()>>; 3] {
        let tokens = self.tokens().iter().flatten().sum();
        let put_off =
            self.failure.is_some_and(|failure| matches!(failure.status.as_u16(), 429 | 503));
        [
            (self.slot.take(), 0),
            (self.turn.take(), u64::from(!put_off)),
            (self.budget.take(), tokens),
        ]
        .map(|(hold, used)| hold?.settle(used))
    }
}

impl Visit {
    fn new(request: &Request) -> Self {
        let header = |name: &str, allowed: fn(&u8) -> bool| {
            let text = request.headers().get(name)?.to_str().ok()?;
            ((1..=128).contains(&text.len()) && text.as_bytes().iter().all(allowed))
                .then(|| text.to_owned())
        };
        Self {
            arrived: Instant::now(),
            id: header(REQUEST_ID.as_str(), u8::is_ascii_graphic)
                .unwrap_or_else(|| format!("{:032x}", rand::random::<u128>())),
            traceparent: header("traceparent", |&byte| byte.is_ascii_hexdigit() || byte == b'-'),
            method: request.method().clone(),
            route: request.extensions().get().cloned(),
            notes: Mutex::default(),
        }
    }

    pub fn note(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives back what it holds. It comes before the last of the answer, so that a client's next
    /// request finds that free on any replica.
    pub async fn settle(&self) {
        let shared = self.note().settle();
        futures::future::join_all(shared.into_iter().flatten()).await;
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let (mut notes, took) = (self.note(), self.arrived.elapsed());
        notes.settle();
        let answered = notes.status.filter(|_| !notes.generating);
        let status = notes.failure.map(|failure| failure.status).or(answered);
        let status =
            status.unwrap_or_else(|| StatusCode::from_u16(CLIENT_LEFT).unwrap_or_default());
        let route = self.route.as_ref().map(MatchedPath::as_str);
        if self.method == Method::POST && route.is_some_and(|route| GENERATING.contains(&route)) {
            METRICS.count_request(status, took);
        }
        tracing::info!(
            target: REQUEST_LOG,
            request_id = self.id,
            traceparent = self.traceparent,
            method = format!("{:.16}", self.method.as_str()),
            route,
            status = status.as_u16(),
            error = notes.failure.map(|failure| failure.code),
            duration_ms = took.as_micros() as f64 / 1000.0,
            tenant = notes.tenant.as_deref(),
            tokens_in = notes.tokens().map(|[tokens, _]| tokens),
            tokens_out = notes.tokens().map(|[_, tokens]| tokens),
            cache = notes.cache,
            "request"
        );
    }
}

/// Gives each request its [`Visit`].
pub async fn track(mut request: Request, next: Next) -> Response {
    let visit = Arc::new(Visit::new(&request));
    request.extensions_mut().insert(Arc::clone(&visit));
    let mut response = next.run(request).await;
    let (streaming, cache) = {
        let mut notes = visit.note();
        notes.status = Some(response.status());
        notes.failure = notes.failure.or(response.extensions().get().copied());
        (notes.generating && notes.failure.is_none(), notes.cache)
    };
    if !streaming {
        visit.settle().await;
    }
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(&visit.id).map(|id| (REQUEST_ID, id)));
    headers.extend(cache.map(|result| (CACHE, HeaderValue::from_static(result))));
    response
}
