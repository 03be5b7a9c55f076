//! One request's context: its id, its caller, what it has used, and how it ended.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::MatchedPath;
use axum::http::{Method, StatusCode};
use vllm_inferencer::{InferenceError, MemoryHold};

use super::meter::Meter;
use super::metrics::ModelMetrics;
use super::tenants::quota::QuotaGuard;
use super::traces::request::{RequestSpan, Summary};
use crate::api::error::Failure;
use crate::logging::REQUEST_LOG;

/// nginx's status for a request whose client left before its end.
const CLIENT_LEFT: u16 = 499;

/// Dropping the context writes the request's log line, span and metrics. None of those has any text from the
/// path, the query or the body, which could hold a Prompt or a key.
pub struct RequestContext {
    pub arrived: Instant,
    pub id: String,
    pub traceparent: Option<String>,
    pub trace_id: Option<String>,
    pub span: Option<RequestSpan>,
    pub method: Method,
    pub route: Option<MatchedPath>,
    /// The metrics that count a request that ends before choosing a Model. `None` if the route runs no Model.
    pub default_metrics: Option<Arc<ModelMetrics>>,
    pub record: Mutex<Record>,
}

/// The facts that later steps of the request fill in.
#[derive(Default)]
pub struct Record {
    pub caller: Option<Caller>,
    pub model: Option<Arc<ModelMetrics>>,
    pub meter: Option<Arc<Meter>>,
    /// `hit` or `miss`, if the request was looked up in the response cache.
    pub cache: Option<&'static str>,
    status: Option<StatusCode>,
    error_code: Option<&'static str>,
}

/// What an authenticated request holds of its tenant's limits.
#[derive(Clone)]
pub struct Caller {
    pub quota: Arc<QuotaGuard>,
    pub memory: Arc<MemoryHold>,
}

/// The error of a route that was set up without its middleware.
pub fn unguarded() -> InferenceError {
    InferenceError::HttpError("a route lacks its guard".into())
}

impl Record {
    fn tokens_used(&self) -> usize {
        self.meter.as_ref().map_or(0, |meter| meter.tally().usage.total())
    }
}

impl RequestContext {
    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails on a route that needs no key.
    pub fn caller(&self) -> Result<Caller, InferenceError> {
        self.record().caller.clone().ok_or_else(unguarded)
    }

    /// Notes how the request ended, and settles its quota. Await this before the answer's last bytes are
    /// sent, so that the client's next request finds the quota free on any replica.
    pub async fn finish(&self, outcome: Result<StatusCode, Failure>) {
        let status = outcome.unwrap_or_else(|failure| failure.status);
        let (caller, used) = {
            let mut record = self.record();
            record.status = Some(status);
            record.error_code = outcome.err().map(|failure| failure.code);
            (record.caller.clone(), record.tokens_used())
        };
        if let Some(caller) = caller {
            caller.quota.settle(used, status).await;
        }
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        let (took, record) = (self.arrived.elapsed(), std::mem::take(&mut *self.record()));
        let Record { caller, model, meter, cache, status, error_code: error } = &record;
        // A request whose client left was never finished.
        caller.iter().for_each(|caller| _ = caller.quota.release(record.tokens_used()));
        let status =
            status.unwrap_or_else(|| StatusCode::from_u16(CLIENT_LEFT).unwrap_or_default());
        if let Some(default) = &self.default_metrics {
            model.as_ref().unwrap_or(default).count_request(status, took);
        }
        let tally = meter.as_ref().map(|meter| meter.tally().clone());
        let usage = tally.as_ref().map(|tally| tally.usage);
        let tenant = caller.as_ref().map(|caller| caller.quota.tenant().name());
        let model = model.as_ref().map(|model| &*model.name);
        if let Some(span) = &self.span {
            span.end(Summary { status, error: *error, tenant, model, tally });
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
            tokens_in = usage.map(|usage| usage.input),
            tokens_out = usage.map(|usage| usage.output),
            cache,
            "request"
        );
    }
}
