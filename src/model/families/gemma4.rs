//! Gemma 4's dense text Models. Layers that see all positions have larger heads, the last layers read earlier
//! layers' keys and values, and each layer has an embedding of its own.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::gemma3::{self, GEMMA3};
use super::llama::{Defaults, FULL, SLIDING};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, NormKind, PerLayerInputs};
use crate::model::network::rope::Frequencies;
use crate::ops::{Attention, AttentionMask};

const GEMMA4: Defaults = Defaults { class: "Gemma4", vocabulary: 262_144, layers: 30, ..GEMMA3 };

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    if config.get("enable_moe_block")? == Some(true) {
        return Err(config.error("experts (enable_moe_block) are not supported: use a dense Model"));
    }
    config.require_unset("attention_k_eq_v")?;
    // With "vision", only image Tokens see each other.
    let key = "use_bidirectional_attention";
    if config.get::<String>(key)?.is_some_and(|tokens| tokens != "vision") {
        return Err(config.unsupported(key));
    }
    let mut gemma = gemma3::sandwiched(config, &GEMMA4)?;
    let count = gemma.layers.len();
    let listed = config.for_each_layer::<String>("layer_types", count)?;
    let slides = |index: usize| {
        index + 1 < count
            && listed.as_ref().map_or(!(index + 1).is_multiple_of(6), |list| list[index] == SLIDING)
    };
    let sizes = [global_head_size(config, &gemma, slides)?, gemma.shape.head_size];
    let window = AttentionMask::SlidingWindow(config.size(&["sliding_window"], 512)?);
    let own_kv = count - config.within("num_kv_shared_layers", 0..=count)?.unwrap_or(0);
    for (index, layer) in gemma.attention_layers() {
        let kind = usize::from(slides(index));
        layer.attention = Attention { scale: 1.0, mask: [AttentionMask::Causal, window][kind] };
        (layer.rope, layer.head_size) = (Some(kind), sizes[kind]);
        if index >= own_kv {
            let source = (0..own_kv).rfind(|&earlier| slides(earlier) == slides(index));
            let problem =
                format!("num_kv_shared_layers leaves no {} layer to share", [FULL, SLIDING][kind]);
            layer.reads = Some(source.ok_or_else(|| config.error(problem))?);
        }
    }
    if config.get("use_double_wide_mlp")? == Some(true) {
        gemma.layers[own_kv..].iter_mut().for_each(|layer| layer.mlp_factor = 2);
    }
    gemma.ropes = Frequencies::by_layer_type(config, 0.25, sizes)?;

    if config.get("hidden_size_per_layer_input")? != Some(0) {
        gemma.per_layer = Some(PerLayerInputs {
            width: config.size(&["hidden_size_per_layer_input"], 256)?,
            tokens: config.size(&["vocab_size_per_layer_input"], GEMMA4.vocabulary)?,
            table: "embed_tokens_per_layer",
            projection: "per_layer_model_projection",
            norm: "per_layer_projection_norm",
            gate: "per_layer_input_gate",
            out: "per_layer_projection",
            out_norm: "post_per_layer_input_norm",
        });
    }
    let key = "final_logit_softcapping";
    gemma.scales.logit_cap =
        config.get::<f32>(key)?.map(|_| config.positive(key, None)).transpose()?;
    gemma.names.layer_scalar = Some("layer_scalar");
    Ok(Architecture { norm: NormKind::Rms, has_value_norm: true, ..gemma })
}

/// The head size of the layers that see all positions. transformers saves it as a change to each such layer.
fn global_head_size(
    config: &Config,
    gemma: &Architecture,
    slides: impl Fn(usize) -> bool,
) -> Result<usize> {
    let key = "per_layer_config";
    let Some(changes) = config.get::<BTreeMap<String, Map<String, Value>>>(key)? else {
        return config.size(&["global_head_dim"], 512);
    };
    let mut sizes = vec![gemma.shape.head_size; gemma.layers.len()];
    for (index, change) in changes {
        let size = index.parse().ok().and_then(|index: usize| sizes.get_mut(index));
        match size.filter(|_| change.keys().all(|key| key == "head_dim")) {
            Some(size) => *size = Config::new(&config.path, change).size(&["head_dim"], *size)?,
            None => return Err(config.unsupported(&format!("{key}'s entry {index:.20}"))),
        }
    }
    let global = sizes[sizes.len() - 1];
    let usual = |index| if slides(index) { gemma.shape.head_size } else { global };
    match sizes.iter().enumerate().all(|(index, &size)| size == usual(index)) {
        true => Ok(global),
        false => Err(config.error(format!("{key} gives layers of one type different head sizes"))),
    }
}
