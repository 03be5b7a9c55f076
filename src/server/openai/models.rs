//! `GET /v1/models`, and the names that the one Model goes by.

use axum::{
    Json,
    extract::{Path, rejection::PathRejection},
};
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::DEFAULT_MODEL;

use crate::server::{error::ApiError, state::Shared};

pub struct Names {
    /// The one in answers.
    pub served: String,
    /// The Hub id or folder.
    pub root: String,
    since: u64,
}

impl Names {
    pub fn new(root: &str, served: Option<&str>) -> Self {
        Self {
            served: served.unwrap_or(root).to_owned(),
            root: root.to_owned(),
            since: crate::server::now(),
        }
    }

    /// Refuses the name of another Model.
    pub fn require(&self, name: Option<&str>) -> Result<(), ApiError> {
        let is_ours = |name: &&str| {
            *name == self.served
                || *name == self.root
                || *name == "gpt2" && self.root == DEFAULT_MODEL
        };
        name.filter(|name| !is_ours(name))
            .map_or(Ok(()), |name| Err(ApiError::unknown_model(name, &self.served)))
    }
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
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
    /// The longest Sequence Length.
    max_model_len: usize,
}

fn card(state: &Shared) -> Result<ModelCard, ApiError> {
    Ok(ModelCard {
        id: state.names.served.clone(),
        object: "model",
        created: state.names.since,
        owned_by: env!("CARGO_PKG_NAME"),
        root: state.names.root.clone(),
        max_model_len: state.ready()?.max_sequence_length(),
    })
}

/// The Model that this server runs.
#[utoipa::path(get, path = "/v1/models", operation_id = "list_models", responses(
    (status = OK, description = "A list of one", body = ModelList),
    ApiError,
))]
pub async fn list(state: Shared) -> Result<Json<ModelList>, ApiError> {
    Ok(Json(ModelList { object: "list", data: vec![card(&state)?] }))
}

/// The Model, by any of its names.
#[utoipa::path(get, path = "/v1/models/{id}", operation_id = "get_model", params(("id" = String, Path)), responses(
    (status = OK, description = "The Model", body = ModelCard),
    ApiError,
))]
pub async fn one(
    state: Shared,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    state.names.require(Some(id.as_ref().map_or("\u{fffd}", |id| id)))?;
    Ok(Json(card(&state)?))
}
