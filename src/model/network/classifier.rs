//! The classification head of a cross-encoder: a dense layer, tanh, and a projection to one logit.

use candle_core::Tensor;

use crate::error::Result;
use crate::model::architecture::{Architecture, HeadKind};
use crate::model::weights::reader::{Projection, Reader};
use crate::ops::{Epilogue, Linear, Pass, Weights};

pub(in crate::model) struct Classifier {
    dense: Box<dyn Linear>,
    out: Box<dyn Linear>,
}

impl Classifier {
    /// `None` if the `architecture` has another head.
    pub fn load(architecture: &Architecture, file: &Reader) -> Result<Option<Self>> {
        let HeadKind::Classifier { dense, out } = architecture.head else { return Ok(None) };
        let width = architecture.limits.width;
        Ok(Some(Self {
            dense: file.linear(&Projection::plain(dense, width, width))?,
            out: file.linear(&Projection::plain(out, width, 1))?,
        }))
    }

    pub fn run(&self, pass: &mut dyn Pass, hidden: &Tensor) -> Result<Tensor> {
        let x = self.dense.forward(hidden, Epilogue::Keep, Weights::Exact)?;
        // Candle's tanh is the system's, whose bits differ between systems.
        let values = pass.read(&x)?.into_iter().map(libm::tanhf).collect();
        self.out.forward(&pass.write(values, &x)?, Epilogue::Keep, Weights::Exact)
    }
}
