//! Where a Model's files are: in a folder, or on the Hub.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::files::{Files, TokenizerFiles, VOCABULARY, names_in, stays_inside, unreadable};
use super::repository::{DEFAULT_MODEL, Repository};
use crate::error::Remedy::{MainRevision, RevisionOption};
use crate::error::{InferenceError, Result};
use crate::hub;

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
const GENERATION_CONFIG: &str = "generation_config.json";

/// The short name of [`DEFAULT_MODEL`].
const ALIAS: &str = "gpt2";

pub(crate) enum ModelSource {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

/// Expands [`ALIAS`], unless a Model's folder here has that name. [`ModelSource::open`] then refuses it as ambiguous.
pub(crate) fn resolve_alias(model: String) -> String {
    match model == ALIAS && !Path::new(ALIAS).join(CONFIG).exists() {
        true => DEFAULT_MODEL.to_owned(),
        false => model,
    }
}

/// Whether `model` reads as `owner/name`.
pub(crate) fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

impl ModelSource {
    pub fn open(model: &str, options: &hub::Options) -> Result<Self> {
        let invalid = |message: String| Err(InferenceError::invalid("model", message));
        match std::fs::metadata(model) {
            Ok(_) if model == ALIAS => invalid(format!(
                "{ALIAS} names both a folder here and a Model on the Hub: write ./{ALIAS} or \
                 {DEFAULT_MODEL}"
            )),
            Ok(found) if found.is_dir() && options.revision.is_some() => invalid(format!(
                "{model} is a folder, which has no revisions: drop {RevisionOption}"
            )),
            Ok(found) if found.is_dir() => Ok(Self::Folder(model.into())),
            Ok(_) => invalid(format!(
                "{model} is a file: name a GGUF file, or the folder that holds config.json"
            )),
            Err(_) if is_hub_id(model) => {
                let repository = Repository::open(model, options)?;
                let owner = Path::new(model).with_file_name("");
                let meant =
                    model == DEFAULT_MODEL || options.revision.is_some() || repository.is_known();
                if owner.is_dir() && !meant {
                    return invalid(format!(
                        "there is no folder \"{model}\" although {} exists: check the path, or \
                         {MainRevision} if the Hub's Model is meant",
                        owner.display()
                    ));
                }
                Ok(Self::Hub(repository.into()))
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

    /// Fetches damaged weights in the Hub cache again, and says whether there were any.
    pub fn repair(&self) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(false),
            Self::Hub(repository) => repository.repair(),
        }
    }

    /// The folder's path, or the id on the Hub.
    pub fn name(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Hub(repository) => repository.id.clone(),
        }
    }

    /// The last part of the id or of the folder's path. A snapshot in the Hub's cache has its repository's.
    pub fn short_name(&self) -> String {
        let path = match self {
            Self::Folder(folder) => std::path::absolute(folder).unwrap_or_else(|_| folder.clone()),
            Self::Hub(repository) => repository.id.clone().into(),
        };
        let repository =
            path.parent().filter(|parent| parent.ends_with("snapshots")).and_then(Path::parent);
        repository.unwrap_or(&path).file_name().unwrap_or_default().display().to_string()
    }

    /// The commit that the files come from, once one has been fetched. `None` for a folder.
    pub fn revision(&self) -> Option<String> {
        let Self::Hub(repository) = self else { return None };
        repository.commit().map(str::to_owned)
    }

    /// A file's expected checksum, if the Hub cache has one on record.
    pub fn checksum(&self, path: &Path) -> Option<String> {
        let Self::Hub(repository) = self else { return None };
        repository.checksum(path)
    }

    pub fn config(&self) -> Result<Config> {
        let remedy = "check the name and revision, or use a folder that save_pretrained() wrote";
        Config::read(&self.required(CONFIG, remedy)?)
    }

