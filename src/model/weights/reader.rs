//! Building a backend's layers from a checkpoint's tensors.

use std::sync::Arc;

use super::checkpoint::{Checkpoint, StoredRow, StoredTensor};
use crate::error::Result;
use crate::ops::{Backend, Format, Linear, Matrix, Order, Quantization, Stored, Table};

/// Stored linear layers with the same input, which run as one.
pub(in crate::model) struct Projection {
    /// Each layer's name and number of outputs. Several parts must be stored outputs by inputs.
    pub parts: Vec<(&'static str, usize)>,
    pub inputs: usize,
    /// Fewer than the parts have, if `stored_row` picks some of their rows.
    pub outputs: usize,
    pub biased: bool,
    pub order: Order,
    /// Maps our output index to the stored one, if the orders differ.
    pub stored_row: Option<StoredRow>,
    /// Maps transformers' input index to ours, if the orders may differ. The weights have ours already.
    pub input_of: Option<StoredRow>,
    /// Whether the names follow the backbone's root, and not a layer's prefix.
    pub is_outside_layers: bool,
}

impl Projection {
    /// One layer with the defaults of PyTorch's `Linear`.
    pub fn plain(name: &'static str, inputs: usize, outputs: usize) -> Self {
        let (parts, order) = (vec![(name, outputs)], Order::OutputsByInputs);
        let (stored_row, input_of) = (None, None);
        Self {
            parts,
            inputs,
            outputs,
            biased: true,
            order,
            stored_row,
            input_of,
            is_outside_layers: false,
        }
    }

    /// Only `count` outputs, from `first` on.
    pub fn rows(self, first: usize, count: usize) -> Self {
        Self { outputs: count, stored_row: Some(Arc::new(move |row| first + row)), ..self }
    }

    /// Our rows of `values`, which have a row for each stored output.
    pub fn reorder(&self, values: Vec<f32>) -> Vec<f32> {
        let Some(stored_row) = &self.stored_row else { return values };
        let width = values.len() / self.parts.iter().map(|(_, outputs)| outputs).sum::<usize>();
        let rows = (0..self.outputs).flat_map(|row| &values[stored_row(row) * width..][..width]);
        rows.copied().collect()
    }
}

/// Reads the tensors whose names start with `prefix`.
pub(in crate::model) struct Reader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub backend: &'a dyn Backend,
    prefix: String,
}

impl<'a> Reader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, backend: &'a dyn Backend) -> Self {
        Self { checkpoint, backend, prefix: String::new() }
    }

    pub fn under(&self, more: &str) -> Self {
        Self { prefix: format!("{}{more}", self.prefix), ..*self }
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has(&self.full_name(name, "weight", "gamma"))
    }

    /// Old BERT checkpoints call a norm's weight `gamma` and its bias `beta`.
    fn full_name(&self, name: &str, suffix: &str, old_suffix: &str) -> String {
        let [usual, old] = [suffix, old_suffix].map(|end| format!("{}{name}.{end}", self.prefix));
        if self.checkpoint.has(&old) { old } else { usual }
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>> {
        self.checkpoint.tensor(&self.full_name(name, "weight", "gamma"), shape)
    }

    /// A tensor whose `name` has no suffix.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>> {
        self.checkpoint.tensor(&format!("{}{name}", self.prefix), shape)
    }

    pub fn bias(&self, name: &str, length: usize) -> Result<Vec<f32>> {
        self.checkpoint.tensor(&self.full_name(name, "bias", "beta"), &[length])?.to_vec()
    }

    pub fn table(&self, tensor: &StoredTensor) -> Result<Box<dyn Table>> {
        self.backend.table(tensor.matrix())
    }

    pub fn linear(&self, projection: &Projection) -> Result<Box<dyn Linear>> {
        let Projection { inputs, biased, order, .. } = *projection;
        let (mut weights, mut bias) = (vec![], vec![]);
        for &(name, outputs) in &projection.parts {
            weights.push(match order {
                Order::InputsByOutputs => self.weight(name, &[inputs, outputs])?,
                Order::OutputsByInputs => self.weight(name, &[outputs, inputs])?,
            });
            if biased {
                bias.extend(self.bias(name, outputs)?);
            }
        }
        let values = &Fused { projection, parts: weights };
        let weight = Matrix { values, inputs, outputs: projection.outputs, order };
        self.backend.linear(weight, biased.then(|| projection.reorder(bias)))
    }
}

/// A projection's weights: its parts concatenated, with the rows in our order.
struct Fused<'a> {
    projection: &'a Projection,
    parts: Vec<StoredTensor<'a>>,
}

impl Fused<'_> {
    /// The part that has our `row`, and the row's index there.
    fn locate(&self, row: usize) -> (&StoredTensor<'_>, usize) {
        let mut row = self.projection.stored_row.as_ref().map_or(row, |stored_row| stored_row(row));
        for (part, (_, outputs)) in self.parts.iter().zip(&self.projection.parts) {
            if row < *outputs {
                return (part, row);
            }
            row -= outputs;
        }
        unreachable!("the parts have every row")
    }

    fn read_stored(&self, mut start: usize, mut out: &mut [f32]) -> Result<()> {
        for part in &self.parts {
            let skipped = start.min(part.count());
            let (piece, rest) = out.split_at_mut(out.len().min(part.count() - skipped));
            part.read(skipped, piece)?;
            (start, out) = (start - skipped, rest);
        }
        Ok(())
    }
}

impl Stored for Fused<'_> {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        let Projection { inputs, ref stored_row, .. } = *self.projection;
        let Some(stored_row) = stored_row else { return self.read_stored(start, out) };
        // Backends read whole rows.
        let mut rows = (start / inputs..).zip(out.chunks_mut(inputs));
        rows.try_for_each(|(row, out)| self.read_stored(stored_row(row) * inputs, out))
    }

    fn format(&self) -> Format {
        let first = self.parts[0].format();
        if self.parts.iter().all(|part| part.format() == first) { first } else { Format::F32 }
    }

    fn quantization(&self, row: usize) -> Option<Quantization> {
        let (part, row) = self.locate(row);
        part.quantization(row)
    }

    fn read_blocks(&self, mut first_row: usize, mut out: &mut [u8]) -> Result<()> {
        let inputs = self.projection.inputs;
        let row_bytes = self.quantization(first_row).map_or(out.len(), |kind| kind.bytes(inputs));
        while !out.is_empty() {
            let (part, row) = self.locate(first_row);
            let rows =
                if self.projection.stored_row.is_some() { 1 } else { part.count() / inputs - row };
            let (piece, rest) = out.split_at_mut(out.len().min(rows * row_bytes));
            part.read_blocks(row, piece)?;
            (first_row, out) = (first_row + rows, rest);
        }
        Ok(())
    }
}
