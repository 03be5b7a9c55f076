//! Granite: a Llama with four multipliers.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Scales};

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    with_multipliers(config, "Granite")
}

/// Granite 4.0, if it has neither Mamba layers nor experts.
pub(super) fn hybrid(config: &Config) -> Result<Architecture> {
    let types: Option<Vec<String>> = config.get("layer_types")?;
    if types
        .is_none_or(|types| types.iter().any(|name| name == "mamba" || name == "linear_attention"))
    {
        return Err(config.error(
            "Mamba layers are not supported: use a Model that has only attention, such as granite-4.0-1b",
        ));
    }
    if config.get("num_local_experts")? != Some(0) {
        return Err(
            config.error("experts (num_local_experts) are not supported: use a dense Model")
        );
    }
    let mut granite = with_multipliers(config, "GraniteMoeHybrid")?;
    let has_rope = config.get::<String>("position_embedding_type")?.as_deref() == Some("rope");
    granite.attention_layers().for_each(|(_, layer)| layer.rope = has_rope.then_some(0));
    granite.inner = config.size(&["shared_intermediate_size"], 1024)?;
    granite.names.mlp_up = "shared_mlp.input_linear";
    granite.names.mlp_gate = Some(granite.names.mlp_up);
    granite.names.mlp_down = "shared_mlp.output_linear";
    granite.biases.mlp = false;
    Ok(granite)
}

fn with_multipliers(config: &Config, class: &'static str) -> Result<Architecture> {
    let mut llama = llama::descendant(config, &Defaults { class, ..LLAMA })?;
    let number = |key| config.positive(key, Some(1.0));
    for (_, layer) in llama.attention_layers() {
        layer.attention.scale = number("attention_multiplier")?;
    }
    let scales = Scales {
        embedding: number("embedding_multiplier")?,
        residual: number("residual_multiplier")?,
        logits: number("logits_scaling")?.recip(),
        logit_cap: None,
    };
    Ok(Architecture { scales, ..llama })
}
