//! The GPT-2 architecture.

use candle_core::Tensor;

use super::{
    Limits, Network, Rows, architecture::Vocabulary, checkpoint::Checkpoint, config::Config,
};
use crate::{
    error::Result,
    ops::{Attention, Backend, Epilogue, KvShape, Linear, Norm, Order, Table},
};

/// Classes of transformers whose weights hold a language-model head, or can tie one.
const CLASSES: [&str; 3] = ["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"];

/// Names in transformers for GELU in its tanh form.
const TANH_GELUS: [&str; 3] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"];

/// What `config.json` says. Absent keys have the defaults of transformers.
pub(super) struct Settings {
    pub limits: Limits,
    pub shape: KvShape,
    pub inner: usize,
    epsilon: f32,
    scale_by_head_size: bool,
    scale_by_depth: bool,
    tied: bool,
}

impl Settings {
    pub fn from_config(config: &Config) -> Result<Self> {
        config.require_each_of("architectures", &CLASSES)?;
        let activation = config.get("activation_function")?.or_else(|| Some("gelu_new".into()));
        config.require_one_of("activation_function", activation, &TANH_GELUS)?;
        config.require_unset("add_cross_attention")?;
        config.require_unset("pruned_heads")?;

        let width = config.size(&["hidden_size", "n_embd"], 768)?;
        let heads = config.size(&["num_attention_heads", "n_head"], 12)?;
        if !width.is_multiple_of(heads) {
            return Err(config.error(format!("n_embd {width} is not a multiple of n_head {heads}")));
        }
        let layers = config.size(&["num_hidden_layers", "n_layer"], 12)?;
        Ok(Self {
            limits: Limits {
                context: config.size(&["max_position_embeddings", "n_positions"], 1024)?,
                vocabulary: config.size(&["vocab_size"], 50257)?,
                width,
            },
            shape: KvShape { layers, heads, kv_heads: heads, head_size: width / heads },
            inner: config.size(&["n_inner"], 4 * width)?,
            epsilon: config.epsilon("layer_norm_epsilon", 1e-5)?,
            scale_by_head_size: config.get("scale_attn_weights")?.unwrap_or(true),
            scale_by_depth: config.get("scale_attn_by_inverse_layer_idx")?.unwrap_or(false),
            tied: config.get("tie_word_embeddings")?.unwrap_or(true),
        })
    }

    fn attention_scale(&self, layer: usize) -> f32 {
        let by_size = if self.scale_by_head_size { self.shape.head_size } else { 1 };
        let by_depth = if self.scale_by_depth { layer + 1 } else { 1 };
        1.0 / ((by_size as f32).sqrt() * by_depth as f32)
    }
}

pub(super) struct Gpt2 {
    settings: Settings,
    vocabulary: Vocabulary,
    positions: Box<dyn Table>,
    blocks: Vec<Block>,
    final_norm: Box<dyn Norm>,
}

struct Block {
    attention_norm: Box<dyn Norm>,
    qkv: Box<dyn Linear>,
    attention_out: Box<dyn Linear>,
    mlp_norm: Box<dyn Norm>,
    mlp_up: Box<dyn Linear>,
    mlp_down: Box<dyn Linear>,
}

impl Gpt2 {
    pub fn load(
        settings: Settings,
        checkpoint: &Checkpoint,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let Settings { limits, shape, inner, .. } = settings;
        let width = limits.width;
        let root = if checkpoint.has("transformer.wpe.weight") { "transformer." } else { "" };

        let norm = |name: &str| {
            let part =
                |part| checkpoint.tensor(&format!("{root}{name}.{part}"), &[width])?.to_vec();
            backend.layer_norm(part("weight")?, part("bias")?, settings.epsilon)
        };
        let linear = |name: &str, inputs, outputs| {
            let weight = checkpoint.tensor(&format!("{root}{name}.weight"), &[inputs, outputs])?;
            let bias = checkpoint.tensor(&format!("{root}{name}.bias"), &[outputs])?.to_vec()?;
            backend.linear(weight.matrix(Order::InputsByOutputs), Some(bias))
        };
        let block = |layer: usize| {
            Ok(Block {
                attention_norm: norm(&format!("h.{layer}.ln_1"))?,
                qkv: linear(&format!("h.{layer}.attn.c_attn"), width, 3 * width)?,
                attention_out: linear(&format!("h.{layer}.attn.c_proj"), width, width)?,
                mlp_norm: norm(&format!("h.{layer}.ln_2"))?,
                mlp_up: linear(&format!("h.{layer}.mlp.c_fc"), width, inner)?,
                mlp_down: linear(&format!("h.{layer}.mlp.c_proj"), inner, width)?,
            })
        };
        checkpoint
            .warn_of_more_layers(shape.layers, &format!("{root}h.{}.ln_1.weight", shape.layers));

        let embedding = format!("{root}wte.weight");
        let vocabulary = Vocabulary::load(checkpoint, backend, &embedding, limits, settings.tied)?;
        let positions =
            checkpoint.tensor(&format!("{root}wpe.weight"), &[limits.context, width])?;
        Ok(Self {
            vocabulary,
            positions: backend.table(positions.matrix(Order::OutputsByInputs))?,
            blocks: (0..shape.layers).map(block).collect::<Result<_>>()?,
            final_norm: norm("ln_f")?,

            settings,
        })
    }
}

impl Network for Gpt2 {
    fn limits(&self) -> Limits {
        self.settings.limits
    }

    fn kv_shape(&self) -> KvShape {
        self.settings.shape
    }

    fn hidden(&self, rows: &Rows, attention: &mut dyn Attention) -> Result<Option<Tensor>> {
        let weights = rows.weights;
        let x = self.vocabulary.embedding.embed(&rows.tokens, None)?;
        let mut x = self.positions.embed(&rows.positions, Some(&x))?;
        for (layer, block) in self.blocks.iter().enumerate() {
            let qkv =
                block.qkv.forward(&block.attention_norm.forward(&x)?, Epilogue::Keep, weights)?;
            let mut mixed = attention.attend(layer, &qkv, self.settings.attention_scale(layer))?;
            if layer + 1 == self.blocks.len() {
                let Some(wanted) = rows.keep_wanted(attention, &x, &mixed)? else {
                    return Ok(None);
                };
                (x, mixed) = wanted;
            }
            x = block.attention_out.forward(&mixed, Epilogue::Add(&x), weights)?;
            let inner =
                block.mlp_up.forward(&block.mlp_norm.forward(&x)?, Epilogue::Gelu, weights)?;
            x = block.mlp_down.forward(&inner, Epilogue::Add(&x), weights)?;
        }
        self.final_norm.forward(&x).map(Some)
    }

    fn head(&self) -> &dyn Table {
        self.vocabulary.head()
    }

    fn layers_mut(&mut self) -> (&mut dyn Table, Vec<&mut dyn Linear>) {
        let linears = self.blocks.iter_mut().flat_map(|block| {
            [&mut block.qkv, &mut block.attention_out, &mut block.mlp_up, &mut block.mlp_down]
        });
        (self.vocabulary.head_mut(), linears.map(|linear| &mut **linear as _).collect())
    }
}
