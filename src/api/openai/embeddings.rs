//! The answer of `POST /v1/embeddings`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::dialect::Heading;

#[derive(Serialize, ToSchema)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    /// Store this with an index. While the fingerprint is the same, so are the vectors.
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

/// The two counts are equal.
#[derive(Serialize, ToSchema)]
pub struct InputUsage {
    pub prompt_tokens: usize,
    pub total_tokens: usize,
}

pub fn to_bytes(vector: &[f32]) -> Vec<u8> {
    vector.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Embeddings {
    pub fn new(vectors: Vec<Vec<f32>>, tokens: usize, is_base64: bool, heading: Heading) -> Self {
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match is_base64 {
                true => Vector::Base64(STANDARD.encode(to_bytes(&vector))),
                false => Vector::Float(vector),
            };
            Embedding { object: "embedding", index, embedding }
        };
        let data = vectors.into_iter().enumerate().map(entry).collect();
        let Heading { model, system_fingerprint, .. } = heading;
        let usage = InputUsage { prompt_tokens: tokens, total_tokens: tokens };
        Self { object: "list", data, model, system_fingerprint, usage }
    }
}
