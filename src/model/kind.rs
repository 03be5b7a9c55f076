//! What a Model is for.

use std::fmt;

/// What a Model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelKind {
    /// A language model, which an [`Engine`](crate::Engine) runs.
    Generator,
    /// An [`Encoder`](crate::Encoder) that gives each text a vector.
    Embedder,
    /// An [`Encoder`](crate::Encoder) that scores a query with a document: a cross-encoder.
    Reranker,
    /// An [`Encoder`](crate::Encoder) that gives a text a probability for each of two or more labels.
    Classifier,
}

/// What is known of a Model without loading it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSummary {
    /// What the Model is for.
    pub kind: ModelKind,
    /// The size of its weights' files, or 0 if those are missing.
    pub bytes: u64,
    /// The commit on the Hub. `None` for a folder.
    pub revision: Option<String>,
}

impl ModelKind {
    /// For a message: `a generator`, `an embedder` and so on.
    pub fn with_article(self) -> String {
        format!("{} {self}", if self == Self::Embedder { "an" } else { "a" })
    }
}

/// `generator`, `embedder`, `reranker` or `classifier`.
impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
