//! The body and the answer of `POST /classify`, in vLLM's form.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{Classification, EncodeRequest, Result};

use super::dialect::Heading;
use super::embed::{Prompts, Truncation};
use super::json::{self, Rest};
use super::openai::embeddings::InputUsage;

/// Null means absent, and unknown fields are ignored.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"input": ["A lovely film.", "The parcel never came."]})))]
pub struct ClassifyBody {
    pub model: Option<String>,
    /// Up to 2,048 texts. Token ids must be the Model's own, with its special Tokens around them.
    #[schema(value_type = Prompts, required)]
    input: Option<Prompts>,
    #[serde(flatten)]
    truncation: Truncation,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl ClassifyBody {
    pub fn into_request(self, truncates: bool) -> Result<EncodeRequest> {
        let neutral = serde_json::json!({
            "use_activation": [true], "activation": [true], "softmax": [], "add_special_tokens": [true],
            "messages": [], "text_pair": [], "truncation_side": ["right"],
        });
        json::refuse_unsupported(&self.rest, &neutral, |_| "leave it out")?;
        let request = json::required("input", self.input)?
            .into_request(EncodeRequest::classify, EncodeRequest::classify_tokens)?;
        self.truncation.apply(request, truncates)
    }
}

#[derive(Serialize, ToSchema)]
pub struct Classifications {
    /// The request's id in the log.
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    system_fingerprint: String,
    /// The Model's labels, in the order of each text's `probs`.
    labels: Vec<String>,
    data: Vec<ClassifiedText>,
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct ClassifiedText {
    index: usize,
    /// The label with the highest number.
    label: String,
    /// Each label's probability, or for a regression its score.
    probs: Vec<f32>,
    num_classes: usize,
}

impl Classifications {
    pub fn new(each: Vec<Vec<f32>>, labels: &[String], tokens: usize, heading: Heading) -> Self {
        let entry = |(index, probabilities)| {
            let Classification { label, probabilities: probs, .. } =
                Classification::new(labels, probabilities);
            ClassifiedText { index, label, probs, num_classes: labels.len() }
        };
        let Heading { stamp, model, system_fingerprint } = heading;
        Self {
            id: stamp.request_id,
            object: "list",
            created: stamp.created,
            model,
            system_fingerprint,
            labels: labels.into(),
            data: each.into_iter().enumerate().map(entry).collect(),
            usage: InputUsage { prompt_tokens: tokens, total_tokens: tokens },
        }
    }
}

/// What `--classify` prints for a text.
#[derive(Serialize)]
pub struct Classified {
    pub label: String,
    /// By label. Of labels with one name, the highest number stands for the name.
    pub probabilities: Rest,
    pub prompt_tokens: usize,
}

impl Classified {
    pub fn new(labels: &[String], numbers: Vec<f32>, prompt_tokens: usize) -> Self {
        let Classification { label, probabilities: numbers, .. } =
            Classification::new(labels, numbers);
        let mut probabilities = Rest::new();
        for (name, number) in labels.iter().zip(numbers) {
            // Through text, so that the number keeps its short spelling.
            let number: f64 = number.to_string().parse().unwrap_or(number.into());
            let known = probabilities.get(name).and_then(|known| known.as_f64());
            probabilities
                .insert(name.clone(), known.map_or(number, |known| known.max(number)).into());
        }
        Self { label, probabilities, prompt_tokens }
    }
}