    /// Whether there is an adapter and no full weights, into which the adapter might have been merged.
    pub fn is_adapter(&self) -> Result<bool> {
        if self.has_local_weights() {
            return Ok(false);
        }
        if self.has_local_adapter() {
            return Ok(self.has(WEIGHTS) != Some(true) && self.has(SHARD_INDEX) != Some(true));
        }
        if self.local_file(ADAPTER_CONFIG).is_none() {
            // Fetching this fixes the commit. Offline, it gives the error for a Model that is not cached.
            self.file(CONFIG)?;
        }
        Ok(self.exists(ADAPTER_CONFIG)? && !self.exists(WEIGHTS)? && !self.exists(SHARD_INDEX)?)
    }

    /// The names of the files at the top of a folder, or as [`Repository::names`] gives them.
    pub(super) fn names(&self, suffice: impl Fn(&[String]) -> bool) -> Result<Vec<String>> {
        match self {
            Self::Folder(folder) => Ok(names_in(folder)),
            Self::Hub(repository) => repository.names(suffice),
        }
    }

    /// False only if there is no `config.json`, or it is known that there are no such weights.
    pub(super) fn may_have_safetensors(&self) -> bool {
        let is_absent = |name| self.has(name) == Some(false);
        self.has_local_weights()
            || self.local_file(CONFIG).is_some() && !(is_absent(WEIGHTS) && is_absent(SHARD_INDEX))
    }

    fn has_local_weights(&self) -> bool {
        self.local_file(WEIGHTS).or(self.local_file(SHARD_INDEX)).is_some()
    }

    fn has_local_adapter(&self) -> bool {
        self.local_file(ADAPTER_CONFIG).and(self.local_file(ADAPTER_WEIGHTS)).is_some()
    }

    pub fn adapter_config(&self) -> Result<Config> {
        let remedy = "name a LoRA adapter that PEFT's save_pretrained() wrote";
        Config::read(&self.required(ADAPTER_CONFIG, remedy)?)
    }

    pub fn adapter_weights(&self) -> Result<PathBuf> {
        let remedy = "load the adapter with PEFT and call save_pretrained(folder)";
        let path = self.required(ADAPTER_WEIGHTS, remedy)?;
        self.settle().map(|()| path)
    }

    /// `None` if there is no Tokenizer, as in most adapters. `with_template` is for a Model that may use a chat template.
    pub fn tokenizer_files(&self, with_template: bool) -> Result<Option<TokenizerFiles>> {
        let definition = match self.file("tokenizer.json")? {
            // Only a `tokenizer.json` says how added Tokens are matched.
            None if !with_template && !self.exists("added_tokens.json")? => {
                self.file(VOCABULARY)?
            }
            found => found,
        };
        let Some(definition) = definition else { return Ok(None) };
        let named = |name| match with_template {
            true => self.file_if_known(&format!("additional_chat_templates/{name}.jinja")),
            false => Ok(None),
        };
        Ok(Some(TokenizerFiles {
            definition,
            config: self.file("tokenizer_config.json")?,
            chat_template: self.template_file(CHAT_TEMPLATE, with_template)?,
            default_template: named("default")?,
            tool_use_template: named("tool_use")?,
        }))
    }

    /// A file that is read only `with_template`. Otherwise it merely counts towards the fingerprint.
    fn template_file(&self, name: &str, with_template: bool) -> Result<Option<PathBuf>> {
        if with_template { self.file(name) } else { self.file_if_known(name) }
    }

    pub(super) fn settle(&self) -> Result<()> {
        if let Self::Hub(repository) = self { repository.settle() } else { Ok(()) }
    }

    /// The weights are fetched last, so that cached weights show that the other files were looked for.
    pub fn files(&self, with_template: bool) -> Result<Files> {
        let remedy = "save the Tokenizer beside the weights with \
                      AutoTokenizer.from_pretrained(...).save_pretrained(folder)";
        let tokenizer = self.tokenizer_files(with_template)?;
        let files = Files {
            tokenizer: tokenizer.ok_or_else(|| self.lacks("tokenizer.json", remedy))?,
            generation_config: self.template_file(GENERATION_CONFIG, with_template)?,
            weights: self.weights()?,
        };
        self.settle().map(|()| files)
    }

