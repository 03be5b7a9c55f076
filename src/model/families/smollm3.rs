//! SmolLM3: a Llama in which some layers have no rotary positions.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::Architecture;

const SMOLLM3: Defaults = Defaults {
    class: "SmolLM3",
    vocabulary: 128_256,
    context: 32_768,
    width: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    rope_base: 2e6,
    tied: true,
    ..LLAMA
};

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let mut llama = llama::descendant(config, &SMOLLM3)?;
    // Despite its name, this list has 1 for a layer with rotary positions.
    let listed = config.for_each_layer::<u8>("no_rope_layers", llama.layers.len())?;
    let interval = config.size(&["no_rope_layer_interval"], 4)?;
    for (index, layer) in llama.attention_layers() {
        let has_rope = listed.as_ref().map_or((index + 1) % interval != 0, |list| list[index] != 0);
        layer.rope = has_rope.then_some(0);
    }
    Ok(llama)
}
