//! A `POST` up to where it starts: admitted, read, parsed and validated.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError, MemoryHold, ModelKind, Prepared};

use crate::api::error::ApiError;
use crate::api::json;
use crate::server::blocking::off_thread;
use crate::server::encoding::EncodingTurn;
use crate::server::http::body;
use crate::server::metrics::ModelMetrics;
use crate::server::middleware::request_log::RequestLog;
use crate::server::registry::ServedModel;
use crate::server::response_cache::{Key, ResponseCache};
use crate::server::state::{Accepted, AppState};
use crate::server::tenants::quota::QuotaGuard;
use crate::server::tenants::scope::User;

/// A request that is within its tenant's limits on requests, and whose body has arrived.
pub struct AdmittedRequest {
    pub(super) state: Arc<AppState>,
    pub(super) quota: Arc<QuotaGuard>,
    pub(super) log: Arc<RequestLog>,
    pub memory: Arc<MemoryHold>,
    body: Vec<u8>,
    /// From parsing to the end of encoding.
    turn: Option<EncodingTurn>,
    _accepted: Accepted,
}

pub struct Validated {
    pub prepared: Prepared,
    /// If its answer may be kept.
    pub(super) cache_key: Option<Key>,
    pub(super) metrics: Arc<ModelMetrics>,
}

impl FromRequest<Arc<AppState>> for AdmittedRequest {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let quota: Option<Arc<QuotaGuard>> = head.extensions.remove();
        let ((quota, log), memory): (_, Arc<MemoryHold>) = quota
            .zip(head.extensions.remove())
            .zip(head.extensions.remove())
            .ok_or_else(|| InferenceError::HttpError("a route lacks its guard".into()))?;
        let admit = async {
            let accepted = state.accept()?;
            quota.enter().await.map(|()| accepted)
        };
        let _accepted = match admit.await {
            Ok(accepted) => accepted,
            Err(refusal) => return Err(body::refuse(body, state.client_timeout, refusal).await),
        };
        let body = body::read(body, state.client_timeout, &memory).await?;
        Ok(Self { state: Arc::clone(state), quota, log, memory, body, turn: None, _accepted })
    }
}

impl AdmittedRequest {
    /// Its id in the log.
    pub fn id(&self) -> &str {
        &self.log.id
    }

    /// Waits for what must come before it can start, as long as `--queue-timeout` allows.
    async fn in_time<T>(&self, wait: impl Future<Output = T>) -> Result<T, InferenceError> {
        let limit = self.state.queue_timeout.unwrap_or(Duration::MAX);
        tokio::time::timeout(limit.saturating_sub(self.log.arrived.elapsed()), wait).await.map_err(|_| {
            let seconds = limit.as_secs_f64();
            InferenceError::Overloaded(format!("the request waited {seconds} s without starting (--queue-timeout): try again shortly"))
        })
    }

    /// Also counts the request as its `user`'s.
    pub async fn parse<B: DeserializeOwned + ToSchema + Send + 'static>(
        &mut self,
    ) -> Result<B, ApiError> {
        let turn = self
            .in_time(self.state.encoding.turn(self.quota.tenant(), self.body.len()))
            .await?
            .ok();
        let (body, log) = (std::mem::take(&mut self.body), Arc::clone(&self.log));
        let parse = move || {
            let mut fields = json::object(&body)?;
            log.span.iter().for_each(|span| span.note_settings(&fields));
            // The second is OpenAI's newer name for it.
            let user = ["user", "safety_identifier"]
                .map(|name| fields.shift_remove(name))
                .iter()
                .flatten()
                .find_map(User::named);
            json::typed(fields).map(|parsed| (parsed, user))
        };
        let (outcome, turn) = off_thread(move || (parse(), turn)).await?;
        let (parsed, user) = outcome?;
        self.turn = turn;
        self.quota.enter_as(user).await?;
        Ok(parsed)
    }

    /// As [`ModelRegistry::choose`](crate::server::registry::ModelRegistry::choose). The request counts as that Model's.
    pub fn choose(
        &self,
        name: Option<&str>,
        kind: ModelKind,
    ) -> Result<Arc<ServedModel>, ApiError> {
        let model = self.state.models.choose(name, kind)?;
        let _ = self.log.model.set(Arc::clone(&model.metrics));
        Ok(Arc::clone(model))
    }

    /// Does the `work` that uses up the parsed body, off the HTTP threads.
    pub async fn encode<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = self.turn.take();
        off_thread(move || (work(), turn).0).await?
    }

    /// Makes what `prepare` gives the tenant's own, in the prefix cache and the response cache.
    pub async fn validate(
        &mut self,
        model: &ServedModel,
        prepare: impl FnOnce(&Engine) -> Result<Prepared, ApiError> + Send + 'static,
    ) -> Result<Validated, ApiError> {
        let (tenant, fingerprint, arrived) =
            (self.quota.tenant().clone(), model.loaded()?.cache_fingerprint, self.log.arrived);
        let (engine, metrics) = (model.engine()?.for_tenant(&tenant), Arc::clone(&model.metrics));
        let validate = move || {
            let prepared = prepare(&engine)?.private_to(tenant.name()).arrived_at(arrived);
            let cache_key = fingerprint.and_then(|model| ResponseCache::key(&model, &prepared));
            Ok(Validated { prepared, cache_key, metrics })
        };
        let validated = self.encode(validate).await?;
        self.memory.grow(validated.prepared.bytes())?;
        self.in_time(validated.prepared.compiled()).await??;
        Ok(validated)
    }
}
