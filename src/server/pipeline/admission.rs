//! The steps that every `POST` takes: admit, parse, choose a Model, encode, and reserve Tokens.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use utoipa::ToSchema;
use vllm_inferencer::{InferenceError, ModelKind, Result, Tenant, Turn};

use crate::api::clock::now;
use crate::api::dialect::Stamp;
use crate::api::error::ApiError;
use crate::api::{anthropic, json};
use crate::server::blocking::off_thread;
use crate::server::context::{Caller, RequestContext, unguarded};
use crate::server::http::body;
use crate::server::memory::Cost;
use crate::server::meter::Meter;
use crate::server::metrics::ModelMetrics;
use crate::server::state::{Accepted, AppState};
use crate::server::tenants::scope::User;
use crate::service::registry::ServedModel;

/// Larger bodies leave one encoding thread to the smaller ones.
const LARGEST_QUICK_BODY: usize = 64 << 10;

/// A request that is within its tenant's limits on requests, and whose body has arrived.
pub struct AdmittedRequest {
    pub state: Arc<AppState>,
    pub(super) context: Arc<RequestContext>,
    pub caller: Caller,
    body: Vec<u8>,
    is_compressed: bool,
    /// Held from parsing to the end of encoding.
    turn: Option<Turn>,
    /// The chosen Model's metrics, and until then the first Model's.
    metrics: Arc<ModelMetrics>,
    _accepted: Accepted,
}

impl FromRequest<Arc<AppState>> for AdmittedRequest {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let context: Option<Arc<RequestContext>> = head.extensions.remove();
        let context = context.ok_or_else(unguarded)?;
        let caller = context.caller()?;
        let admit = async {
            let accepted = state.accept()?;
            caller.quota.enter().await.map(|()| accepted)
        };
        let _accepted = match admit.await {
            Ok(accepted) => accepted,
            Err(refusal) => return Err(body::refuse(body, state.client_timeout, refusal).await),
        };
        let body = body::read(body, state.client_timeout, &caller.memory).await?;
        let is_compressed = body::check_form(&head.headers, &body)?;
        let (state, metrics) = (Arc::clone(state), Arc::clone(&state.metrics.models[0]));
        Ok(Self { state, context, caller, body, is_compressed, turn: None, metrics, _accepted })
    }
}

impl AdmittedRequest {
    pub(super) fn tenant(&self) -> &Tenant {
        self.caller.quota.tenant()
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { request_id: self.context.id.clone(), created: now(), call_seed: rand::random() }
    }

    /// Awaits a step that comes before the request can start, for as long as `--queue-timeout` allows.
    pub(super) async fn in_time<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let limit = self.state.queue_timeout.unwrap_or(Duration::MAX);
        tokio::time::timeout(limit.saturating_sub(self.context.arrived.elapsed()), wait).await.map_err(|_| {
            let seconds = limit.as_secs_f64();
            InferenceError::Overloaded(format!("the request waited {seconds} s without starting (--queue-timeout): try again shortly"))
        })
    }

    /// Parses the body, and counts the request against the limit of the body's `user`.
    pub async fn parse<B: DeserializeOwned + ToSchema + Send + 'static>(
        &mut self,
    ) -> Result<B, ApiError> {
        let turn = self
            .state
            .encoding
            .ask(self.tenant(), self.body.len() > LARGEST_QUICK_BODY || self.is_compressed);
        let turn = self.in_time(turn).await?.ok();
        let (body, context) = (std::mem::take(&mut self.body), Arc::clone(&self.context));
        let (is_compressed, memory) = (self.is_compressed, Arc::clone(&self.caller.memory));
        let parse = move || {
            let body = if is_compressed { body::decompress(&body, &memory)? } else { body };
            let mut fields = json::object(&body)?;
            context.span.iter().for_each(|span| span.note_settings(&fields));
            // `safety_identifier` is OpenAI's newer name for `user`.
            let names = ["user", "safety_identifier"].map(|field| fields.shift_remove(field));
            let is_anthropic = context
                .route
                .as_ref()
                .is_some_and(|route| anthropic::is_for_messages(route.as_str()));
            let metadata = fields.get("metadata").filter(|_| is_anthropic);
            let user = names
                .iter()
                .flatten()
                .chain(metadata.map(|metadata| &metadata["user_id"]))
                .find_map(User::named);
            Ok::<_, ApiError>((json::typed(fields)?, user))
        };
        let (outcome, turn) = off_thread(move || (parse(), turn)).await?;
        let (parsed, user) = outcome?;
        self.turn = turn;
        self.caller.quota.enter_as(user).await?;
        Ok(parsed)
    }

    /// As [`ModelRegistry::choose`](crate::service::registry::ModelRegistry::choose). The request then
    /// counts in that Model's metrics.
    pub fn choose(&mut self, name: Option<&str>, kind: ModelKind) -> Result<Arc<ServedModel>> {
        let model = self.state.models.choose(name, kind)?;
        let metrics = self.state.metrics.models.iter().find(|metrics| metrics.name == model.name);
        self.metrics = Arc::clone(metrics.unwrap_or(&self.metrics));
        self.context.record().model = Some(Arc::clone(&self.metrics));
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

    /// Counts `cost` against the bound on clients' memory.
    pub(super) fn charge(&self, cost: Cost) -> Result<()> {
        self.caller.memory.grow(cost.bytes())
    }

    /// Sets `tokens` of the tenant's budget aside. The request is billed for what the returned meter counts.
    pub(super) async fn reserve(&self, tokens: usize) -> Result<Arc<Meter>, ApiError> {
        self.caller.quota.reserve(tokens as u64).await?;
        let meter = Arc::new(Meter::new(Arc::clone(&self.metrics), self.tenant().name()));
        self.context.record().meter = Some(Arc::clone(&meter));
        Ok(meter)
    }

    /// Notes whether the response cache had the whole answer.
    pub(super) fn note_lookup(&self, is_hit: bool) {
        let result = if is_hit { "hit" } else { "miss" };
        self.context.record().cache = Some(result);
        self.metrics.count_lookup(result);
    }
}
