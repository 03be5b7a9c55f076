//! The output head: from hidden states to what each row wants of them.

use std::ops::{Deref, Range};
use std::rc::Rc;

use candle_core::Tensor;

use crate::error::Result;
use crate::ops::{self, Pass, Table, Weights};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OutputKind<'a> {
    /// The likeliest Token. With a mask, which has a flag for each, the likeliest that is allowed.
    Argmax { allowed: Option<&'a [bool]> },
    /// Every Token's logit, unmasked, as scores need them.
    Logits,
}

impl OutputKind<'_> {
    pub const ARGMAX: Self = Self::Argmax { allowed: None };

    fn allows(self, token: u32) -> bool {
        !matches!(self, Self::Argmax { allowed: Some(mask) } if !mask[token as usize])
    }

    fn take_from(self, logits: Logits) -> Output {
        let Self::Argmax { .. } = self else { return Output::Logits(logits) };
        let better = |best, id| if logits[id as usize] > logits[best as usize] { id } else { best };
        Output::Argmax(ops::argmax(&logits).and_then(|best| match self.allows(best) {
            true => Some(best),
            false => (0..logits.len() as u32).filter(|&id| self.allows(id)).reduce(better),
        }))
    }
}

/// What the Model gives for one position.
#[derive(Debug, PartialEq)]
pub(crate) enum Output {
    /// `None` if a logit was not finite, or no Token was allowed.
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

pub(super) struct Head<'a> {
    pub table: &'a dyn Table,
    /// See [`Profile::free_head_rows`](ops::Profile::free_head_rows).
    pub free_rows: usize,
    pub weights: Weights,
}

impl Head<'_> {
    /// An output for each row of `hidden`. Rows that want an argmax take the table's short cut to it,
    /// and only the others pay for logits.
    pub fn run(
        &self,
        pass: &mut dyn Pass,
        hidden: &Tensor,
        kinds: &[OutputKind],
    ) -> Result<Vec<Output>> {
        let mut select = |rows: &[u32]| match rows.len() == kinds.len() {
            true => Ok(hidden.clone()),
            false => pass.select_rows(hidden, rows),
        };
        let (mut greedy, mut rest): (Vec<u32>, Vec<u32>) =
            (0..kinds.len() as u32).partition(|&row| kinds[row as usize] != OutputKind::Logits);
        if !rest.is_empty() && kinds.len() <= self.free_rows {
            rest.append(&mut greedy);
        }
        let mut outputs: Vec<Output> = kinds.iter().map(|_| Output::Argmax(None)).collect();
        if !greedy.is_empty() {
            let winners = self.table.argmax(&select(&greedy)?, self.weights)?;
            for (row, winner) in greedy.into_iter().zip(winners) {
                outputs[row as usize] = Output::Argmax(winner);
                rest.extend(winner.filter(|&id| !kinds[row as usize].allows(id)).map(|_| row));
            }
        }
        if !rest.is_empty() {
            rest.sort_unstable();
            let all = Rc::new(self.table.logits(&select(&rest)?, self.weights)?);
            let width = all.len() / rest.len();
            for (at, row) in rest.into_iter().enumerate() {
                let logits = Logits(Rc::clone(&all), at * width..(at + 1) * width);
                outputs[row as usize] = kinds[row as usize].take_from(logits);
            }
        }
        Ok(outputs)
    }
}
