//! A Model's files, and what can go wrong in reading one.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use crate::error::{InferenceError, Result};

/// A WordPiece vocabulary, which stands in for an encoder's `tokenizer.json`.
pub(crate) const VOCABULARY: &str = "vocab.txt";

/// The files that a Model needs beside `config.json`.
pub(crate) struct Files {
    pub tokenizer: TokenizerFiles,
    pub generation_config: Option<PathBuf>,
    pub weights: Vec<PathBuf>,
}

pub(crate) struct TokenizerFiles {
    /// `tokenizer.json`, or the [`VOCABULARY`].
    pub definition: PathBuf,
    /// `tokenizer_config.json`.
    pub config: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    /// The two named templates in `additional_chat_templates/` that transformers chooses by itself.
    pub default_template: Option<PathBuf>,
    pub tool_use_template: Option<PathBuf>,
}

impl Files {
    /// These files and `config.json`, in an order that fingerprints depend on. The named templates are
    /// left out, since a released Model's fingerprint never changes.
    pub fn all<'a>(&'a self, config: &'a PathBuf) -> impl Iterator<Item = Option<&'a PathBuf>> {
        let Self { tokenizer, generation_config, weights } = self;
        let optional = [&tokenizer.config, &tokenizer.chat_template, generation_config];
        let required = [config, &tokenizer.definition].into_iter().chain(weights);
        optional.into_iter().map(Option::as_ref).chain(required.map(Some))
    }
}

pub(crate) fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || is_gguf(name)
}

pub(crate) fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

/// The names in a `folder`. Empty if it cannot be read.
pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Whether joining `name` to a folder stays inside that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A file as text, in whichever Unicode encoding its last editor saved it.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| unreadable(path, error))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A loading error about one file.
pub(crate) fn file_error(path: &Path, problem: impl fmt::Display) -> InferenceError {
    InferenceError::ModelLoadingError(format!("{}: {problem}", path.display()))
}

/// A failure to open or read one of the Model's files, with its remedy.
pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> InferenceError {
    let remedy = match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            "make it readable by this user (transformers saves weights with mode 0600)"
        }
        _ => "delete it and copy or download the Model again",
    };
    file_error(path, format!("{error}: {remedy}"))
}
