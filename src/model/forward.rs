//! The one call that runs a Model.

use std::{
    ops::{Deref, Range},
    rc::Rc,
};

use candle_core::Tensor;

use super::{KvCache, Model};
use crate::{
    error::Result,
    ops::{self, Attention, Weights},
};

/// The spans of a pass, flattened.
#[derive(Default)]
pub(super) struct Rows {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// The rows whose output is needed.
    pub wanted: Vec<u32>,
    pub weights: Weights,
}

impl Rows {
    /// The wanted rows of the residual and of attention's output. After the last layer's keys and values
    /// are stored, only those matter.
    pub fn keep_wanted(
        &self,
        attention: &mut dyn Attention,
        x: &Tensor,
        mixed: &Tensor,
    ) -> Result<Option<(Tensor, Tensor)>> {
        if self.wanted.is_empty() {
            return Ok(None);
        }
        Ok(Some((attention.keep_rows(x, &self.wanted)?, attention.keep_rows(mixed, &self.wanted)?)))
    }
}

/// One sequence's part of a forward pass.
pub(crate) struct Span<'a> {
    /// Tokens that are not cached yet. The cache must have room for them.
    pub tokens: Vec<u32>,
    pub cache: &'a KvCache,
    /// The position of the first of `tokens`.
    pub start: usize,
    /// How many trailing positions need output.
    pub outputs: usize,
    pub want: Want,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Want {
    Argmax,
    Logits,
}

/// What the Model gives for one position.
#[derive(Debug, PartialEq)]
pub(crate) enum Output {
    /// `None` if a logit was not finite.
    Argmax(Option<u32>),
    Logits(Logits),
}

impl Output {
    pub fn logits(&self) -> Option<&[f32]> {
        match self {
            Self::Argmax(_) => None,
            Self::Logits(row) => Some(row),
        }
    }
}

/// One row of a pass's logits, which are too large to copy.
#[derive(Debug, PartialEq)]
pub(crate) struct Logits(Rc<Vec<f32>>, Range<usize>);

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0[self.1.clone()]
    }
}

impl Model {
    /// One pass: writes each span's keys and values by position and returns its outputs. No cache
    /// grows longer; committing is the caller's choice.
    pub(crate) fn forward(
        &self,
        attention: &mut dyn Attention,
        spans: &[Span],
        weights: Weights,
    ) -> Result<Vec<Vec<Output>>> {
        let mut rows = Rows { weights, ..Rows::default() };
        let (mut placements, mut wants) = (Vec::new(), Vec::new());
        for span in spans {
            let positions = span.start..span.start + span.tokens.len();
            rows.tokens.extend(&span.tokens);
            rows.positions.extend(positions.clone().map(|position| position as u32));
            let end = rows.tokens.len() as u32;
            rows.wanted.extend(end - span.outputs as u32..end);
            wants.extend(std::iter::repeat_n(span.want, span.outputs));
            placements.push(span.cache.placement(positions));
        }

        attention.begin(placements)?;
        let outputs = match self.network.hidden(&rows, attention)? {
            Some(hidden) => self.outputs(&hidden, &wants, weights)?,
            None => Vec::new(),
        };
        attention.end()?;
        let mut outputs = outputs.into_iter();
        Ok(spans.iter().map(|span| outputs.by_ref().take(span.outputs).collect()).collect())
    }

    /// Applies the head once to all rows. If any row needs logits, the others' are nearly free.
    fn outputs(&self, hidden: &Tensor, wants: &[Want], weights: Weights) -> Result<Vec<Output>> {
        let head = self.network.head();
        if !wants.contains(&Want::Logits) {
            return Ok(head.argmax(hidden, weights)?.into_iter().map(Output::Argmax).collect());
        }
        let (all, width) = (Rc::new(head.logits(hidden, weights)?), self.limits().vocabulary);
        let output = |(row, want): (usize, &Want)| {
            let row = Logits(Rc::clone(&all), row * width..(row + 1) * width);
            match want {
                Want::Argmax => Output::Argmax(ops::argmax(&row)),
                Want::Logits => Output::Logits(row),
            }
        };
        Ok(wants.iter().enumerate().map(output).collect())
    }
}
