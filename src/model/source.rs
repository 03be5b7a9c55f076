//! Where a Model's files are: in a folder, or on the Hub.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::files::{Files, stays_inside, unreadable};
use super::hub::{self, DEFAULT_MODEL, Repository};
use crate::error::{InferenceError, Result};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

pub(super) enum Source {
    Folder(PathBuf),
    Hub(Repository),
}

pub(super) fn resolve_alias(model: String) -> String {
    if model != "gpt2" {
        return model;
    }
    if Path::new("gpt2/config.json").exists() {
        tracing::warn!("gpt2 means {DEFAULT_MODEL}: write ./gpt2 for the folder of that name");
    }
    DEFAULT_MODEL.to_owned()
}

/// Whether `model` reads as `owner/name`.
pub(super) fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

impl Source {
    pub fn open(model: &str, options: &hub::Options) -> Result<Self> {
        let invalid = |message: String| Err(InferenceError::invalid("model", message));
        match std::fs::metadata(model) {
            Ok(found) if found.is_dir() && options.revision.is_some() => invalid(format!(
                "{model} is a folder, which has no revisions: drop ModelLoader::revision"
            )),
            Ok(found) if found.is_dir() => Ok(Self::Folder(model.into())),
            Ok(_) => invalid(format!("{model} is a file: name the folder that holds config.json")),
            Err(_) if is_hub_id(model) => {
                let repository = Repository::open(model, options)?;
                let owner = Path::new(model).with_file_name("");
                let meant =
                    model == DEFAULT_MODEL || options.revision.is_some() || repository.is_known();
                if owner.is_dir() && !meant {
                    return invalid(format!(
                        "there is no folder \"{model}\" although {} exists: check the path, or set \
                         ModelLoader::revision to main if the Hub's Model is meant",
                        owner.display()
                    ));
                }
                Ok(Self::Hub(repository))
            }
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                Err(unreadable(Path::new(model), error))
            }
            Err(_) => invalid(format!(
                "there is no folder \"{model}\": check the path, or name a Hub id such as \
                 {DEFAULT_MODEL}"
            )),
        }
    }

    /// Removes damaged files from the Hub cache, and says whether there were any.
    pub fn repair(&self) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(false),
            Self::Hub(repository) => repository.repair(),
        }
    }

    /// Its path, or its id on the Hub.
    pub fn name(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Hub(repository) => repository.id.clone(),
        }
    }

    /// The commit that its files are of, once one has been fetched. `None` for a folder.
    pub fn revision(&self) -> Option<String> {
        let Self::Hub(repository) = self else { return None };
        repository.commit().map(str::to_owned)
    }

    pub fn config(&self) -> Result<PathBuf> {
        let remedy = "check the name and revision, or use a folder that save_pretrained() wrote";
        self.file(CONFIG)?.ok_or_else(|| self.lacks(CONFIG, remedy))
    }

    /// Whether it has an adapter, and no weights of its own that might have that merged in.
    pub fn is_adapter(&self) -> Result<bool> {
        if self.local_file(WEIGHTS).or(self.local_file(SHARD_INDEX)).is_some() {
            return Ok(false);
        }
        if self.local_file(ADAPTER_CONFIG).and(self.local_file(ADAPTER_WEIGHTS)).is_some() {
            return Ok(true);
        }
        if self.local_file(ADAPTER_CONFIG).is_none() {
            // Unlike the looks below, this says why the Hub cannot be reached.
            self.file(CONFIG)?;
        }
        Ok(self.exists(ADAPTER_CONFIG) && !self.exists(WEIGHTS) && !self.exists(SHARD_INDEX))
    }

    pub fn adapter_config(&self) -> Result<PathBuf> {
        let remedy = "name a LoRA adapter that PEFT's save_pretrained() wrote";
        self.file(ADAPTER_CONFIG)?.ok_or_else(|| self.lacks(ADAPTER_CONFIG, remedy))
    }

    pub fn adapter_weights(&self) -> Result<PathBuf> {
        let remedy = "load the adapter with PEFT and call save_pretrained(folder)";
        let path =
            self.file(ADAPTER_WEIGHTS)?.ok_or_else(|| self.lacks(ADAPTER_WEIGHTS, remedy))?;
        self.settle().map(|()| path)
    }

    /// Puts its own Tokenizer's files among the `files`, if it has one.
    pub fn lend_tokenizer(&self, files: &mut Files) -> Result<()> {
        if let Some(tokenizer) = self.file_if_any("tokenizer.json")? {
            files.tokenizer = tokenizer;
            files.tokenizer_config = self.file_if_any("tokenizer_config.json")?;
            files.chat_template = self.file_if_any("chat_template.jinja")?;
        }
        Ok(())
    }

    /// A file whose absence changes the answer, so that it must be known to be absent.
    pub fn file_if_any(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Hub(repository) if repository.is_known_to_lack(name) => Ok(None),
            Self::Hub(repository) if !repository.is_offline() => repository.fetch_optional(name),
            _ => self.file(name),
        }
    }

    fn settle(&self) -> Result<()> {
        if let Self::Hub(repository) = self { repository.settle() } else { Ok(()) }
    }

    pub fn files(&self) -> Result<Files> {
        let tokenizer = self.file("tokenizer.json")?.ok_or_else(|| {
            self.lacks(
                "tokenizer.json",
                "save the Tokenizer beside the weights with \
                 AutoTokenizer.from_pretrained(...).save_pretrained(folder)",
            )
        })?;
        let files = Files {
            tokenizer,
            tokenizer_config: self.optional_file("tokenizer_config.json")?,
            chat_template: self.optional_file("chat_template.jinja")?,
            generation_config: self.optional_file("generation_config.json")?,
            weights: self.weights()?,
        };
        self.settle().map(|()| files)
    }

    fn weights(&self) -> Result<Vec<PathBuf>> {
        // A cached index spares a sharded Model from asking the Hub for a single file.
        let index = self.local_file(SHARD_INDEX);
        let single = if index.is_some() { self.local_file(WEIGHTS) } else { self.file(WEIGHTS)? };
        match (single, index) {
            (Some(single), None) => Ok(vec![single]),
            (Some(single), Some(index)) => Ok(self.newer_save(single, &index)),
            (None, _) => match self.file(SHARD_INDEX)? {
                Some(index) => self.shards(&index),
                None if self.exists("pytorch_model.bin")
                    || self.exists("pytorch_model.bin.index.json") =>
                {
                    let remedy = "load it with transformers and call save_pretrained(folder)";
                    Err(self.lacks("safetensors weights, only .bin ones", remedy))
                }
                None => Err(self.lacks(WEIGHTS, "save the weights there with save_pretrained()")),
            },
        }
    }

    /// Saving into the same folder again can leave the earlier save's single file or shard index.
    fn newer_save(&self, single: PathBuf, index: &Path) -> Vec<PathBuf> {
        let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let (used, stale, files) = match self.shards(index) {
            Ok(shards) if modified(index) > modified(&single) => (SHARD_INDEX, WEIGHTS, shards),
            _ => (WEIGHTS, SHARD_INDEX, vec![single]),
        };
        tracing::warn!(
            "{self} holds two saves: using {used}; delete {stale} if it is the stale one"
        );
        files
    }

    fn shards(&self, index: &Path) -> Result<Vec<PathBuf>> {
        let index = Config::read(index)?;
        let map: HashMap<String, String> = index.get("weight_map")?.unwrap_or_default();
        let names: BTreeSet<String> = map.into_values().collect();
        if names.is_empty() || !names.iter().all(|name| stays_inside(name)) {
            return Err(index.error("weight_map must name files in this folder: save it again"));
        }
        let missing = |name| self.lacks(name, "copy or save all the shards again");
        names.iter().map(|name| self.file(name)?.ok_or_else(|| missing(name))).collect()
    }

    /// The file, if it is on this machine already.
    fn local_file(&self, name: &str) -> Option<PathBuf> {
        match self {
            // A file that cannot be looked at counts as there, so that reading it says why.
            Self::Folder(folder) => {
                Some(folder.join(name)).filter(|path| path.try_exists().unwrap_or(true))
            }
            Self::Hub(repository) => repository.cached(name),
        }
    }

    /// The file, downloaded if need be. `None` if the Model has no such file.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(_) => Ok(self.local_file(name)),
            Self::Hub(repository) => repository.fetch(name),
        }
    }

    fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        let Self::Hub(repository) = self else { return self.file(name) };
        match repository.fetch_optional(name) {
            // Another tool may have filled a cache that is now read-only or cut off.
            Err(error) if self.local_file(WEIGHTS).or(self.local_file(SHARD_INDEX)).is_some() => {
                tracing::warn!("going on without {name}: {error}");
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn exists(&self, name: &str) -> bool {
        match self {
            Self::Folder(_) => self.local_file(name).is_some(),
            Self::Hub(repository) => repository.exists(name),
        }
    }

    fn lacks(&self, what: &str, remedy: &str) -> InferenceError {
        InferenceError::ModelLoadingError(format!("{self} has no {what}: {remedy}"))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Hub(repository) => repository.fmt(f),
        }
    }
}
