//! What every `POST` does first: it is accepted, its body is read, and that is parsed off the HTTP threads.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError};

use super::{
    body::{self, Buffered},
    error::ApiError,
    json,
    state::{Accepted, State},
};

pub struct Call {
    state: Arc<State>,
    engine: Engine,
    body: Buffered,
    accepted: Accepted,
}

impl FromRequest<Arc<State>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &Arc<State>) -> Result<Self, ApiError> {
        let accepted = state.accept();
        // Read even if refused: closing on an unread body can cost the client our answer.
        let body = body::read(request.into_body(), state.client_timeout).await?;
        let (engine, accepted) = accepted?;
        Ok(Self { state: Arc::clone(state), engine, body, accepted })
    }
}

impl Call {
    /// Does `work` with the parsed body. The caller holds what else it returns until it has answered.
    pub async fn prepare<B: DeserializeOwned + ToSchema, T: Send + 'static>(
        self,
        work: impl FnOnce(B, &Engine, &State) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Accepted), ApiError> {
        let Self { state, engine, body, accepted } = self;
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
