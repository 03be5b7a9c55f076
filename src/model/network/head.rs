//! The output head: from hidden states to what each row wants of them.

use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::Arc;

use candle_core::Tensor;

use crate::error::Result;
use crate::ops;
use crate::ops::{Pass, Table, TokenMask, Weights};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OutputKind {
    /// The likeliest Token that is allowed.
    Argmax { allowed: Option<Arc<TokenMask>> },
    /// Every Token's logit, unmasked, as scores need them.
    Logits,
}

impl OutputKind {
    fn mask(&self) -> Option<&TokenMask> {
        if let Self::Argmax { allowed } = self { allowed.as_deref() } else { None }
    }

    /// The Token, if the mask leaves the Model no choice.
    fn forced(&self) -> Option<u32> {
        self.mask()?.only
    }

    fn take_from(&self, logits: Logits) -> Output {
        match self {
            Self::Logits => Output::Logits(logits),
            Self::Argmax { allowed: None } => Output::Argmax(ops::argmax(&logits)),
            Self::Argmax { allowed: Some(mask) } => {
                let mut logits = logits.to_vec();
                mask.apply(&mut logits);
                Output::Argmax(ops::argmax(&logits))
            }
        }
    }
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

pub(in crate::model) struct Head<'a> {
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
        let open = (0..kinds.len() as u32).filter(|&row| kinds[row as usize].forced().is_none());
        let (mut greedy, mut rest): (Vec<u32>, Vec<u32>) =
            open.partition(|&row| kinds[row as usize] != OutputKind::Logits);
        if !rest.is_empty() && kinds.len() <= self.free_rows {
            rest.append(&mut greedy);
        }
        let mut outputs: Vec<Output> =
            kinds.iter().map(|kind| Output::Argmax(kind.forced())).collect();
        if !greedy.is_empty() {
            let masks: Vec<_> = greedy.iter().map(|&row| kinds[row as usize].mask()).collect();
            let winners = self.table.argmax_among(&select(&greedy)?, self.weights, &masks)?;
            for ((row, winner), mask) in greedy.into_iter().zip(winners).zip(masks) {
                outputs[row as usize] = Output::Argmax(winner);
                rest.extend(winner.zip(mask).filter(|(id, mask)| !mask.allows(*id)).map(|_| row));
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
