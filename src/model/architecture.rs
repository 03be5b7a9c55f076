//! Everything in which one family's network differs from another's.

use super::head::{ClassifierLayout, LmHeadNames};
use super::network::rope::Frequencies;
use super::weights::checkpoint::StoredRow;
use super::weights::reader::{Projection, Reader};
use crate::ops::{Attention, AttentionMask, KvShape, Needs, RecurrentShape};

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
    /// The heads of attention. A layer may have another head size.
    pub shape: KvShape,
    /// The MLP's intermediate size.
    pub inner: usize,
    pub activation: Activation,
    pub norm: NormKind,
    pub epsilon: f32,
    /// Whether each head's values get an RMS norm without gains.
    pub has_value_norm: bool,
    pub residual: Residual,
    /// One for each layer.
    pub layers: Vec<LayerKind>,
    pub ropes: Vec<Frequencies>,
    /// Whether an embedder's `max_seq_length` may exceed the context.
    pub extrapolates: bool,
    pub scales: Scales,
    pub biases: Biases,
    pub embeddings: Embeddings,
    pub per_layer: Option<PerLayerInputs>,
    pub names: Names,
    /// `None` for a family of encoders.
    pub lm_head: Option<LmHeadNames>,
    pub classifier: ClassifierLayout,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activation {
    TanhGelu,
    ErfGelu,
    SwiGlu,
    /// With GELU in its tanh form.
    GeGlu,
    ErfGeGlu,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NormKind {
    /// LayerNorm, with a bias.
    Layer,
    UnbiasedLayer,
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
    pub mixer: Mixer,
    /// The layer's MLP is this many times [`Architecture::inner`] wide.
    pub mlp_factor: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Mixer {
    Attention(AttentionLayer),
    Recurrent(RecurrentShape),
}

#[derive(Clone, Copy)]
pub(super) struct AttentionLayer {
    pub attention: Attention,
    /// An index into [`Architecture::ropes`]. `None` for a layer without rotary positions.
    pub rope: Option<usize>,
    pub head_size: usize,
    /// The earlier layer whose keys and values this layer attends to, having none of its own.
    pub reads: Option<usize>,
}

impl LayerKind {
    pub fn attention(&self) -> Option<AttentionLayer> {
        if let Mixer::Attention(layer) = self.mixer { Some(layer) } else { None }
    }

    pub fn stores_kv(&self) -> bool {
        self.attention().is_some_and(|layer| layer.reads.is_none())
    }

    /// Whether the layer puts nothing into the KV Cache.
    pub fn only_reads(&self) -> bool {
        self.attention().is_some_and(|layer| layer.reads.is_some())
    }
}

/// Where the gates are stored whose sigmoid multiplies attention's output.
#[derive(Clone, Copy)]
pub(super) enum AttentionGate {
    /// A linear layer of this name has one for each head.
    ByHead(&'static str),
    /// Each head's queries are followed by as many gates. Only a head's first `rotary_size` dimensions rotate.
    InQueries { rotary_size: usize },
}

/// Per-layer embeddings, named as in [`Names`].
#[derive(Clone, Copy)]
pub(super) struct PerLayerInputs {
    pub width: usize,
    /// The rows of the `table`.
    pub tokens: usize,
    pub table: &'static str,
    pub projection: &'static str,
    pub norm: &'static str,
    /// These three are in each layer.
    pub gate: &'static str,
    pub out: &'static str,
    pub out_norm: &'static str,
}

/// A recurrent layer's tensors, named as in [`Names`].
#[derive(Default)]
pub(super) struct RecurrentNames {
    /// The parts of an input row: see [`RecurrentKind`](crate::ops::RecurrentKind).
    pub inputs: &'static [&'static str],
    pub convolution: &'static str,
    pub out: &'static str,
    /// The rest is a delta net's. `rates` and `rate_biases` are whole names.
    pub rates: &'static str,
    /// Whether a rate `r` is stored as `ln(−r)`.
    pub has_log_rates: bool,
    pub rate_biases: &'static str,
    pub norm: &'static str,
}

/// Constant multipliers.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    pub embedding: f32,
    /// For the outputs of attention and the MLP, before they join the residual stream.
    pub residual: f32,
    pub logits: f32,
    /// A logit becomes `cap × tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
}

/// Which linear layers have a bias.
#[derive(Clone, Copy, Default)]
pub(super) struct Biases {
    pub qkv: bool,
    pub attention_out: bool,
    pub mlp: bool,
    /// Those around a short convolution, and the convolution itself.
    pub recurrent: bool,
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
    /// MPNet's table of biases for attention's scores, by bucket of distance and by head.
    pub relative_bias: Option<&'static str>,
    /// The names below follow `{layers}.{index}.`.
    pub layers: &'static str,
    /// The norm of any mixer's input.
    pub attention_norm: &'static str,
    /// Whether layer 0 lacks that norm.
    pub skips_first_norm: bool,
    /// One fused projection, or those of queries, keys and values.
    pub qkv: &'static [&'static str],
    /// See [`Projection::stored_row`].
    pub qkv_rows: Option<StoredRow>,
    /// Norms of each head's queries and of its keys, before the rotation.
    pub qk_norms: Option<[&'static str; 2]>,
    pub attention_gate: Option<AttentionGate>,
    pub attention_out: &'static str,
    pub recurrent: RecurrentNames,
    /// A norm of any mixer's output, before it joins the residual stream.
    pub attention_out_norm: Option<&'static str>,
    pub mlp_norm: &'static str,
    /// If this equals `mlp_up`, that tensor has the gate's rows first.
    pub mlp_gate: Option<&'static str>,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
    /// A norm of the MLP's output, before it joins the residual stream.
    pub mlp_out_norm: Option<&'static str>,
    /// The whole name of a number that multiplies the layer's output.
    pub layer_scalar: Option<&'static str>,
}

impl Architecture {
    /// A plain causal transformer, in which a family overrides what differs. Every layer uses rope 0.
    pub fn new(limits: Limits, shape: KvShape) -> Self {
        let attention = Attention::causal(1.0 / (shape.head_size as f32).sqrt());
        let layer =
            AttentionLayer { attention, rope: Some(0), head_size: shape.head_size, reads: None };
        Self {
            limits,
            shape,
            inner: 4 * limits.width,
            activation: Activation::TanhGelu,
            norm: NormKind::Layer,
            epsilon: 1e-5,
            has_value_norm: false,
            residual: Residual::PreNorm,
            layers: vec![LayerKind { mixer: Mixer::Attention(layer), mlp_factor: 1 }; shape.layers],
            ropes: Vec::new(),
            extrapolates: false,
            scales: Scales { embedding: 1.0, residual: 1.0, logits: 1.0, logit_cap: None },
            biases: Biases { qkv: true, attention_out: true, mlp: true, recurrent: false },
            embeddings: Embeddings::default(),
            per_layer: None,
            names: Names::default(),
            lm_head: None,
            classifier: ClassifierLayout::OF_DECODERS,
        }
    }

    /// Each layer that attends, with its index.
    pub fn attention_layers(&mut self) -> impl Iterator<Item = (usize, &mut AttentionLayer)> {
        self.layers.iter_mut().enumerate().filter_map(|(index, layer)| match &mut layer.mixer {
            Mixer::Attention(layer) => Some((index, layer)),
            Mixer::Recurrent(_) => None,
        })
    }

    /// The heads of a `layer`'s own projection.
    pub fn shape_of(&self, layer: AttentionLayer) -> KvShape {
        let kv_heads = if layer.reads.is_some() { 0 } else { self.shape.kv_heads };
        KvShape { head_size: layer.head_size, kv_heads, ..self.shape }
    }

    pub fn is_causal(&self) -> bool {
        let mut layers = self.layers.iter().filter_map(LayerKind::attention);
        layers.all(|layer| layer.attention.mask.is_causal())
    }

    /// The number of weights in the linear layers and the Token embeddings, which is nearly all that is loaded.
    pub fn parameters(&self) -> f64 {
        let size = |linear: &Projection| linear.inputs as f64 * linear.outputs as f64;
        let layer = |index| self.projections(index).iter().map(size).sum::<f64>();
        (0..self.layers.len()).map(layer).sum::<f64>()
            + (self.limits.width * self.limits.vocabulary) as f64
    }

    pub fn needs(&self, has_adapters: bool) -> Needs {
        let is_plain = |layer: &LayerKind| {
            layer.attention().is_some_and(|layer| layer.attention.mask == AttentionMask::Causal)
        };
        let is_basic = !has_adapters
            && matches!(self.activation, Activation::TanhGelu | Activation::SwiGlu)
            && self.layers.iter().all(is_plain)
            && self.names.attention_gate.is_none()
            && self.names.attention_out_norm.or(self.names.mlp_out_norm).is_none()
            && [self.scales.embedding, self.scales.residual] == [1.0; 2];
        let sizes = self.layers.iter().filter_map(|layer| Some(layer.attention()?.head_size));
        Needs { head_size: sizes.max().unwrap_or(0), is_basic }
    }

    /// Where the backbone's tensors are in `file`: under [`Names::root`], or else at the top.
    pub fn root<'a>(&self, file: &Reader<'a>) -> Reader<'a> {
        // Tied Token embeddings may be stored under the head's name alone, so they are the second choice.
        let is_bare = file.has(self.names.final_norm.unwrap_or(self.embeddings.tokens));
        file.under(if is_bare { "" } else { self.names.root })
    }

    /// Where the tensors of layer `index` are, under the backbone's `root`.
    pub fn layer<'a>(&self, root: &Reader<'a>, index: usize) -> Reader<'a> {
        root.under(&format!("{}.{index}.", self.names.layers))
    }
}
