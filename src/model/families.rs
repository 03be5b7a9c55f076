//! The families of Models. Each only reads a configuration and names tensors.
//!
//! Absent keys have the defaults of transformers.

pub(super) mod bert;
mod gemma3;
mod gpt2;
mod gpt_neox;
mod granite;
mod llama;
mod mistral;
mod qwen;
mod smollm3;

use super::architecture::Architecture;
use super::kind::ModelKind;
use crate::error::Result;
use crate::hub::config::Config;

type Read = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
const DECODERS: [(&str, Read); 9] = [
    ("gpt2", gpt2::architecture),
    ("llama", llama::architecture),
    ("qwen2", qwen::second),
    ("qwen3", qwen::third),
    ("gemma3_text", gemma3::architecture),
    ("gpt_neox", gpt_neox::architecture),
    ("granite", granite::architecture),
    ("mistral", mistral::architecture),
    ("smollm3", smollm3::architecture),
];

pub(super) enum Family {
    Decoder(Box<Architecture>),
    Encoder(bert::Architecture),
}

impl Family {
    pub fn of(config: &Config) -> Result<Self> {
        let family: Option<String> = config.get("model_type")?;
        let known = [&DECODERS.map(|(name, _)| name)[..], &bert::TYPES].concat();
        config.require_one_of("model_type", family.clone(), &known)?;
        config.require_unset("quantization_config")?;
        config.require_unset("auto_map")?;
        let family = family.unwrap_or_default();
        let decoder = DECODERS.iter().find(|(name, _)| *name == family);
        if config.get("is_causal")? == Some(decoder.is_none()) {
            return Err(config.error("is_causal is not supported: use a Model without it"));
        }
        match decoder {
            Some((_, read)) => Ok(Self::Decoder(read(config)?.into())),
            None => bert::architecture(config, &family).map(Self::Encoder),
        }
    }

    pub fn kind(&self) -> ModelKind {
        match self {
            Self::Decoder(_) => ModelKind::Generator,
            Self::Encoder(architecture) => architecture.kind(),
        }
    }
}
