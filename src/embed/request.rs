//! What a caller asks of an encoder.

use crate::model::{ModelKind, Wanted};

/// Texts to embed or classify, or a query and the documents to score it with. The limit is 2,048 texts.
#[derive(Clone, Debug)]
#[must_use]
pub struct EncodeRequest {
    /// The kind of Model that does this work.
    pub(super) kind: ModelKind,
    pub(super) inputs: Inputs,
    pub(super) dimensions: Option<usize>,
    /// The length that longer inputs are cut to, if that is less than the Model's.
    pub(super) truncation: Option<usize>,
    pub(super) prompt_name: Option<String>,
    pub(super) instruction: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Inputs {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
    Pairs { query: String, documents: Vec<String> },
}

fn strings(texts: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    texts.into_iter().map(Into::into).collect()
}

impl EncodeRequest {
    fn new(kind: ModelKind, inputs: Inputs) -> Self {
        Self {
            kind,
            inputs,
            dimensions: None,
            truncation: None,
            prompt_name: None,
            instruction: None,
        }
    }

    pub(super) fn wanted(&self) -> Wanted {
        match self.kind {
            ModelKind::Reranker => Wanted::Score,
            ModelKind::Classifier => Wanted::Probabilities,
            _ => Wanted::Vector { dimensions: self.dimensions },
        }
    }

    /// A vector for each of the `texts`.
    pub fn embed(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(ModelKind::Embedder, Inputs::Texts(strings(texts)))
    }

    /// A vector for each list of the Model's own Token ids, with the special Tokens around them. No
    /// prompt is put before the ids.
    pub fn embed_tokens(lists: Vec<Vec<u32>>) -> Self {
        Self::new(ModelKind::Embedder, Inputs::Tokens(lists))
    }

    /// Each label's probability for each of the `texts`, as transformers' pipeline gives it.
    pub fn classify(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(ModelKind::Classifier, Inputs::Texts(strings(texts)))
    }

    /// [`classify`](Self::classify) for Token ids, as [`embed_tokens`](Self::embed_tokens) takes them.
    pub fn classify_tokens(lists: Vec<Vec<u32>>) -> Self {
        Self::new(ModelKind::Classifier, Inputs::Tokens(lists))
    }

    /// A score for each of the `documents`, as a vector of one number.
    pub fn rerank(
        query: impl Into<String>,
        documents: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self::new(
            ModelKind::Reranker,
            Inputs::Pairs { query: query.into(), documents: strings(documents) },
        )
    }

    /// Keeps only the first `count` numbers of each vector, normalised again if the Model normalises.
    pub fn dimensions(mut self, count: usize) -> Self {
        self.dimensions = Some(count);
        self
    }

    /// Whether an input that is too long loses its end. By default it is refused.
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.truncation = truncate.then_some(usize::MAX);
        self
    }

    /// Cuts each input to `tokens` Tokens, special ones included, or to the Model's length if that is less.
    pub fn truncate_to(mut self, tokens: usize) -> Self {
        self.truncation = Some(tokens);
        self
    }

    /// Which of the Model's prompts goes before each text, such as `query`. By default the one that the
    /// Model names, if any.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.prompt_name = Some(name.into());
        self
    }

    /// What a Model with a template, such as Qwen3-Reranker, is to judge by, in place of its own prompt. Other
    /// Models have no place for an instruction, and run without it.
    pub fn instruction(mut self, text: impl Into<String>) -> Self {
        self.instruction = Some(text.into());
        self
    }
}
