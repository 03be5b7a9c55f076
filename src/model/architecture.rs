//! Everything in which one family's network differs from another's.

use super::kind::ModelKind;
use super::network::rope::Frequencies;
use super::weights::checkpoint::StoredRow;
use super::weights::reader::{Projection, Reader};
use crate::ops::{Attention, AttentionMask, KvShape, Needs, Order};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The longest Sequence Length.
    pub context: usize,
    /// Token ids lie below this.
    pub vocabulary: usize,
    /// The size of a hidden state.
    pub width: usize,
}

pub(super) struct Architecture {
    pub limits: Limits,
    pub shape: KvShape,
    /// The MLP's intermediate size.
    pub inner: usize,
    pub activation: Activation,
    pub norm: NormKind,
    pub epsilon: f32,
    pub residual: Residual,
    /// One for each layer.
    pub layers: Vec<LayerKind>,
    pub ropes: Vec<Frequencies>,
    pub scales: Scales,
    pub biases: Biases,
    pub embeddings: Embeddings,
    pub names: Names,
    pub head: HeadKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activation {
    TanhGelu,
    ErfGelu,
    SwiGlu,
    GeGlu,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NormKind {
    /// LayerNorm, with a bias.
    Layer,
    Rms,
    /// An RMS norm whose gains are `1 + weight`.
    ZeroCentredRms,
}

/// How attention, the MLP and their norms join the residual stream.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Residual {
    /// `x + f(norm(x))`, for attention and then for the MLP.
    PreNorm,
    /// Pre-norm, but attention and the MLP both read the layer's input.
    Parallel,
    /// `norm(x + f(x))`, for attention and then for the MLP.
    PostNorm,
}

#[derive(Clone, Copy)]
pub(super) struct LayerKind {
    pub attention: Attention,
    /// An index into [`Architecture::ropes`]. `None` for a layer without rotary positions.
    pub rope: Option<usize>,
}

/// Constant multipliers.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    pub embedding: f32,
    /// For the outputs of attention and the MLP, before they join the residual stream.
    pub residual: f32,
    pub logits: f32,
}

/// Which linear layers have a bias.
#[derive(Clone, Copy)]
pub(super) struct Biases {
    pub qkv: bool,
    pub attention_out: bool,
    pub mlp: bool,
}

/// The tables whose sum is the first layer's input, named as in [`Names`].
#[derive(Default)]
pub(super) struct Embeddings {
    pub tokens: &'static str,
    /// Token type embeddings, which tell the two texts of a pair apart.
    pub segments: Option<&'static str>,
    pub segment_count: usize,
    /// Learned absolute positions.
    pub positions: Option<&'static str>,
    /// RoBERTa's padding id. It is the position of every padding Token, and the others start after it.
    pub padding: Option<u32>,
    /// A norm of the sum.
    pub norm: Option<&'static str>,
}

impl Embeddings {
    pub fn first_position(&self) -> usize {
        self.padding.map_or(0, |id| id as usize + 1)
    }
}

/// The names of the backbone's tensors in a checkpoint, without `.weight` or `.bias`.
#[derive(Default)]
pub(super) struct Names {
    /// The prefix of all the others. A Model that was saved without its head has none.
    pub root: &'static str,
    /// Whether linear layers are stored inputs by outputs, as GPT-2's `Conv1D` is.
    pub is_transposed: bool,
    pub final_norm: Option<&'static str>,
    /// The names below follow `{layers}.{index}.`.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The parts of the fused projection, each with its number of outputs.
    pub qkv: Vec<(&'static str, usize)>,
    /// See [`Projection::stored_row`].
    pub qkv_rows: Option<StoredRow>,
    /// Norms of each head's queries and of its keys, before the rotation.
    pub qk_norms: Option<[&'static str; 2]>,
    pub attention_out: &'static str,
    /// A norm of attention's output, before it joins the residual stream.
    pub attention_out_norm: Option<&'static str>,
    pub mlp_norm: &'static str,
    pub mlp_gate: Option<&'static str>,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
    /// A norm of the MLP's output, before it joins the residual stream.
    pub mlp_out_norm: Option<&'static str>,
}

/// What reads the backbone's hidden states. Its tensors' names do not take [`Names::root`].
#[derive(Clone, Copy)]
pub(super) enum HeadKind {
    /// Logits. The checkpoint may use any one of the `names`.
    LanguageModel { names: &'static [&'static str], tied: bool },
    /// A vector for each text.
    Pooling,
    /// A score for each text.
    Classifier { dense: &'static str, out: &'static str },
}

/// The linear layers of one transformer layer.
pub(super) struct Projections<'a> {
    pub qkv: Projection<'a>,
    pub attention_out: Projection<'a>,
    pub mlp_up: Projection<'a>,
    pub mlp_down: Projection<'a>,
    pub mlp_gate: Option<Projection<'a>>,
}

