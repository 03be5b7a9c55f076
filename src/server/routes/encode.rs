//! The routes that run an encoder: `POST /v1/embeddings`, `/v1/rerank` and `/classify`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use vllm_inferencer::ModelKind;

use crate::api::classify::{Classifications, ClassifyBody};
use crate::api::embed::EmbeddingBody;
use crate::api::error::ApiError;
use crate::api::openai::embeddings::Embeddings;
use crate::api::rerank::{RerankBody, Reranking};
use crate::server::blocking::off_thread;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::vectors::Vectors;

/// More vectors than this are written off the HTTP threads.
const FEW_VECTORS: usize = 8;

/// A vector for each text, as OpenAI's API gives them.
#[utoipa::path(post, path = "/v1/embeddings", tag = "embeddings", request_body = EmbeddingBody, responses(
    (status = OK, description = "The vectors, in the order of the texts", body = Embeddings),
    ApiError,
))]
pub async fn embed(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: EmbeddingBody = request.parse().await?;
    let model = request.choose(body.model.as_deref(), ModelKind::Embedder)?;
    let (is_base64, asked) = (body.is_base64()?, body.into_request(None, request.state.truncates)?);
    let Vectors { each, tokens } = Vectors::of(&mut request, &model, asked).await?;

    let heading = model.heading(request.stamp())?;
    respond(each.len(), move || Embeddings::new(each, tokens, is_base64, heading)).await
}

/// Order documents by how well they answer a query. `/v2/rerank` and `/rerank` are the same route.
#[utoipa::path(post, path = "/v1/rerank", tag = "rerank", request_body = RerankBody, responses(
    (status = OK, description = "The best documents", body = Reranking),
    ApiError,
))]
pub async fn rerank(mut request: AdmittedRequest) -> Result<Json<Reranking>, ApiError> {
    let body: RerankBody = request.parse().await?;
    let model = request.choose(body.model.as_deref(), ModelKind::Reranker)?;
    let longest = model.encoder()?.max_sequence_length();
    let (asked, writer) = body.into_request(longest, request.state.truncates)?;
    let Vectors { each, tokens } = Vectors::of(&mut request, &model, asked).await?;
    Ok(Json(writer.whole(each.concat(), tokens, model.heading(request.stamp())?)))
}

/// Each text's label and probabilities, from a classifier. `/v1/classify` is the same route.
#[utoipa::path(post, path = "/classify", tag = "classify", request_body = ClassifyBody, responses(
    (status = OK, description = "The labels, in the order of the texts", body = Classifications),
    ApiError,
))]
pub async fn classify(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: ClassifyBody = request.parse().await?;
    let model = request.choose(body.model.as_deref(), ModelKind::Classifier)?;
    let asked = body.into_request(request.state.truncates)?;
    let Vectors { each, tokens } = Vectors::of(&mut request, &model, asked).await?;

    let (engine, heading, count) =
        (model.encoder()?.clone(), model.heading(request.stamp())?, each.len());
    respond(count, move || Classifications::new(each, engine.labels(), tokens, heading)).await
}

/// The JSON of an `answer` for `count` texts.
async fn respond<T: Serialize>(
    count: usize,
    answer: impl FnOnce() -> T + Send + 'static,
) -> Result<Response, ApiError> {
    let write = move || Json(answer()).into_response();
    Ok(if count <= FEW_VECTORS { write() } else { off_thread(write).await? })
}
