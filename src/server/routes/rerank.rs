//! `POST /v1/rerank` and `/v2/rerank`, in the form that Cohere gave it and Jina and vLLM share.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{EncodeRequest, InferenceError, ModelKind};

use crate::api::dialect::Heading;
use crate::api::embed::Truncation;
use crate::api::error::ApiError;
use crate::api::json::{self, Rest};
use crate::api::openai::embeddings::InputUsage;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::vectors::Vectors;

/// Null means absent, and unknown fields are ignored.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"query": "Who sleeps?", "documents": ["Rates rose.", "A cat sleeps."]})))]
struct RerankBody {
    model: Option<String>,
    #[schema(value_type = String, required)]
    query: Option<String>,
    /// Up to 2,048.
    #[schema(value_type = Vec<GivenDocument>, required)]
    documents: Option<Vec<GivenDocument>>,
    /// How many of the best to return. By default, and with 0, all.
    top_n: Option<usize>,
    /// Adds each result's text.
    return_documents: Option<bool>,
    /// Cohere's way to ask for truncation. It must be at least the Model's length, to which long pairs are then cut.
    max_tokens_per_doc: Option<usize>,
    #[serde(flatten)]
    truncation: Truncation,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum GivenDocument {
    Text(String),
    Object(Document),
}

#[derive(Deserialize, Serialize, ToSchema)]
struct Document {
    text: String,
}

#[derive(Serialize, ToSchema)]
pub struct Reranking {
    /// The request's id in the log.
    id: String,
    model: String,
    system_fingerprint: String,
    /// Best first. Of equal scores, the earlier document comes first.
    results: Vec<Ranked>,
    /// The query counts once for each document.
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct Ranked {
    /// The document's index in `documents`.
    index: usize,
    /// As sentence-transformers gives it: from 0 to 1, unless the Model asks for its raw logit.
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

/// Order documents by how well they answer a query. `/v2/rerank` and `/rerank` are the same route.
#[utoipa::path(post, path = "/v1/rerank", request_body = RerankBody, responses(
    (status = OK, description = "The best documents", body = Reranking),
    ApiError,
))]
pub async fn rerank(mut request: AdmittedRequest) -> Result<Json<Reranking>, ApiError> {
    let body: RerankBody = request.parse().await?;
    let model = request.choose(body.model.as_deref(), ModelKind::Reranker)?;
    let neutral = serde_json::json!({
        "rank_fields": [["text"]], "max_chunks_per_doc": [], "raw_scores": [],
        "use_activation": [], "truncation_side": ["right"], "relevant_spans": [],
    });
    json::refuse_unsupported(&body.rest, &neutral, |_| "leave it out")?;
    // Parsed fields may be far larger than the body, which is all that the memory bound counts.
    drop(body.rest);
    let text = |(GivenDocument::Text(text) | GivenDocument::Object(Document { text }))| text;
    let mut texts: Vec<String> =
        json::required("documents", body.documents)?.into_iter().map(text).collect();
    let query = json::required("query", body.query)?;
    if query.trim().is_empty() {
        return Err(InferenceError::invalid("query", "query is empty: say what to look for").into());
    }
    let longest = model.encoder()?.max_sequence_length();
    if let Some(limit) = body.max_tokens_per_doc.filter(|&limit| limit < longest) {
        let message = format!(
            "max_tokens_per_doc must be at least the Model's {longest} Tokens, not {limit}: for a \
             shorter cut, use truncate_prompt_tokens, which counts the query too"
        );
        return Err(InferenceError::invalid("max_tokens_per_doc", message).into());
    }
    let truncates = request.state.truncates || body.max_tokens_per_doc.is_some();
    let asked = body.truncation.apply(EncodeRequest::rerank(query, &texts), truncates)?;
    if body.return_documents != Some(true) {
        texts = Vec::new();
    }
    let Vectors { each, tokens } = Vectors::of(&mut request, &model, asked).await?;

    let mut documents = texts.into_iter().map(|text| Document { text });
    let rank =
        |(index, relevance_score)| Ranked { index, relevance_score, document: documents.next() };
    let mut results: Vec<_> = each.into_iter().flatten().enumerate().map(rank).collect();
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(body.top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
    let Heading { stamp, model, system_fingerprint } = model.heading(request.stamp())?;
    Ok(Json(Reranking {
        id: stamp.request_id,
        model,
        system_fingerprint,
        results,
        usage: InputUsage { prompt_tokens: tokens, total_tokens: tokens },
    }))
}
