//! What every architecture offers, and the choice between them.

use candle_core::Tensor;

use super::{
    Rows,
    checkpoint::Checkpoint,
    config::Config,
    gpt2::{self, Gpt2},
    llama::{self, Llama},
};
use crate::{
    error::Result,
    ops::{Attention, Backend, KvShape, Linear, Order, Table},
};

/// One architecture, written against the operations in [`ops`](crate::ops).
pub(super) trait Network: Send {
    fn limits(&self) -> Limits;

    fn kv_shape(&self) -> KvShape;

    /// Runs the blocks and returns the final hidden state of `rows.wanted`, if there are any.
    fn hidden(&self, rows: &Rows, attention: &mut dyn Attention) -> Result<Option<Tensor>>;

    fn head(&self) -> &dyn Table;

    /// The head and the linear layers, to build their copies.
    fn layers_mut(&mut self) -> (&mut dyn Table, Vec<&mut dyn Linear>);
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The longest Sequence Length.
    pub context: usize,
    /// Token ids lie below this.
    pub vocabulary: usize,
    /// The size of a hidden state.
    pub width: usize,
}

/// A configuration that is supported.
pub(super) enum Architecture {
    Gpt2(gpt2::Settings),
    Llama(llama::Settings),
}

impl Architecture {
    pub fn from_config(config: &Config) -> Result<Self> {
        let kind: Option<String> = config.get("model_type")?;
        config.require_one_of("model_type", kind.clone(), &["gpt2", "llama", "qwen2", "qwen3"])?;
        config.require_unset("quantization_config")?;
        config.require_unset("auto_map")?;
        match kind.unwrap_or_default().as_str() {
            "gpt2" => gpt2::Settings::from_config(config).map(Self::Gpt2),
            family => llama::Settings::from_config(config, family).map(Self::Llama),
        }
    }

    /// The weights in its linear layers and one embedding, which are nearly all.
    pub fn parameters(&self) -> f64 {
        let (limits, shape, mlp) = match self {
            Self::Gpt2(settings) => (settings.limits, settings.shape, 2 * settings.inner),
            Self::Llama(settings) => (settings.limits, settings.shape, 3 * settings.inner),
        };
        let each_layer = (shape.qkv_width() + shape.width() + mlp) as f64;
        limits.width as f64 * (shape.layers as f64 * each_layer + limits.vocabulary as f64)
    }

    pub fn load(self, checkpoint: &Checkpoint, backend: &dyn Backend) -> Result<Box<dyn Network>> {
        Ok(match self {
            Self::Gpt2(settings) => Box::new(Gpt2::load(settings, checkpoint, backend)?),
            Self::Llama(settings) => Box::new(Llama::load(settings, checkpoint, backend)?),
        })
    }
}

/// The Token embedding and the output head, which may be one table.
pub(super) struct Vocabulary {
    pub embedding: Box<dyn Table>,
    own_head: Option<Box<dyn Table>>,
}

impl Vocabulary {
    pub fn load(
        checkpoint: &Checkpoint,
        backend: &dyn Backend,
        embedding: &str,
        limits: Limits,
        tied: bool,
    ) -> Result<Self> {
        const HEAD: &str = "lm_head.weight";
        let tensor = |name| checkpoint.tensor(name, &[limits.vocabulary, limits.width]);
        // Of two tied tensors, a file may keep either name or both. Two that differ are not tied.
        let (embedding, head) = match (tied, checkpoint.has(embedding), checkpoint.has(HEAD)) {
            (true, _, false) => (tensor(embedding)?, None),
            (true, false, true) => (tensor(HEAD)?, None),
            _ => {
                let (embedding, head) = (tensor(embedding)?, tensor(HEAD)?);
                let differs = !tied || !head.equals(&embedding)?;
                (embedding, differs.then_some(head))
            }
        };
        Ok(Self {
            embedding: backend.table(embedding.matrix(Order::OutputsByInputs))?,
            own_head: head
                .map(|head| backend.table(head.matrix(Order::OutputsByInputs)))
                .transpose()?,
        })
    }

    pub fn head(&self) -> &dyn Table {
        &**self.own_head.as_ref().unwrap_or(&self.embedding)
    }

    pub fn head_mut(&mut self) -> &mut dyn Table {
        &mut **self.own_head.as_mut().unwrap_or(&mut self.embedding)
    }
}