    /// The single file, or else the shards, as in transformers.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        // A cached index spares a sharded Model from asking the Hub for a single file.
        let index = self.local_file(SHARD_INDEX);
        if (index.is_none() || self.local_file(WEIGHTS).is_some())
            && let Some(single) = self.file(WEIGHTS)?
        {
            // Saving shards into a folder leaves an earlier single file there. Dates do not survive a
            // copy, so they cannot tell which save is meant.
            if let (Self::Folder(_), Some(index)) = (self, index)
                && self.shards(&index).is_ok()
            {
                return Err(InferenceError::ModelLoadingError(format!(
                    "{self} holds two saves, {WEIGHTS} and the shards of {SHARD_INDEX}: move the \
                     stale one of those two files out of the folder"
                )));
            }
            return Ok(vec![single]);
        }
        match self.file(SHARD_INDEX)? {
            Some(index) => self.shards(&index),
            None if self.exists("pytorch_model.bin")?
                || self.exists("pytorch_model.bin.index.json")? =>
            {
                let remedy = "load it with transformers and call save_pretrained(folder)";
                Err(self.lacks("safetensors weights, only .bin ones", remedy))
            }
            None => Err(self.lacks(WEIGHTS, "save the weights there with save_pretrained()")),
        }
    }

    fn shards(&self, index: &Path) -> Result<Vec<PathBuf>> {
        let index = Config::read(index)?;
        let map: HashMap<String, String> = index.get("weight_map")?.unwrap_or_default();
        let names: BTreeSet<String> = map.into_values().collect();
        if names.is_empty() || !names.iter().all(|name| stays_inside(name)) {
            return Err(index.error("weight_map must name files in this folder: save it again"));
        }
        names.iter().map(|name| self.required(name, "copy or save all the shards again")).collect()
    }

    /// The file, if it is on this machine already.
    fn local_file(&self, name: &str) -> Option<PathBuf> {
        match self {
            // A broken link, or a file that cannot be looked at, counts as there. Reading it says why.
            Self::Folder(folder) => Some(folder.join(name))
                .filter(|path| path.is_symlink() || path.try_exists().unwrap_or(true)),
            Self::Hub(repository) => repository.cached(name),
        }
    }

    /// The file, downloaded if need be. `None` if the Model has no such file, and an error if that is in doubt.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(_) => Ok(self.local_file(name)),
            Self::Hub(repository) => repository.fetch(name),
        }
    }

    pub(super) fn required(&self, name: &str, remedy: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| self.lacks(name, remedy))
    }

    /// [`Self::file`] for a file that other tools and earlier releases keep no record of. Once the
    /// weights are cached, such a file counts as absent unless the cache or the Hub's listing has it.
    pub fn file_if_known(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Hub(repository)
                if !repository.refresh
                    && (self.has_local_weights() || self.has_local_adapter())
                    && repository.has(name).is_none() =>
            {
                Ok(None)
            }
            _ => self.file(name),
        }
    }

    /// Whether the Model has the file, if that is known without a request for the file.
    pub fn has(&self, name: &str) -> Option<bool> {
        match self {
            Self::Folder(_) => Some(self.local_file(name).is_some()),
            Self::Hub(repository) => repository.has(name),
        }
    }

    fn exists(&self, name: &str) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(self.local_file(name).is_some()),
            Self::Hub(repository) => repository.exists(name),
        }
    }

    fn lacks(&self, what: &str, remedy: &str) -> InferenceError {
        InferenceError::ModelLoadingError(format!("{self} has no {what}: {remedy}"))
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) if folder.as_os_str().is_empty() => f.write_str("this folder"),
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Hub(repository) => repository.fmt(f),
        }
    }
}
