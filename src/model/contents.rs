//! What a Model's files hold, whether those are transformers' files or GGUF.

use std::path::PathBuf;

use super::architecture::Architecture;
use super::generation_config::{self, RecommendedSampling};
use super::weights::checkpoint::Checkpoint;
use super::{gguf, weights};
use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::Files;
use crate::hub::gguf::Header;
use crate::text::Tokenizer;

pub(super) enum Contents {
    Transformers(Files),
    /// Every part, and the first part's header.
    Gguf(Vec<PathBuf>, Header),
}

impl Contents {
    /// The files that count towards the fingerprint, in its order.
    pub fn paths<'a>(&'a self, config: &'a Config) -> Vec<Option<&'a PathBuf>> {
        match self {
            Self::Transformers(files) => files.all(&config.path).collect(),
            Self::Gguf(paths, _) => paths.iter().map(Some).collect(),
        }
    }

    /// Opens the weights. A GGUF file's `architecture` is completed from its tensors.
    pub fn checkpoint(&self, architecture: &mut Architecture) -> Result<Checkpoint> {
        let mut checkpoint = match self {
            Self::Transformers(files) => weights::safetensors::open(&files.weights),
            Self::Gguf(paths, header) => {
                // The branch may have moved between the reading of the header and the download.
                (_, *architecture) = gguf::describe(header)?;
                weights::gguf::open(paths, header, architecture)
            }
        }?;
        checkpoint.on_demand =
            architecture.per_layer.map(|inputs| format!("{}.weight", inputs.table));
        Ok(checkpoint)
    }

    pub fn tokenizer_path(&self) -> &PathBuf {
        match self {
            Self::Transformers(files) => &files.tokenizer.definition,
            Self::Gguf(paths, _) => &paths[0],
        }
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match self {
            Self::Transformers(files) => Tokenizer::open(&files.tokenizer),
            Self::Gguf(_, header) => Tokenizer::from_gguf(header),
        }
    }

    /// Readies a generator's `tokenizer`, and returns the end Tokens and the recommended sampling.
    pub fn configure_generator(
        &self,
        tokenizer: &mut Tokenizer,
        config: &Config,
    ) -> Result<(Vec<u32>, RecommendedSampling)> {
        match self {
            Self::Transformers(files) => {
                let (ends, sampling) = generation_config::read(config, files)?;
                tokenizer.configure(&files.tokenizer, config, &ends)?;
                Ok((ends, sampling))
            }
            Self::Gguf(_, Header { metadata, .. }) => {
                Ok((tokenizer.gguf_end_tokens(metadata)?, RecommendedSampling::of_gguf(metadata)?))
            }
        }
    }
}
