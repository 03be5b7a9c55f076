//! All in which one family's decoder differs from another's.

use super::network::rope::Frequencies;
use super::weights::reader::{Projection, StoredRow};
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
    /// The width inside the MLP.
    pub inner: usize,
    pub activation: Activation,
    pub norm: NormKind,
    pub epsilon: f32,
    /// One for each layer.
    pub layers: Vec<LayerKind>,
    pub ropes: Vec<Frequencies>,
    /// Whether the MLP reads a layer's input, and not what attention made of it.
    pub parallel_residual: bool,
    pub scales: Scales,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub tied: bool,
    pub names: Names,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activation {
    TanhGelu,
    ErfGelu,
    /// These two have a gate.
    SwiGlu,
    GeGlu,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NormKind {
    /// With a bias.
    Layer,
    Rms,
    /// An RMS norm whose gains are stored less 1.
    ZeroCentredRms,
}

#[derive(Clone, Copy)]
pub(super) struct LayerKind {
    pub attention: Attention,
    /// Which of [`Architecture::ropes`] turns its queries and keys.
    pub rope: Option<usize>,
}

/// What each of these is multiplied by.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    pub embedding: f32,
    /// What attention and the MLP add to the hidden state.
    pub residual: f32,
    pub logits: f32,
}

impl Scales {
    pub const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits: 1.0 };
}

/// Where the weights are in a checkpoint, without `.weight` or `.bias`.
pub(super) struct Names {
    /// What comes before all but the head, unless the Model was saved without its head.
    pub root: &'static str,
    pub order: Order,
    /// Any one of these.
    pub head: &'static [&'static str],
    pub embedding: &'static str,
    /// A table of learned positions.
    pub positions: Option<&'static str>,
    pub final_norm: &'static str,
    /// The rest follow this and a layer's number.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The parts of the projection, each with its outputs.
    pub qkv: Vec<(&'static str, usize)>,
    /// See [`Projection::stored_row`].
    pub qkv_rows: Option<StoredRow>,
    /// Norms of each head's queries and keys, before the rotation.
    pub head_norms: Option<[&'static str; 2]>,
    pub attention_out: &'static str,
    pub mlp_norm: &'static str,
    pub mlp_gate: Option<&'static str>,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
    /// Norms of what attention and the MLP give, before it is added.
    pub output_norms: Option<[&'static str; 2]>,
}

impl Architecture {
    /// The weights in its linear layers and one embedding, which are nearly all.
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
            && self.names.output_norms.is_none()
            && [self.scales.embedding, self.scales.residual] == [1.0; 2];
        Needs { head_size: self.shape.head_size, is_basic }
    }

    /// A layer's linear layers: for attention in and out, the MLP up and down, and any gate.
    pub fn projections(&self) -> ([Projection<'_>; 4], Option<Projection<'_>>) {
        let Self { limits: Limits { width, .. }, shape, inner, ref names, mlp_bias, .. } = *self;
        let one = |name, inputs, outputs, biased| Projection {
            parts: vec![(name, outputs)],
            inputs,
            biased,
            order: names.order,
            stored_row: None,
        };
        let (parts, stored_row) = (names.qkv.clone(), names.qkv_rows.as_ref());
        let always = [
            Projection { parts, stored_row, ..one("", width, 0, self.qkv_bias) },
            one(names.attention_out, shape.width(), width, self.out_bias),
            one(names.mlp_up, width, inner, mlp_bias),
            one(names.mlp_down, inner, width, mlp_bias),
        ];
        (always, names.mlp_gate.map(|name| one(name, width, inner, mlp_bias)))
    }
}
