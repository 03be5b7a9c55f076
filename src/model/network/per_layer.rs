//! Per-layer embeddings: each layer's own input for a Token.
//!
//! Their table is about half of such a Model's weights, and is only looked up. So it stays in its file.

use std::f32::consts::FRAC_1_SQRT_2;

use candle_core::Tensor;

use crate::error::{InferenceError, Result};
use crate::model::architecture::{Architecture, PerLayerInputs};
use crate::model::weights::checkpoint::DetachedTensor;
use crate::model::weights::reader::Reader;
use crate::ops::{Norm, Pass, Stored};

/// A layer's input is `(norm(projection(embedding) / √hidden width) + √width × row) / √2`.
pub(super) struct PerLayerTable {
    table: DetachedTensor,
    tokens: usize,
    layers: usize,
    width: usize,
    /// Includes both constant factors.
    norm: Box<dyn Norm>,
}

impl PerLayerTable {
    pub fn load(
        architecture: &Architecture,
        inputs: &PerLayerInputs,
        root: &Reader,
    ) -> Result<Self> {
        let (PerLayerInputs { tokens, width, .. }, layers) = (*inputs, architecture.layers.len());
        let gains = root.weight(inputs.norm, &[width])?.to_vec()?;
        let gains = gains.iter().map(|gain| gain * FRAC_1_SQRT_2).collect();
        Ok(Self {
            table: root.weight(inputs.table, &[tokens, layers * width])?.detach()?,
            norm: root
                .backend
                .rms_norm(gains, architecture.epsilon * architecture.limits.width as f32)?,
            tokens,
            layers,
            width,
        })
    }

    /// The rows of these `ids`, as `[id][layer][width]`.
    pub fn read(&self, ids: &[u32]) -> Result<Vec<f32>> {
        let (length, scale) =
            (self.layers * self.width, (self.width as f32).sqrt() * FRAC_1_SQRT_2);
        let mut rows = vec![0.0; ids.len() * length];
        for (&id, row) in ids.iter().zip(rows.chunks_mut(length)) {
            if id as usize >= self.tokens {
                return Err(InferenceError::GenerationError(format!(
                    "Token {id} has no per-layer embedding"
                )));
            }
            self.table.stored().read(id as usize * length, row)?;
        }
        rows.iter_mut().for_each(|value| *value *= scale);
        Ok(rows)
    }

    /// One `layer`'s inputs, from the `rows` that were [`read`](Self::read) and the `projected` embeddings.
    pub fn inputs(
        &self,
        pass: &mut dyn Pass,
        rows: &[f32],
        layer: usize,
        projected: &Tensor,
    ) -> Result<Tensor> {
        let normed = self.norm.forward(projected)?;
        let own = Vec::from_iter(rows.chunks(self.width).skip(layer).step_by(self.layers)).concat();
        let own = pass.write(own, self.width)?;
        pass.add_scaled(&own, 1.0, Some(&normed))
    }
}
