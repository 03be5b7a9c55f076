//! `POST /v1/embeddings`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use vllm_inferencer::ModelKind;

use crate::api::embed::EmbeddingBody;
use crate::api::error::ApiError;
use crate::api::openai::embeddings::Embeddings;
use crate::server::blocking::off_thread;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::vectors::Vectors;

/// More vectors than this are written off the HTTP threads.
const FEW_VECTORS: usize = 8;

/// A vector for each text, as OpenAI's API gives them.
#[utoipa::path(post, path = "/v1/embeddings", request_body = EmbeddingBody, responses(
    (status = OK, description = "The vectors, in the order of the texts", body = Embeddings),
    ApiError,
))]
pub async fn embed(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: EmbeddingBody = request.parse().await?;
    let model = request.choose(body.model.as_deref(), ModelKind::Embedder)?;
    let (is_base64, asked) = (body.is_base64()?, body.into_request(None, request.state.truncates)?);
    let Vectors { each, tokens } = Vectors::of(&mut request, &model, asked).await?;

    let heading = model.heading(request.stamp())?;
    let is_small = each.len() <= FEW_VECTORS;
    let write = move || Json(Embeddings::new(each, tokens, is_base64, heading)).into_response();
    Ok(if is_small { write() } else { off_thread(write).await? })
}
