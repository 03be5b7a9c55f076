//! The body and the answer of `POST /v1/rerank`, in the form that Cohere gave it and Jina and vLLM share.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{EncodeRequest, InferenceError, Result};

use super::dialect::Heading;
use super::embed::Truncation;
use super::json::{self, Rest};
use super::openai::embeddings::InputUsage;
use super::sampling::Given;

/// Null means absent, and unknown fields are ignored.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"query": "Who sleeps?", "documents": ["Rates rose.", "A cat sleeps."]})))]
pub struct RerankBody {
    pub model: Option<String>,
    #[schema(value_type = String, required)]
    query: Option<String>,
    /// Up to 2,048.
    #[schema(value_type = Vec<GivenDocument>, required)]
    documents: Option<Vec<GivenDocument>>,
    /// What a reranker with a template, such as Qwen3-Reranker, is to judge by, in place of its own prompt.
    instruction: Option<String>,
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

impl RerankBody {
    /// The request, and the writer of its answer. `longest` is the Model's longest Sequence Length.
    pub fn into_request(
        self,
        longest: usize,
        truncates: bool,
    ) -> Result<(EncodeRequest, RerankWriter)> {
        let neutral = serde_json::json!({
            "rank_fields": [["text"]], "max_chunks_per_doc": [], "raw_scores": [],
            "use_activation": [], "truncation_side": ["right"], "relevant_spans": [],
        });
        json::refuse_unsupported(&self.rest, &neutral, |_| "leave it out")?;
        let text = |(GivenDocument::Text(text) | GivenDocument::Object(Document { text }))| text;
        let texts: Vec<String> =
            json::required("documents", self.documents)?.into_iter().map(text).collect();
        let query = json::required("query", self.query)?;
        if query.trim().is_empty() {
            return Err(InferenceError::invalid("query", "query is empty: say what to look for"));
        }
        if let Some(limit) = self.max_tokens_per_doc.filter(|&limit| limit < longest) {
            let message = format!(
                "max_tokens_per_doc must be at least the Model's {longest} Tokens, not {limit}: for a \
                 shorter cut, use truncate_prompt_tokens, which counts the query too"
            );
            return Err(InferenceError::invalid("max_tokens_per_doc", message));
        }
        let truncates = truncates || self.max_tokens_per_doc.is_some();
        let request = EncodeRequest::rerank(query, &texts)
            .given(self.instruction, EncodeRequest::instruction);
        let request = self.truncation.apply(request, truncates)?;
        let texts = if self.return_documents == Some(true) { texts } else { Vec::new() };
        Ok((request, RerankWriter { texts, top_n: self.top_n }))
    }
}

/// All that the answer needs of the body. Parsed fields may be far larger than the body, which is all that
/// the memory bound counts, so no other field is kept while the request waits.
pub struct RerankWriter {
    /// Empty without `return_documents`.
    texts: Vec<String>,
    top_n: Option<usize>,
}

impl RerankWriter {
    pub fn whole(self, scores: Vec<f32>, tokens: usize, heading: Heading) -> Reranking {
        let mut documents = self.texts.into_iter().map(|text| Document { text });
        let rank = |(index, relevance_score)| Ranked {
            index,
            relevance_score,
            document: documents.next(),
        };
        let mut results: Vec<_> = scores.into_iter().enumerate().map(rank).collect();
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(self.top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
        let Heading { stamp, model, system_fingerprint } = heading;
        let usage = InputUsage { prompt_tokens: tokens, total_tokens: tokens };
        Reranking { id: stamp.request_id, model, system_fingerprint, results, usage }
    }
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
