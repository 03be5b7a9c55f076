//! GGUF files: finding the one that a name means, and reading its header.

mod header;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub(crate) use self::header::{Encoding, Header};
use super::checksum::file_name;
use super::files::is_gguf;
use super::gguf_names as names;
use super::source::{ModelSource, is_hub_id};
use crate::error::{InferenceError, Result};
use crate::hub;

/// The files of one Model within its source: one, or the parts of a split file in order.
pub(crate) struct Gguf(Vec<String>);

impl Gguf {
    /// Opens `model` if the name itself asks for GGUF, as a file or as `owner/name:TAG`.
    pub fn named(model: &str, options: &hub::Options) -> Result<Option<(ModelSource, Self)>> {
        let path = Path::new(model);
        if path.is_file() && (is_gguf(model) || has_magic(path)) {
            if options.revision.is_some() {
                let remedy = crate::error::Remedy::RevisionOption;
                let message = format!("{model} is a file, which has no revisions: drop {remedy}");
                return Err(InferenceError::invalid("model", message));
            }
            let folder = ModelSource::Folder(path.with_file_name(""));
            return Ok(Some((folder, Self(names::parts(&file_name(path))))));
        }
        match model.split_once(':') {
            Some((id, tag)) if (is_hub_id(id) || Path::new(id).is_dir()) && !path.exists() => {
                let source = ModelSource::open(id, options)?;
                let choose = |names: &[String]| Self::choose(&source, names, Some(tag));
                let gguf = choose(&source.names(|names| choose(names).is_ok())?)?;
                Ok(Some((source, gguf)))
            }
            Some((file, _)) if Path::new(file).is_file() && !path.exists() => {
                Err(InferenceError::invalid("model", format!("{file} is one file: drop the tag")))
            }
            _ if is_gguf(model) && !path.exists() => {
                let message = format!(
                    "there is no file \"{model}\": check the path. A file beside a models file starts with ./, \
                     and one on the Hub is named as owner/name:Q4_K_M"
                );
                Err(InferenceError::invalid("model", message))
            }
            _ => Ok(None),
        }
    }

    /// The one Model of a `source` that has GGUF files and no safetensors.
    pub fn inside(source: &ModelSource) -> Result<Option<Self>> {
        if source.may_have_safetensors() {
            return Ok(None);
        }
        // Without a list of files, the missing safetensors are the error to report.
        let has_gguf = |names: &[String]| names.iter().any(|name| is_gguf(name));
        let names = source.names(has_gguf).unwrap_or_default();
        has_gguf(&names).then(|| Self::choose(source, &names, None)).transpose()
    }

    fn choose(source: &ModelSource, names: &[String], tag: Option<&str>) -> Result<Self> {
        names::choose(&source.name(), names, tag).map(Self)
    }

    /// The first part's header. Of a file that is not on this machine, only the header is fetched.
    pub fn header(&self, source: &ModelSource) -> Result<Header> {
        match source {
            ModelSource::Hub(repository) if repository.would_download(&self.0[0]) => {
                let label = PathBuf::from(format!("{}/{}", repository.id, self.0[0]));
                Header::parse(&label, |count| repository.fetch_start(&self.0[0], count))
            }
            _ => Header::read(&part(source, &self.0[0])?),
        }
    }

    /// Every part, downloaded if need be.
    pub fn paths(&self, source: &ModelSource) -> Result<Vec<PathBuf>> {
        let paths = self.0.iter().map(|name| part(source, name)).collect::<Result<_>>()?;
        if let ModelSource::Hub(repository) = source {
            // Now that the commit is known, its listing is stored for runs that are offline.
            repository.listing();
        }
        source.settle().map(|()| paths)
    }

    /// The first part's name.
    pub fn name(&self) -> &str {
        &self.0[0]
    }
}

fn part(source: &ModelSource, name: &str) -> Result<PathBuf> {
    source.required(name, "a split file needs all its parts in one folder")
}

/// Ollama keeps GGUF files under names without an extension.
fn has_magic(path: &Path) -> bool {
    let mut opening = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut opening)).is_ok()
        && opening == *header::MAGIC
}
