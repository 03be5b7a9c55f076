//! `POST /v1/embeddings`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::ModelKind;

use crate::api::embed::EmbeddingBody;
use crate::api::error::ApiError;
use crate::server::blocking::off_thread;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::vectors::{Vectors, to_bytes};
use crate::server::state::Shared;

/// More vectors than this are written off the HTTP threads.
const FEW_VECTORS: usize = 8;

#[derive(Serialize, ToSchema)]
struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    /// Keep it with an index: while it is the same, so are the vectors.
    system_fingerprint: String,
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    #[schema(inline)]
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

/// The two are equal.
#[derive(Serialize, ToSchema)]
pub struct InputUsage {
    pub prompt_tokens: usize,
    pub total_tokens: usize,
}

/// A vector for each text, as OpenAI's API gives them.
#[utoipa::path(post, path = "/v1/embeddings", request_body = EmbeddingBody, responses(
    (status = OK, description = "The vectors, in the order of the texts", body = Embeddings),
    ApiError,
))]
pub async fn embed(state: Shared, mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: EmbeddingBody = request.parse().await?;
    let model = request.choose(body.model.as_deref(), ModelKind::Embedder)?;
    let (is_base64, asked) = (body.is_base64()?, body.into_request(None, state.truncates)?);
    let Vectors { each, tokens } = Vectors::of(&mut request, &model, asked).await?;

    let (is_small, system_fingerprint) =
        (each.len() <= FEW_VECTORS, model.loaded()?.provenance.system_fingerprint.clone());
    let write = move || {
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let embedding = if is_base64 {
                Vector::Base64(STANDARD.encode(to_bytes(&vector)))
            } else {
                Vector::Float(vector)
            };
            Embedding { object: "embedding", index, embedding }
        };
        let (data, model) = (each.into_iter().enumerate().map(entry).collect(), model.name.clone());
        let usage = InputUsage { prompt_tokens: tokens, total_tokens: tokens };
        Json(Embeddings { object: "list", data, model, system_fingerprint, usage }).into_response()
    };
    Ok(if is_small { write() } else { off_thread(write).await? })
}
