//! Qwen2 and Qwen3.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::Architecture;

const QWEN2: Defaults = Defaults {
    class: "Qwen2ForCausalLM",
    vocabulary: 151_936,
    inner: 22_016,
    context: 32_768,
    ..LLAMA
};
const QWEN3: Defaults = Defaults { class: "Qwen3ForCausalLM", head_size: Some(128), ..QWEN2 };

pub(super) fn second(config: &Config) -> Result<Architecture> {
    let llama = llama::descendant(config, &QWEN2)?;
    Ok(Architecture { qkv_bias: true, out_bias: false, mlp_bias: false, ..llama })
}

pub(super) fn third(config: &Config) -> Result<Architecture> {
    let mut llama = llama::descendant(config, &QWEN3)?;
    llama.names.head_norms = Some(["self_attn.q_norm", "self_attn.k_norm"]);
    Ok(Architecture { mlp_bias: false, ..llama })
}
