//! Granite: a Llama with four multipliers.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Scales};

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let mut llama = llama::descendant(config, &Defaults { class: "GraniteForCausalLM", ..LLAMA })?;
    let number = |key| config.positive(key, Some(1.0));
    for layer in &mut llama.layers {
        layer.attention.scale = number("attention_multiplier")?;
    }
    let scales = Scales {
        embedding: number("embedding_multiplier")?,
        residual: number("residual_multiplier")?,
        logits: number("logits_scaling")?.recip(),
    };
    Ok(Architecture { scales, ..llama })
}
