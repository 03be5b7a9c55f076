//! The families of Models. Each only reads a configuration and names tensors.

mod gpt2;
mod llama;

use super::architecture::Architecture;
use super::config::Config;
use crate::error::Result;

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let family: Option<String> = config.get("model_type")?;
    config.require_one_of("model_type", family.clone(), &["gpt2", "llama", "qwen2", "qwen3"])?;
    config.require_unset("quantization_config")?;
    config.require_unset("auto_map")?;
    match family.unwrap_or_default().as_str() {
        "gpt2" => gpt2::architecture(config),
        family => llama::architecture(config, family),
    }
}
