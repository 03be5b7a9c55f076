//! The Llama architecture, of which Qwen2 and Qwen3 are configurations.

use candle_core::Tensor;

use super::{
    Limits, Network, Rows,
    architecture::Vocabulary,
    checkpoint::{Checkpoint, Stacked},
    config::Config,
    rope::Frequencies,
};
use crate::{
    error::Result,
    ops::{
        Attention, Backend, Epilogue, HeadNorms, KvShape, Linear, Matrix, Norm, Order, Rotary,
        Table,
    },
};

/// What `config.json` says. Absent keys have the defaults of transformers.
pub(super) struct Settings {
    pub limits: Limits,
    pub shape: KvShape,
    pub inner: usize,
    epsilon: f32,
    frequencies: Frequencies,
    qkv_bias: bool,
    out_bias: bool,
    mlp_bias: bool,
    head_norms: bool,
    tied: bool,
}

impl Settings {
    /// `family` is `llama`, `qwen2` or `qwen3`.
    pub fn from_config(config: &Config, family: &str) -> Result<Self> {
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
        let head_size = config
            .size(&["head_dim"], if family == "qwen3" { 128 } else { (width / heads).max(1) })?;
        let is_on = |key| Ok::<_, crate::InferenceError>(config.get(key)? == Some(true));
        Ok(Self {
            limits: Limits {
                context: config.size(&["max_position_embeddings"], context)?,
                vocabulary: config.size(&["vocab_size"], vocabulary)?,
                width,
            },
            shape: KvShape {
                layers: config.size(&["num_hidden_layers"], 32)?,
                heads,
                kv_heads,
                head_size,
            },
            inner: config.size(&["intermediate_size"], inner)?,
            epsilon: config.epsilon("rms_norm_eps", 1e-6)?,
            frequencies: Frequencies::from_config(config, head_size)?,
            qkv_bias: family == "qwen2" || is_on("attention_bias")?,
            out_bias: family != "qwen2" && is_on("attention_bias")?,
            mlp_bias: family == "llama" && is_on("mlp_bias")?,
            head_norms: family == "qwen3",
            tied: is_on("tie_word_embeddings")?,
        })
    }
}

pub(super) struct Llama {
    settings: Settings,
    vocabulary: Vocabulary,
    blocks: Vec<Block>,
    final_norm: Box<dyn Norm>,
}

struct Block {
    attention_norm: Box<dyn Norm>,
    qkv: Box<dyn Linear>,
    rotary: Box<dyn Rotary>,
    attention_out: Box<dyn Linear>,
    mlp_norm: Box<dyn Norm>,
    mlp_gate: Box<dyn Linear>,
    mlp_up: Box<dyn Linear>,
    mlp_down: Box<dyn Linear>,
}

