//! A loaded embedder or reranker, and the one call that runs it.

use std::fmt;
use std::sync::Arc;

use super::common::Common;
use super::network::backbone::Backbone;
use super::network::classifier::Classifier;
use super::network::forward::{EncoderInput, ForwardBatch};
use super::pooling_config::PoolingConfig;
use crate::error::Result;
use crate::ops::{BLOCK_SIZE, CacheLayout, Device, KvShape, KvStore, Precision};
use crate::runtime::Seat;
use crate::text::Tokenizer;

/// An embedder or a reranker on its device, with its Tokenizer. An
/// [`EncoderEngine`](crate::EncoderEngine) runs it.
pub struct Encoder {
    pub(super) common: Common,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(super) backbone: Backbone,
    pub(super) classifier: Option<Classifier>,
    pub(crate) config: Arc<PoolingConfig>,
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

    /// The Token budget of a pass. A longer text runs alone.
    pub(crate) fn pass_rows(&self) -> usize {
        // Encoders are narrow, so it takes more rows to outweigh each operation's fixed cost.
        self.common.backend.profile().prefill_alone.max(384)
    }

    /// Room for the keys and values of any pass. One layer's worth is enough, since a pass discards them.
    pub(crate) fn kv_store(&self) -> Result<Box<dyn KvStore>> {
        let shape = KvShape { layers: 1, ..self.backbone.architecture.shape };
        let blocks = self.pass_rows().max(self.config.longest.div_ceil(BLOCK_SIZE));
        self.common
            .backend
            .kv_store(&CacheLayout::uniform(shape, self.precision().kv_format()), blocks)
    }

    /// One pass. Returns each input's pooled vector or logit, for [`PoolingConfig::finish`].
    pub(crate) fn run(
        &self,
        store: &mut dyn KvStore,
        inputs: &[&EncoderInput],
        seat: &mut Seat,
    ) -> Result<Vec<Vec<f32>>> {
        let (pooler, embeddings) = (&self.config.pooler, &self.backbone.architecture.embeddings);
        let (batch, mappings) =
            ForwardBatch::of_texts(inputs, embeddings, |input| pooler.wanted(input));
        let mut pass = store.begin(mappings)?;
        // A long text cannot be cut into passes, so other Models get their turns between its layers.
        let hidden = self.backbone.forward(&mut *pass, &batch, || seat.take_turn())?;
        let Some(mut rows) = hidden else { return Ok(Vec::new()) };
        if let Some(classifier) = &self.classifier {
            rows = classifier.run(&mut *pass, &rows)?;
        }
        Ok(pooler.run(inputs, pass.read(&rows)?.chunks(rows.dim(1)?)))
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
