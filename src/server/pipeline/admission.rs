//! A `POST` up to where it starts: admitted, read, parsed and validated.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError, ModelKind, Prepared};

use crate::api::error::ApiError;
use crate::api::json;
use crate::server::blocking::off_thread;
use crate::server::http::body::{self, Buffered};
use crate::server::metrics::ModelMetrics;
use crate::server::middleware::request_log::RequestLog;
use crate::server::registry::ServedModel;
use crate::server::response_cache::{Key, ResponseCache};
use crate::server::state::{Accepted, AppState};
use crate::server::tenants::quota::QuotaGuard;

/// A request that is within its tenant's limits on requests, and whose body has arrived.
pub struct AdmittedRequest {
    pub(super) state: Arc<AppState>,
    pub(super) quota: Arc<QuotaGuard>,
    pub(super) log: Arc<RequestLog>,
    body: Buffered,
    /// Of [`AppState::parsed`].
    permit: Option<OwnedSemaphorePermit>,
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
        let (quota, log) = quota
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
        let body = body::read(body, state.client_timeout).await?;
        Ok(Self { state: Arc::clone(state), quota, log, body, permit: None, _accepted })
    }
}

impl AdmittedRequest {
    /// Its id in the log.
    pub fn id(&self) -> &str {
        &self.log.id
    }

    pub async fn parse<B: DeserializeOwned + ToSchema + Send + 'static>(
        &mut self,
    ) -> Result<B, ApiError> {
        let permit = Arc::clone(&self.state.parsed).acquire_owned().await.ok();
        let body = std::mem::take(&mut self.body);
        let (parsed, permit) = off_thread(move || (json::read(body.bytes()), permit)).await?;
        self.permit = permit;
        Ok(parsed?)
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
        let permit = self.permit.take();
        off_thread(move || (work(), permit).0).await?
    }

    /// Makes what `prepare` gives the tenant's own, in the prefix cache and the response cache.
    pub async fn validate(
        &mut self,
        model: &ServedModel,
        prepare: impl FnOnce(&Engine) -> Result<Prepared, ApiError> + Send + 'static,
    ) -> Result<Validated, ApiError> {
        let (owner, fingerprint) =
            (self.quota.tenant.name.clone(), model.loaded()?.cache_fingerprint);
        let (engine, metrics) = (model.engine()?.clone(), Arc::clone(&model.metrics));
        let validate = move || {
            let prepared = prepare(&engine)?.private_to(&owner);
            let cache_key = fingerprint.and_then(|model| ResponseCache::key(&model, &prepared));
            Ok(Validated { prepared, cache_key, metrics })
        };
        let validated = self.encode(validate).await?;
        validated.prepared.compiled().await?;
        Ok(validated)
    }
}
