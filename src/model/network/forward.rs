//! What goes into a forward pass.

use super::head::OutputKind;
use crate::ops::{SlotMapping, Weights};

/// One sequence's part of a forward pass.
pub(crate) struct SequenceInput {
    /// Tokens that are not cached yet.
    pub tokens: Vec<u32>,
    /// The sequence's block table, with room for `tokens`.
    pub blocks: Vec<u32>,
    /// The position of the first of `tokens`.
    pub start: usize,
    /// What is wanted of each of its last positions.
    pub outputs: Vec<OutputKind>,
    pub adapter: Option<usize>,
}

/// The inputs of a pass, flattened to a row for each Token.
#[derive(Default)]
pub(in crate::model) struct ForwardBatch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// The rows whose hidden state is needed.
    pub wanted: Vec<u32>,
    /// Each row's, or none if no row has one.
    pub adapters: Vec<Option<usize>>,
    pub weights: Weights,
}

impl ForwardBatch {
    pub fn new(inputs: &[SequenceInput], weights: Weights) -> (Self, Vec<SlotMapping>) {
        let (mut batch, mut mappings) = (Self { weights, ..Self::default() }, Vec::new());
        if inputs.iter().any(|input| input.adapter.is_some()) {
            let each = inputs.iter().flat_map(|input| input.tokens.iter().map(|_| input.adapter));
            batch.adapters = each.collect();
        }
        for input in inputs {
            let positions = input.start..input.start + input.tokens.len();
            batch.tokens.extend(&input.tokens);
            batch.positions.extend(positions.clone().map(|position| position as u32));
            let end = batch.tokens.len() as u32;
            batch.wanted.extend(end - input.outputs.len() as u32..end);
            mappings.push(SlotMapping { positions, blocks: input.blocks.clone() });
        }
        (batch, mappings)
    }
}
