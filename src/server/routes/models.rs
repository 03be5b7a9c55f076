//! `GET /v1/models`.

use axum::Json;
use axum::http::HeaderMap;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::path_id::PathId;
use crate::api::error::ApiError;
use crate::server::error;
use crate::server::middleware::track::TYPESAFE_SDK;
use crate::server::state::Shared;
use crate::service::loading::Provenance;
use crate::service::registry::ServedModel;

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
    /// Only for TypeSafe's SDK: the same list in its form.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Object>>)]
    models: Option<Vec<Value>>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    /// When the server started, in seconds since 1970.
    created: u64,
    owned_by: &'static str,
    /// The Hub id or folder.
    root: String,
    /// An adapter's base.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
    /// `generator`, `embedder`, `reranker` or `classifier`.
    kind: String,
    /// The longest Sequence Length.
    max_model_len: usize,
    #[serde(flatten)]
    provenance: Provenance,
    /// Only for Anthropic's SDKs: the same facts under their names.
    #[serde(flatten)]
    #[schema(ignore)]
    anthropic: Option<Value>,
}

fn card(state: &Shared, model: &ServedModel, headers: &HeaderMap) -> Result<ModelCard, ApiError> {
    state.readiness().map_err(error::not_ready)?;
    let max_model_len = model.loaded()?.engine.max_sequence_length();
    let anthropic = headers.contains_key("anthropic-version").then(|| {
        let created_at = jiff::Timestamp::from_second(state.started as i64).unwrap_or_default();
        json!({
            "type": "model", "display_name": model.name, "created_at": created_at.to_string(),
            "lifecycle": "active", "max_input_tokens": max_model_len,
        })
    });
    Ok(ModelCard {
        id: model.name.clone(),
        object: "model",
        created: state.started,
        owned_by: env!("CARGO_PKG_NAME"),
        root: model.root.clone(),
        parent: model.parent.clone(),
        kind: model.loaded()?.engine.kind().to_string(),
        max_model_len,
        anthropic,
        provenance: model.loaded()?.provenance.clone(),
    })
}

/// The Models and adapters that this server runs.
#[utoipa::path(get, path = "/v1/models", operation_id = "list_models", responses(
    (status = OK, description = "Each Model, followed by its adapters", body = ModelList),
    ApiError,
))]
pub async fn list(state: Shared, headers: HeaderMap) -> Result<Json<ModelList>, ApiError> {
    let cards = state.models.all().map(|model| card(&state, model, &headers));
    let data = cards.collect::<Result<Vec<_>, _>>()?;
    let brief =
        |card: &ModelCard| json!({"name": card.id, "description": card.kind, "release_date": ""});
    let models = headers.contains_key(TYPESAFE_SDK).then(|| data.iter().map(brief).collect());
    Ok(Json(ModelList { object: "list", data, models }))
}

/// A Model, by any of its names.
#[utoipa::path(get, path = "/v1/models/{id}", operation_id = "get_model", params(("id" = String, Path)), responses(
    (status = OK, description = "The Model", body = ModelCard),
    ApiError,
))]
pub async fn one(
    state: Shared,
    headers: HeaderMap,
    PathId(id): PathId,
) -> Result<Json<ModelCard>, ApiError> {
    let model = state.models.find(Some(&id))?;
    Ok(Json(card(&state, model, &headers)?))
}
