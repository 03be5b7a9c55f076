//! Qwen2 and Qwen3.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Biases};

const QWEN2: Defaults =
    Defaults { class: "Qwen2", vocabulary: 151_936, inner: 22_016, context: 32_768, ..LLAMA };
const QWEN3: Defaults = Defaults { class: "Qwen3", head_size: Some(128), ..QWEN2 };

pub(super) fn qwen2(config: &Config) -> Result<Architecture> {
    let llama = llama::descendant(config, &QWEN2)?;
    Ok(Architecture { biases: Biases { qkv: true, ..Biases::default() }, ..llama })
}

pub(super) fn qwen3(config: &Config) -> Result<Architecture> {
    let mut llama = llama::descendant(config, &QWEN3)?;
    llama.names.qk_norms = Some(["self_attn.q_norm", "self_attn.k_norm"]);
    llama.biases.mlp = false;
    Ok(llama)
}
