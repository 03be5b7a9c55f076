//! A loaded embedder, reranker or classifier, and the calls that run it.

use std::fmt;
use std::sync::Arc;

use super::common::Common;
use super::network::backbone::Backbone;
use super::network::encoder_input::EncoderInput;
use super::network::forward::ForwardBatch;
use super::network::long_text::LongText;
use super::network::pooled_head::PooledHead;
use super::pooling_config::PoolingConfig;
use crate::error::Result;
use crate::ops::{CacheLayout, Device, KvStore, Pass, Precision, SlotMapping};
use crate::runtime::Seat;
use crate::text::Tokenizer;

/// An embedder, a reranker or a classifier on its device, with its Tokenizer. An
/// [`EncoderEngine`](crate::EncoderEngine) runs it.
pub struct Encoder {
    pub(super) common: Common,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(super) backbone: Backbone,
    pub(super) head: PooledHead,
    pub(crate) config: Arc<PoolingConfig>,
}

/// The KV blocks that an encoder's text takes.
pub(crate) struct KvNeeds {
    /// Each block table's lane. Layers of one lane overwrite the same blocks. A layer whose keys and values later
    /// layers read has a lane of its own, and all others have lane 0.
    pub lanes: Vec<usize>,
    pub state_blocks: usize,
    /// Whether texts that start alike have the same keys and values there, and need nothing else of that start.
    pub shares_prefixes: bool,
}

impl Encoder {
    /// Where it runs. Never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.common.backend.device()
    }

    /// The precision that it runs at.
    pub fn precision(&self) -> Precision {
        self.common.backend.precision()
    }

    /// The commit on the Hub that it came from. `None` for a folder.
    pub fn revision(&self) -> Option<&str> {
        self.common.origin.revision.as_deref()
    }

    /// As [`Model::fingerprint`](crate::Model::fingerprint).
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        self.common.fingerprint(&[])
    }

    /// As [`Model::system_fingerprint`](crate::Model::system_fingerprint). Store it with any index of the vectors.
    pub fn system_fingerprint(&self) -> Result<String> {
        self.common.system_fingerprint(None)
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.backbone.architecture.limits.vocabulary
    }

    pub(crate) fn seat(&self) -> Seat {
        self.common.turns.seat()
    }

    /// The Token budget of a pass. A longer text is a [`LongText`].
    pub(crate) fn pass_rows(&self) -> usize {
        // Encoders are narrow, so it takes more rows to outweigh each operation's fixed cost.
        self.common.backend.profile().prefill_alone.max(384)
    }

    fn layout(&self) -> CacheLayout {
        self.backbone.cached.layout_by_layer(self.precision().kv_format())
    }

    pub(crate) fn kv_needs(&self) -> KvNeeds {
        let (architecture, mut lanes, mut kept) = (&self.backbone.architecture, Vec::new(), 0);
        let sources =
            Vec::from_iter(architecture.layers.iter().filter_map(|layer| layer.attention()?.reads));
        for (index, _) in
            architecture.layers.iter().enumerate().filter(|(_, layer)| layer.stores_kv())
        {
            kept += usize::from(sources.contains(&index));
            lanes.push(if sources.contains(&index) { kept } else { 0 });
        }
        let state_blocks = self.layout().demand.state_blocks;
        KvNeeds {
            lanes,
            state_blocks,
            shares_prefixes: architecture.is_causal() && state_blocks == 0,
        }
    }

    pub(crate) fn kv_store(&self, blocks: usize) -> Result<Box<dyn KvStore>> {
        self.common.backend.kv_store(&self.layout(), blocks)
    }

    /// One pass over the new positions of these `texts`. Returns the head's outputs, for [`PoolingConfig::finish`].
    pub(crate) fn run(
        &self,
        store: &mut dyn KvStore,
        texts: &[(&EncoderInput, &SlotMapping)],
        seat: &mut Seat,
    ) -> Result<Vec<Vec<f32>>> {
        let (mut batch, embeddings) =
            (ForwardBatch::default(), &self.backbone.architecture.embeddings);
        for (input, slots) in texts {
            batch.add_text(
                input,
                slots.positions.clone(),
                self.config.pooler.wanted(input),
                embeddings,
            );
        }
        let mut pass = store.begin(texts.iter().map(|&(_, slots)| slots.clone()).collect())?;
        // Other Models get their turns between the layers.
        let Some(hidden) = self.backbone.forward(&mut *pass, &batch, || seat.take_turn())? else {
            return Ok(Vec::new());
        };
        let hidden = pass.read(&hidden)?;
        self.run_head(&mut *pass, &Vec::from_iter(texts.iter().map(|&(input, _)| input)), &hidden)
    }

    /// The steps of a `text` that is too long for one pass. `None` if the backend must run it whole.
    pub(crate) fn long_text(&self, text: (&EncoderInput, &SlotMapping)) -> Option<LongText> {
        let steps = || {
            LongText::new(&self.backbone, text, self.config.pooler.wanted(text.0), self.pass_rows())
        };
        self.common.backend.profile().keeps_activations.then(steps)
    }

    /// Takes the next of an `input`'s `steps`. After the last step, returns the head's output.
    pub(crate) fn step(
        &self,
        store: &mut dyn KvStore,
        input: &EncoderInput,
        steps: &mut LongText,
    ) -> Result<Option<Vec<f32>>> {
        let mut pass = store.begin(vec![steps.slots()])?;
        steps.step(&self.backbone, &mut *pass)?;
        Ok(if steps.is_done() {
            self.run_head(&mut *pass, &[input], &steps.hidden)?.pop()
        } else {
            None
        })
    }

    fn run_head(
        &self,
        pass: &mut dyn Pass,
        inputs: &[&EncoderInput],
        hidden: &[f32],
    ) -> Result<Vec<Vec<f32>>> {
        let rows = hidden.chunks(self.backbone.architecture.limits.width);
        self.head.run(pass, self.config.pooler.run(inputs, rows))
    }
}

/// The encoder's name, device and kernels, for a log line.
impl fmt::Display for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.common.fmt(f)
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Encoder({self})")
    }
}
