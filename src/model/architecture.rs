//! All in which one family's decoder differs from another's.

use super::checkpoint::Checkpoint;
use super::rope::Frequencies;
use crate::ops::{KvShape, Order};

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
    /// Layer norms, with a bias, or else RMS norms.
    pub layer_norm: bool,
    pub epsilon: f32,
    pub rope: Option<Frequencies>,
    pub scale_by_head_size: bool,
    pub scale_by_depth: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub tied: bool,
    pub names: Names,
}

/// Where the weights are in a checkpoint, without `.weight` or `.bias`.
pub(super) struct Names {
    /// What a checkpoint puts before all of these.
    pub root: fn(&Checkpoint) -> &'static str,
    pub order: Order,
    pub embedding: &'static str,
    /// A table of learned positions.
    pub positions: Option<&'static str>,
    pub final_norm: &'static str,
    /// The rest follow this and a layer's number.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The parts of the projection, each with its outputs.
    pub qkv: Vec<(&'static str, usize)>,
    /// Norms of each head's queries and keys, before the rotation.
    pub head_norms: Option<[&'static str; 2]>,
    pub attention_out: &'static str,
    pub mlp_norm: &'static str,
    /// With one the MLP is SwiGLU, and otherwise it has a GELU.
    pub mlp_gate: Option<&'static str>,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
}

impl Architecture {
    /// The weights in its linear layers and one embedding, which are nearly all.
    pub fn parameters(&self) -> f64 {
        let Self { limits, shape, inner, names, .. } = self;
        let mlp = inner * (2 + usize::from(names.mlp_gate.is_some()));
        let each_layer = (shape.qkv_width() + shape.width() + mlp) as f64;
        limits.width as f64 * (shape.layers as f64 * each_layer + limits.vocabulary as f64)
    }

    pub fn attention_scale(&self, layer: usize) -> f32 {
        let by_size = if self.scale_by_head_size { self.shape.head_size } else { 1 };
        let by_depth = if self.scale_by_depth { layer + 1 } else { 1 };
        1.0 / ((by_size as f32).sqrt() * by_depth as f32)
    }
}
