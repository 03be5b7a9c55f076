//! The language-model head: from hidden states to each row's argmax or logits.

use std::ops::{Deref, Range};
use std::rc::Rc;

use candle_core::Tensor;

use super::backbone::{Backbone, stored_embedding};
use super::forward::OutputKind;
use crate::error::Result;
use crate::model::architecture::{Architecture, Limits};
use crate::model::weights::reader::Reader;
use crate::ops::{self, Pass, Table, TokenMask, Weights};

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
            Self::Logits | Self::Labels(_) => Output::Logits(logits),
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

/// One row of a pass's logits, which are shared because they are too large to copy.
#[derive(Debug, PartialEq)]
pub(crate) struct Logits {
    all: Rc<Vec<f32>>,
    row: Range<usize>,
}

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.all[self.row.clone()]
    }
}

pub(in crate::model) struct LmHead {
    /// `None` if the head is tied to the Token embeddings.
    untied: Option<Box<dyn Table>>,
}

impl LmHead {
    /// Of two tied tensors, a checkpoint may keep either or both. Two that differ are not tied.
    pub fn load(
        names: &[&str],
        tied: bool,
        architecture: &Architecture,
        file: &Reader,
    ) -> Result<Self> {
        let found = names.iter().find(|name| file.has(name));
        if tied && found.is_none() {
            return Ok(Self { untied: None });
        }
        let Limits { vocabulary, width, .. } = architecture.limits;
        let head = file.weight(found.unwrap_or(&names[0]), &[vocabulary, width])?;
        let is_tied = tied && head.equals(&stored_embedding(architecture, file)?)?;
        Ok(Self { untied: (!is_tied).then(|| file.table(&head)).transpose()? })
    }

    pub fn table_mut<'a>(&'a mut self, backbone: &'a mut Backbone) -> &'a mut dyn Table {
        &mut **self.untied.as_mut().unwrap_or(&mut backbone.embedding)
    }

    /// An output for each row of `hidden`. Rows that want an argmax take the table's short cut, and
    /// only the others pay for logits. `free_rows` is [`Profile::free_head_rows`](ops::Profile::free_head_rows).
    pub fn run(
        &self,
        backbone: &Backbone,
        pass: &mut dyn Pass,
        hidden: &Tensor,
        kinds: &[OutputKind],
        weights: Weights,
        free_rows: usize,
    ) -> Result<Vec<Output>> {
        let table = self.untied.as_ref().unwrap_or(&backbone.embedding);
        let cap = backbone.architecture.scales.logit_cap;
        let mut outputs: Vec<Output> =
            kinds.iter().map(|kind| Output::Argmax(kind.forced())).collect();
        for (row, kind) in kinds.iter().enumerate() {
            if let OutputKind::Labels(ids) = kind {
                let state = pass.select_rows(hidden, &[row as u32])?;
                let state = pass.read(&state)?;
                let mut logits = label_logits(&state, &pass.read(&table.embed(ids, None)?)?);
                cap.inspect(|&cap| ops::soft_cap(&mut logits, cap));
                outputs[row] =
                    Output::Logits(Logits { row: 0..logits.len(), all: Rc::new(logits) });
            }
        }
        let mut select = |rows: &[u32]| match rows.len() == kinds.len() {
            true => Ok(hidden.clone()),
            false => pass.select_rows(hidden, rows),
        };
        let open = (0..kinds.len() as u32).filter(|&row| {
            !matches!(kinds[row as usize], OutputKind::Labels(_))
                && kinds[row as usize].forced().is_none()
        });
        let (mut greedy, mut rest): (Vec<u32>, Vec<u32>) =
            open.partition(|&row| kinds[row as usize] != OutputKind::Logits);
        // A cap can round two logits to one value, and a tie goes to the lower id.
        if cap.is_some() || !rest.is_empty() && kinds.len() <= free_rows {
            rest.append(&mut greedy);
        }
        if !greedy.is_empty() {
            let masks: Vec<_> = greedy.iter().map(|&row| kinds[row as usize].mask()).collect();
            let winners = table.argmax_among(&select(&greedy)?, weights, &masks)?;
            for ((row, winner), mask) in greedy.into_iter().zip(winners).zip(masks) {
                outputs[row as usize] = Output::Argmax(winner);
                rest.extend(winner.zip(mask).filter(|(id, mask)| !mask.allows(*id)).map(|_| row));
            }
        }
        if !rest.is_empty() {
            rest.sort_unstable();
            let mut all = table.logits(&select(&rest)?, weights)?;
            cap.inspect(|&cap| ops::soft_cap(&mut all, cap));
            let all = Rc::new(all);
            let width = all.len() / rest.len();
            for (at, row) in rest.into_iter().enumerate() {
                let logits = Logits { all: Rc::clone(&all), row: at * width..(at + 1) * width };
                outputs[row as usize] = kinds[row as usize].take_from(logits);
            }
        }
        Ok(outputs)
    }
}

/// The products of a hidden `state` with some `rows` of the head. They are summed in order, and in FP64, where
/// each term is exact. So every backend and platform gets the same bits from the same state.
fn label_logits(state: &[f32], rows: &[f32]) -> Vec<f32> {
    let product = |row: &[f32]| {
        row.iter().zip(state).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
    };
    rows.chunks(state.len()).map(product).collect()
}
