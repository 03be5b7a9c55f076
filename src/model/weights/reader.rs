//! Building a backend's layers from a checkpoint's tensors.

use super::checkpoint::{Checkpoint, Stacked, StoredTensor};
use crate::error::Result;
use crate::ops::{Backend, Format, Linear, Matrix, Order, Stored, Table};

pub(in crate::model) type StoredRow = Box<dyn Fn(usize) -> usize + Send + Sync>;

/// Stored linear layers with the same input, which run as one.
pub(in crate::model) struct Projection<'a> {
    /// Each with its outputs. Several must be stored outputs by inputs.
    pub parts: Vec<(&'static str, usize)>,
    pub inputs: usize,
    pub biased: bool,
    pub order: Order,
    /// Which of the stored outputs each of ours is, if their orders differ.
    pub stored_row: Option<&'a StoredRow>,
}

impl Projection<'_> {
    /// One layer with the defaults of PyTorch's `Linear`.
    pub fn plain(name: &'static str, inputs: usize, outputs: usize) -> Self {
        let (parts, order) = (vec![(name, outputs)], Order::OutputsByInputs);
        Self { parts, inputs, biased: true, order, stored_row: None }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|(_, outputs)| outputs).sum()
    }

    /// `values`, which have a row for each stored output, in our order.
    pub fn reorder(&self, values: Vec<f32>) -> Vec<f32> {
        let Some(stored_row) = self.stored_row else { return values };
        let width = values.len() / self.outputs();
        let rows = (0..self.outputs()).flat_map(|row| &values[stored_row(row) * width..][..width]);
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
        self.checkpoint.has(&self.full_name(name, ["weight", "gamma"]))
    }

    /// The second kind is what old BERT checkpoints call a norm's.
    fn full_name(&self, name: &str, kinds: [&str; 2]) -> String {
        let [usual, old] = kinds.map(|kind| format!("{}{name}.{kind}", self.prefix));
        if self.checkpoint.has(&old) { old } else { usual }
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>> {
        self.checkpoint.tensor(&self.full_name(name, ["weight", "gamma"]), shape)
    }

    pub fn bias(&self, name: &str, length: usize) -> Result<Vec<f32>> {
        self.checkpoint.tensor(&self.full_name(name, ["bias", "beta"]), &[length])?.to_vec()
    }

    pub fn table(&self, tensor: &StoredTensor) -> Result<Box<dyn Table>> {
        self.backend.table(tensor.matrix())
    }

    pub fn linear(&self, projection: &Projection) -> Result<Box<dyn Linear>> {
        let Projection { inputs, biased, order, stored_row, .. } = *projection;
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
        let stacked = &Stacked(weights);
        let values: &dyn Stored = match stored_row {
            Some(stored_row) => &Reordered { stacked, stored_row, width: inputs },
            None => stacked,
        };
        let weight = Matrix { values, inputs, outputs: projection.outputs(), order };
        self.backend.linear(weight, biased.then(|| projection.reorder(bias)))
    }
}

/// A matrix with its rows in another order. Backends read whole rows.
struct Reordered<'a> {
    stacked: &'a Stacked<'a>,
    stored_row: &'a StoredRow,
    width: usize,
}

impl Stored for Reordered<'_> {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        let mut rows = (start / self.width..).zip(out.chunks_mut(self.width));
        rows.try_for_each(|(row, out)| self.stacked.read((self.stored_row)(row) * self.width, out))
    }

    fn format(&self) -> Format {
        self.stacked.format()
    }
}
