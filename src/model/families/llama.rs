//! Llama, of which Qwen2 and Qwen3 are configurations.

use crate::error::{InferenceError, Result};
use crate::model::architecture::{Architecture, Limits, Names};
use crate::model::config::Config;
use crate::model::rope::Frequencies;
use crate::ops::{KvShape, Order};

/// `family` is `llama`, `qwen2` or `qwen3`. Absent keys have the defaults of transformers.
pub(super) fn architecture(config: &Config, family: &str) -> Result<Architecture> {
    let (class, vocabulary, inner, context) = match family {
        "llama" => ("LlamaForCausalLM", 32_000, 11_008, 2048),
        "qwen2" => ("Qwen2ForCausalLM", 151_936, 22_016, 32_768),
        _ => ("Qwen3ForCausalLM", 151_936, 22_016, 32_768),
    };
    config.require_each_of("architectures", &[class])?;
    config.require_each_of("layer_types", &["full_attention"])?;
    let activation = config.get("hidden_act")?.or_else(|| Some("silu".into()));
    config.require_one_of("hidden_act", activation, &["silu", "swish"])?;
    config.require_unset("use_sliding_window")?;
    config.require_unset("rope_interleaved")?;

    let width = config.size(&["hidden_size"], 4096)?;
    let heads = config.size(&["num_attention_heads"], 32)?;
    let kv_heads = config.size(&["num_key_value_heads"], heads)?;
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!(
            "num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}"
        );
        return Err(config.error(problem));
    }
    let head_size =
        config.size(&["head_dim"], if family == "qwen3" { 128 } else { (width / heads).max(1) })?;
    let is_on = |key| Ok::<_, InferenceError>(config.get(key)? == Some(true));
    let layers = config.size(&["num_hidden_layers"], 32)?;
    let shape = KvShape { layers, heads, kv_heads, head_size };
    Ok(Architecture {
        limits: Limits {
            context: config.size(&["max_position_embeddings"], context)?,
            vocabulary: config.size(&["vocab_size"], vocabulary)?,
            width,
        },
        shape,
        inner: config.size(&["intermediate_size"], inner)?,
        epsilon: config.epsilon("rms_norm_eps", 1e-6)?,
        rope: Some(Frequencies::from_config(config, head_size)?),
        qkv_bias: family == "qwen2" || is_on("attention_bias")?,
        out_bias: family != "qwen2" && is_on("attention_bias")?,
        mlp_bias: family == "llama" && is_on("mlp_bias")?,
        tied: is_on("tie_word_embeddings")?,
        layer_norm: false,
        scale_by_head_size: true,
        scale_by_depth: false,
        names: Names {
            root: |checkpoint| if checkpoint.has("norm.weight") { "" } else { "model." },
            order: Order::OutputsByInputs,
            embedding: "embed_tokens",
            positions: None,
            final_norm: "norm",
            layers: "layers",
            attention_norm: "input_layernorm",
            qkv: vec![
                ("self_attn.q_proj", shape.width()),
                ("self_attn.k_proj", shape.kv_width()),
                ("self_attn.v_proj", shape.kv_width()),
            ],
            head_norms: (family == "qwen3").then_some(["self_attn.q_norm", "self_attn.k_norm"]),
            attention_out: "self_attn.o_proj",
            mlp_norm: "post_attention_layernorm",
            mlp_gate: Some("mlp.gate_proj"),
            mlp_up: "mlp.up_proj",
            mlp_down: "mlp.down_proj",
        },
    })
}
