//! The short convolution and the gated delta net in plain Candle, one position at a time.

use std::collections::BTreeMap;

use candle_core::{D, DType, Tensor};

use crate::error::Result;
use crate::ops::{DeltaShape, Recurrence, RecurrentKind, SlotMapping};

/// One sequence's memory in one layer.
#[derive(Clone, Default)]
pub(super) struct State {
    /// The convolution's input at the latest positions.
    inputs: BTreeMap<usize, Tensor>,
    /// A delta net's `[value head, key dimension, value dimension]` at the settled position.
    settled: Option<Tensor>,
}

impl State {
    /// The layer's output for the sequence's new rows `x`.
    pub fn forward(
        &mut self,
        layer: &Recurrence,
        mapping: &SlotMapping,
        x: &Tensor,
    ) -> Result<Tensor> {
        let (shape, SlotMapping { positions: new, state: slot, .. }) = (layer.shape, mapping);
        let (channels, device) = (shape.channels(), x.device());
        let part = |index: usize| x.narrow(1, index * channels, channels);
        let inputs = match shape.kind {
            RecurrentKind::ShortConvolution { .. } => (part(0)? * part(2)?)?,
            RecurrentKind::GatedDelta(_) => part(0)?,
        };
        for (row, position) in new.clone().enumerate() {
            self.inputs.insert(position, inputs.get(row)?.force_contiguous()?);
        }
        let taps = Tensor::from_slice(&layer.taps, (shape.taps, channels), device)?;
        let bias = Tensor::new(&layer.bias[..], device)?;
        let convolved = |position: usize| -> Result<Tensor> {
            let seen = self.inputs.range((position + 1).saturating_sub(shape.taps)..=position);
            let seen = Tensor::stack(&Vec::from_iter(seen.map(|(_, input)| input)), 0)?;
            let count = seen.dim(0)?;
            Ok(((seen * taps.narrow(0, shape.taps - count, count)?)?.sum(0)? + &bias)?)
        };
        let output = match shape.kind {
            RecurrentKind::ShortConvolution { .. } => {
                (Tensor::stack(&new.clone().map(convolved).collect::<Result<Vec<_>>>()?, 0)?
                    * part(1)?)?
            }
            RecurrentKind::GatedDelta(delta) => {
                let sizes = (delta.value_heads, delta.key_size, delta.value_size);
                let mut state = match self.settled.clone().filter(|_| slot.from > 0) {
                    Some(state) => state,
                    None => Tensor::zeros(sizes, DType::F32, device)?,
                };
                let (mut outputs, mut settled) = (Vec::new(), state.clone());
                for position in slot.from..new.end {
                    let output = delta_step(layer, delta, &mut state, &convolved(position)?)?;
                    outputs.extend((position >= new.start).then_some(output));
                    if position < slot.to {
                        settled = state.clone();
                    }
                }
                self.settled = Some(settled);
                gated_norm(layer, delta, &Tensor::stack(&outputs, 0)?, x)?
            }
        };
        self.inputs.retain(|&position, _| position + shape.taps > slot.to && position < new.end);
        Ok(output)
    }
}

/// Updates the `state` with one convolved `row`, and returns `[value head, value dimension]`.
fn delta_step(
    layer: &Recurrence,
    shape: DeltaShape,
    state: &mut Tensor,
    row: &Tensor,
) -> Result<Tensor> {
    let DeltaShape { key_heads, value_heads: heads, key_size, value_size, .. } = shape;
    let unit = |start: usize| -> Result<Tensor> {
        let x =
            row.narrow(0, start, shape.key_width())?.silu()?.reshape((key_heads, 1, key_size))?;
        let x = x.broadcast_div(&(x.sqr()?.sum_keepdim(2)? + 1e-6)?.sqrt()?)?;
        Ok(x.repeat((1, heads / key_heads, 1))?.reshape((heads, key_size, 1))?)
    };
    let (query, key) = ((unit(0)? / (key_size as f64).sqrt())?, unit(shape.key_width())?);
    let value = row.narrow(0, 2 * shape.key_width(), shape.value_width())?.silu()?;
    let gate = |index: usize| row.narrow(0, shape.convolved() + index * heads, heads);
    let each_head = |x: Tensor| x.reshape((heads, 1, 1));
    let time = (gate(1)? + Tensor::new(&layer.rate_biases[..], row.device())?)?;
    let time = (time.relu()? + (time.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
    let decay = (time * Tensor::new(&layer.rates[..], row.device())?)?.exp()?;
    let decayed = state.broadcast_mul(&each_head(decay)?)?;
    let error =
        (value.reshape((heads, 1, value_size))? - decayed.broadcast_mul(&key)?.sum_keepdim(1)?)?;
    let change = error.broadcast_mul(&each_head(candle_nn::ops::sigmoid(&gate(0)?)?)?)?;
    *state = (decayed + key.broadcast_mul(&change)?)?;
    Ok(state.broadcast_mul(&query)?.sum(1)?)
}

/// Normalises each head of `mixed`, and multiplies it by the SiLU of the gates at the end of the rows `x`.
fn gated_norm(layer: &Recurrence, shape: DeltaShape, mixed: &Tensor, x: &Tensor) -> Result<Tensor> {
    let normed = candle_nn::ops::rms_norm(
        mixed,
        &Tensor::new(&layer.gains[..], x.device())?,
        layer.epsilon,
    )?;
    let gates = x.narrow(1, layer.shape.channels(), shape.value_width())?.reshape(mixed.shape())?;
    let mut order = Vec::from_iter(0..shape.value_heads as u32);
    order.sort_by_key(|&head| shape.output_head(head as usize));
    let gated = (normed * gates.silu()?)?.index_select(&Tensor::new(order, x.device())?, 1)?;
    Ok(gated.flatten_from(D::Minus2)?)
}
