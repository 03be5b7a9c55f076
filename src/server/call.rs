//! What every `POST` does first: it is admitted, its body is read, and that is parsed off the HTTP threads.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError, Prepared};

use super::{
    body::{self, Buffered},
    error::ApiError,
    json,
    meter::Meter,
    run::Run,
    state::{Accepted, State},
    tenants::Tenant,
    visit::Visit,
};

pub struct Call {
    state: Arc<State>,
    engine: Engine,
    body: Buffered,
    accepted: Accepted,
    tenant: Arc<Tenant>,
    visit: Arc<Visit>,
}

impl FromRequest<Arc<State>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &Arc<State>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let tenant: Option<Arc<Tenant>> = head.extensions.remove();
        let (tenant, visit): (_, Arc<Visit>) = tenant
            .zip(head.extensions.remove())
            .ok_or_else(|| InferenceError::HttpError("a route lacks its guard".into()))?;
        let admit = async {
            let accepted = state.accept()?;
            let slot = state.quotas.enter(&tenant).await?;
            visit.note().slot = slot;
            let turn = state.quotas.count(&tenant).await?;
            visit.note().turn = turn;
            Ok(accepted)
        };
        let (engine, accepted) = match admit.await {
            Ok(admitted) => admitted,
            Err(refusal) => return Err(body::refuse(body, state.client_timeout, refusal).await),
        };
        let body = body::read(body, state.client_timeout).await?;
        Ok(Self { state: Arc::clone(state), engine, body, accepted, tenant, visit })
    }
}

impl Call {
    /// Does `work` with the parsed body.
    pub async fn answer<B: DeserializeOwned + ToSchema, T: Send + 'static>(
        self,
        work: impl FnOnce(B, &Engine, &State) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        Ok(self.parse(work).await?.0)
    }

    /// Starts the request that `prepare` makes of the parsed body, as the tenant's and within its budget.
    pub async fn generate<B: DeserializeOwned + ToSchema, T: Send + 'static>(
        self,
        prepare: impl FnOnce(B, &Engine, &State) -> Result<(Prepared, T), ApiError> + Send + 'static,
    ) -> Result<(Run, T), ApiError> {
        let (state, tenant, visit) = (self.state.clone(), self.tenant.clone(), self.visit.clone());
        let owner = Arc::clone(&tenant.name);
        let prepared = self.parse(move |body, engine, state| {
            let (request, rest) = prepare(body, engine, state)?;
            let request = request.private_to(&owner);
            let cache = state
                .answers
                .clone()
                .and_then(|answers| answers.key(&request).map(|key| (answers, key)));
            Ok((request, cache, rest))
        });
        let ((request, cache, rest), accepted) = prepared.await?;
        let budget = state.quotas.reserve(&tenant, request.most_tokens()).await?;
        let meter = Arc::new(Meter::new(&tenant.name));
        visit.note().budget = budget;
        visit.note().meter = Some(Arc::clone(&meter));
        Ok((Run::start(request, cache, meter, visit, accepted).await?, rest))
    }

    async fn parse<B: DeserializeOwned + ToSchema, T: Send + 'static>(
        self,
        work: impl FnOnce(B, &Engine, &State) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Accepted), ApiError> {
        let Self { state, engine, body, accepted, .. } = self;
        let outcome = off_thread(move || work(json::read(body.bytes())?, &engine, &state)).await?;
        Ok((outcome?, accepted))
    }
}

/// Runs what may take milliseconds, and would hold up `/health` on an HTTP thread.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, InferenceError> {
    let crashed = |_| InferenceError::HttpError("it crashed on this request".into());
    let (report, outcome) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        // The client may have left while this waited for a thread.
        if !report.is_closed() {
            let _ = report.send(work());
        }
    });
    outcome.await.map_err(crashed)
}