impl<'a> Projections<'a> {
    pub fn iter(&self) -> impl Iterator<Item = &Projection<'a>> {
        let Self { qkv, attention_out, mlp_up, mlp_down, mlp_gate } = self;
        [qkv, attention_out, mlp_up, mlp_down].into_iter().chain(mlp_gate)
    }
}

impl Architecture {
    /// A plain causal transformer, in which a family overrides what differs. Every layer uses rope 0.
    pub fn new(limits: Limits, shape: KvShape) -> Self {
        let attention = Attention::causal(1.0 / (shape.head_size as f32).sqrt());
        Self {
            limits,
            shape,
            inner: 4 * limits.width,
            activation: Activation::TanhGelu,
            norm: NormKind::Layer,
            epsilon: 1e-5,
            residual: Residual::PreNorm,
            layers: vec![LayerKind { attention, rope: Some(0) }; shape.layers],
            ropes: Vec::new(),
            scales: Scales { embedding: 1.0, residual: 1.0, logits: 1.0 },
            biases: Biases { qkv: true, attention_out: true, mlp: true },
            embeddings: Embeddings::default(),
            names: Names::default(),
            head: HeadKind::Pooling,
        }
    }

    pub fn kind(&self) -> ModelKind {
        match self.head {
            HeadKind::LanguageModel { .. } => ModelKind::Generator,
            HeadKind::Pooling => ModelKind::Embedder,
            HeadKind::Classifier { .. } => ModelKind::Reranker,
        }
    }

    pub fn is_causal(&self) -> bool {
        self.layers.iter().all(|layer| layer.attention.mask != AttentionMask::Bidirectional)
    }

    /// The number of weights in the linear layers and the Token embeddings, which is nearly all of them.
    pub fn parameters(&self) -> f64 {
        let Self { limits, shape, inner, names, .. } = self;
        let mlp = inner * (2 + usize::from(names.mlp_gate.is_some()));
        let each_layer = (shape.qkv_width() + shape.width() + mlp) as f64;
        limits.width as f64 * (shape.layers as f64 * each_layer + limits.vocabulary as f64)
    }

    pub fn needs(&self, has_adapters: bool) -> Needs {
        let is_basic = !has_adapters
            && matches!(self.activation, Activation::TanhGelu | Activation::SwiGlu)
            && self.layers.iter().all(|layer| layer.attention.mask == AttentionMask::Causal)
            && self.names.attention_out_norm.or(self.names.mlp_out_norm).is_none()
            && [self.scales.embedding, self.scales.residual] == [1.0; 2];
        Needs { head_size: self.shape.head_size, is_basic }
    }

    /// Where the backbone's tensors are in `file`: under [`Names::root`], or else at the top.
    pub fn root<'a>(&self, file: &Reader<'a>) -> Reader<'a> {
        // Tied Token embeddings may be stored under the head's name alone, so they are the second choice.
        let is_bare = file.has(self.names.final_norm.unwrap_or(self.embeddings.tokens));
        file.under(if is_bare { "" } else { self.names.root })
    }

    pub fn projections(&self) -> Projections<'_> {
        let Self { limits: Limits { width, .. }, shape, inner, ref names, biases, .. } = *self;
        let order =
            if names.is_transposed { Order::InputsByOutputs } else { Order::OutputsByInputs };
        let one = |name, inputs, outputs, biased| Projection {
            biased,
            order,
            ..Projection::plain(name, inputs, outputs)
        };
        Projections {
            qkv: Projection {
                parts: names.qkv.clone(),
                inputs: width,
                biased: biases.qkv,
                order,
                stored_row: names.qkv_rows.as_ref(),
            },
            attention_out: one(names.attention_out, shape.width(), width, biases.attention_out),
            mlp_up: one(names.mlp_up, width, inner, biases.mlp),
            mlp_down: one(names.mlp_down, inner, width, biases.mlp),
            mlp_gate: names.mlp_gate.map(|name| one(name, width, inner, biases.mlp)),
        }
    }
}