impl Llama {
    pub fn load(
        settings: Settings,
        checkpoint: &Checkpoint,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let Settings { limits, shape, inner, epsilon, mlp_bias, .. } = settings;
        let width = limits.width;
        let root = if checkpoint.has("norm.weight") { "" } else { "model." };
        let vector = |name: String, length| checkpoint.tensor(&name, &[length])?.to_vec();

        let block = |layer: usize| {
            let at = format!("{root}layers.{layer}");
            let gains = |name: &str, length| vector(format!("{at}.{name}.weight"), length);
            // One layer with the outputs of all the `parts`.
            let linear = |parts: &[(&str, usize)], inputs: usize, has_bias: bool| {
                let (mut weights, mut bias) = (Vec::new(), Vec::new());
                for &(name, outputs) in parts {
                    weights.push(
                        checkpoint.tensor(&format!("{at}.{name}.weight"), &[outputs, inputs])?,
                    );
                    if has_bias {
                        bias.extend(vector(format!("{at}.{name}.bias"), outputs)?);
                    }
                }
                let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
                let weight = Matrix {
                    values: &Stacked(weights),
                    inputs,
                    outputs,
                    order: Order::OutputsByInputs,
                };
                backend.linear(weight, has_bias.then_some(bias))
            };
            let head_norms = || -> Result<_> {
                let queries = gains("self_attn.q_norm", shape.head_size)?;
                Ok(HeadNorms {
                    queries,
                    keys: gains("self_attn.k_norm", shape.head_size)?,
                    epsilon,
                })
            };
            let qkv = [
                ("self_attn.q_proj", shape.width()),
                ("self_attn.k_proj", shape.kv_width()),
                ("self_attn.v_proj", shape.kv_width()),
            ];
            Ok(Block {
                attention_norm: backend.rms_norm(gains("input_layernorm", width)?, epsilon)?,
                qkv: linear(&qkv, width, settings.qkv_bias)?,
                rotary: backend.rotary(shape, settings.head_norms.then(head_norms).transpose()?)?,
                attention_out: linear(
                    &[("self_attn.o_proj", width)],
                    shape.width(),
                    settings.out_bias,
                )?,
                mlp_norm: backend.rms_norm(gains("post_attention_layernorm", width)?, epsilon)?,
                mlp_gate: linear(&[("mlp.gate_proj", inner)], width, mlp_bias)?,
                mlp_up: linear(&[("mlp.up_proj", inner)], width, mlp_bias)?,
                mlp_down: linear(&[("mlp.down_proj", width)], inner, mlp_bias)?,
            })
        };
        checkpoint.warn_of_more_layers(
            shape.layers,
            &format!("{root}layers.{}.input_layernorm.weight", shape.layers),
        );

        let embedding = format!("{root}embed_tokens.weight");
        Ok(Self {
            vocabulary: Vocabulary::load(checkpoint, backend, &embedding, limits, settings.tied)?,
            blocks: (0..shape.layers).map(block).collect::<Result<_>>()?,
            final_norm: backend.rms_norm(vector(format!("{root}norm.weight"), width)?, epsilon)?,
            settings,
        })
    }
}

impl Network for Llama {
    fn limits(&self) -> Limits {
        self.settings.limits
    }

    fn kv_shape(&self) -> KvShape {
        self.settings.shape
    }

    fn hidden(&self, rows: &Rows, attention: &mut dyn Attention) -> Result<Option<Tensor>> {
        let (weights, head_size) = (rows.weights, self.settings.shape.head_size);
        let mut x = self.vocabulary.embedding.embed(&rows.tokens, None)?;
        let angles = self.settings.frequencies.angles(&rows.positions);
        for (layer, block) in self.blocks.iter().enumerate() {
            let qkv =
                block.qkv.forward(&block.attention_norm.forward(&x)?, Epilogue::Keep, weights)?;
            let qkv = block.rotary.forward(&qkv, &angles)?;
            let mut mixed = attention.attend(layer, &qkv, 1.0 / (head_size as f32).sqrt())?;
            if layer + 1 == self.blocks.len() {
                let Some(wanted) = rows.keep_wanted(attention, &x, &mixed)? else {
                    return Ok(None);
                };
                (x, mixed) = wanted;
            }
            x = block.attention_out.forward(&mixed, Epilogue::Add(&x), weights)?;
            let normed = block.mlp_norm.forward(&x)?;
            let gate = block.mlp_gate.forward(&normed, Epilogue::Keep, weights)?;
            let inner = block.mlp_up.forward(&normed, Epilogue::Gate(&gate), weights)?;
            x = block.mlp_down.forward(&inner, Epilogue::Add(&x), weights)?;
        }
        self.final_norm.forward(&x).map(Some)
    }

    fn head(&self) -> &dyn Table {
        self.vocabulary.head()
    }

    fn layers_mut(&mut self) -> (&mut dyn Table, Vec<&mut dyn Linear>) {
        let linears = self.blocks.iter_mut().flat_map(|block| {
            [
                &mut block.qkv,
                &mut block.attention_out,
                &mut block.mlp_gate,
                &mut block.mlp_up,
                &mut block.mlp_down,
            ]
        });
        (self.vocabulary.head_mut(), linears.map(|linear| &mut **linear as _).collect())
    }
}
