//! Mistral: a Llama without biases, whose layers may all have a sliding window.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Biases};
use crate::ops::AttentionMask;

const MISTRAL: Defaults =
    Defaults { class: "Mistral", inner: 14_336, context: 131_072, kv_heads: Some(8), ..LLAMA };

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    // With `layer_types`, transformers loads the Model as another family.
    config.require_unset("layer_types")?;
    let mut llama = llama::descendant(config, &MISTRAL)?;
    // A null `sliding_window` means no window.
    let context = llama.limits.context;
    let usual = if config.mentions("sliding_window") { context } else { 4096 };
    let window = config.size(&["sliding_window"], usual)?;
    for (_, layer) in llama.attention_layers().filter(|_| window < context) {
        layer.attention.mask = AttentionMask::SlidingWindow(window);
    }
    Ok(Architecture { biases: Biases::default(), ..llama })
}
