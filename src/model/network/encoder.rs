//! A loaded embedder or reranker, and the one call that runs it.

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;

use super::pooling::Pooling;
use crate::error::Result;
use crate::model::architecture::Activation;
use crate::model::common::Common;
use crate::model::families::bert::Architecture;
use crate::model::kind::ModelKind;
use crate::model::pooling_config::PoolingConfig;
use crate::model::weights::checkpoint::Checkpoint;
use crate::model::weights::reader::{Projection, Reader};
use crate::ops::{
    Attention, AttentionMask, BLOCK_SIZE, Backend, Device, Epilogue, KvShape, KvStore, Linear,
    Norm, Pass, Precision, SlotMapping, Table, Weights,
};
use crate::runtime::Seat;
use crate::text::Tokenizer;

/// One text, or a query with a document.
#[derive(Debug)]
pub(crate) struct EncoderInput {
    /// At least one.
    pub ids: Vec<u32>,
    /// The segment of each.
    pub segments: Vec<u8>,
    /// How many of the first are not pooled, which is not all.
    pub skipped: usize,
}

pub(in crate::model) struct Stack {
    architecture: Architecture,
    words: Box<dyn Table>,
    segments: Box<dyn Table>,
    positions: Box<dyn Table>,
    norm: Box<dyn Norm>,
    layers: Vec<Layer>,
    /// A reranker's, with a tanh between them.
    classifier: Option<[Box<dyn Linear>; 2]>,
}

struct Layer {
    qkv: Box<dyn Linear>,
    attention_out: Box<dyn Linear>,
    attention_norm: Box<dyn Norm>,
    mlp_up: Box<dyn Linear>,
    mlp_down: Box<dyn Linear>,
    mlp_norm: Box<dyn Norm>,
}

impl Stack {
    pub fn load(
        architecture: Architecture,
        checkpoint: &Checkpoint,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let Architecture { limits, shape, inner, epsilon, root, .. } = architecture;
        let (file, width) = (Reader { checkpoint, backend, prefix: String::new() }, limits.width);
        let top = file.under(if file.has("embeddings.word_embeddings") { "" } else { root });
        let linear = |reader: &Reader, name, inputs, outputs| {
            reader.linear(&Projection::plain(&[(name, outputs)], inputs))
        };
        let layer = |index| {
            let reader = &top.under(&format!("encoder.layer.{index}."));
            let parts = ["attention.self.query", "attention.self.key", "attention.self.value"];
            Ok(Layer {
                qkv: reader.linear(&Projection::plain(&parts.map(|name| (name, width)), width))?,
                attention_out: linear(reader, "attention.output.dense", width, width)?,
                attention_norm: reader.layer_norm("attention.output.LayerNorm", width, epsilon)?,
                mlp_up: linear(reader, "intermediate.dense", width, inner)?,
                mlp_down: linear(reader, "output.dense", inner, width)?,
                mlp_norm: reader.layer_norm("output.LayerNorm", width, epsilon)?,
            })
        };
        let classifier = |[dense, out]: [&'static str; 2]| -> Result<_> {
            Ok([linear(&file, dense, width, width)?, linear(&file, out, width, 1)?])
        };
        let (tables, positions) =
            (top.under("embeddings."), architecture.first_position() + limits.context);
        Ok(Self {
            words: tables.table("word_embeddings", limits.vocabulary, width)?,
            segments: tables.table("token_type_embeddings", architecture.segments, width)?,
            positions: tables.table("position_embeddings", positions, width)?,
            norm: tables.layer_norm("LayerNorm", width, epsilon)?,
            layers: (0..shape.layers).map(layer).collect::<Result<_>>()?,
            classifier: architecture.classifier.map(classifier).transpose()?,
            architecture,
        })
    }

    fn embed(&self, inputs: &[&EncoderInput]) -> Result<Tensor> {
        let Architecture { padding, segments: kinds, .. } = self.architecture;
        let (mut ids, mut segments, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        let last_segment = kinds as u32 - 1;
        for input in inputs {
            let mut counted = self.architecture.first_position() as u32..;
            let position =
                |&id: &u32| padding.filter(|&padding| padding == id).or_else(|| counted.next());
            ids.extend(&input.ids);
            positions.extend(input.ids.iter().filter_map(position));
            segments.extend(input.segments.iter().map(|&segment| last_segment.min(segment.into())));
        }
        let x = self.segments.embed(&segments, Some(&self.words.embed(&ids, None)?))?;
        self.norm.forward(&self.positions.embed(&positions, Some(&x))?)
    }

    /// The final hidden states: of the `wanted` rows, or else of all.
    fn forward(
        &self,
        pass: &mut dyn Pass,
        inputs: &[&EncoderInput],
        wanted: Option<&[u32]>,
        seat: &mut Seat,
    ) -> Result<Tensor> {
        let Architecture { shape, activation, .. } = self.architecture;
        let scale = 1.0 / (shape.head_size as f32).sqrt();
        let attention = Attention { scale, mask: AttentionMask::Bidirectional };
        let gelu =
            if activation == Activation::ErfGelu { Epilogue::ErfGelu } else { Epilogue::Gelu };
        let mut x = self.embed(inputs)?;
        for (index, layer) in self.layers.iter().enumerate() {
            // A long text cannot be cut into passes, so other Models get in here.
            seat.take_turn();
            let qkv = layer.qkv.forward(&x, Epilogue::Keep, Weights::Exact)?;
            let mut mixed = pass.attend(0, &qkv, attention)?;
            if let Some(wanted) = wanted.filter(|_| index + 1 == self.layers.len()) {
                (x, mixed) = (pass.select_rows(&x, wanted)?, pass.select_rows(&mixed, wanted)?);
            }
            x = layer.attention_out.forward(&mixed, Epilogue::Add(&x), Weights::Exact)?;
            x = layer.attention_norm.forward(&x)?;
            let inner = layer.mlp_up.forward(&x, gelu, Weights::Exact)?;
            x = layer.mlp_down.forward(&inner, Epilogue::Add(&x), Weights::Exact)?;
            x = layer.mlp_norm.forward(&x)?;
        }
        Ok(x)
    }

    fn classify(&self, pass: &mut dyn Pass, hidden: Tensor) -> Result<Tensor> {
        let Some([dense, out]) = &self.classifier else { return Ok(hidden) };
        let x = dense.forward(&hidden, Epilogue::Keep, Weights::Exact)?;
        // Candle's tanh is the system's, whose bits differ between systems.
        let values = pass.read(&x)?.into_iter().map(libm::tanhf).collect();
        out.forward(&pass.write(values, &x)?, Epilogue::Keep, Weights::Exact)
    }
}

/// An embedder or a reranker on its device, with its Tokenizer. An
/// [`EncoderEngine`](crate::EncoderEngine) runs it.
pub struct Encoder {
    pub(in crate::model) common: Common,
    pub(in crate::model) stack: Stack,
    pub(crate) config: Arc<PoolingConfig>,
}

impl Encoder {
    /// The Hub id or folder that it came from.
    pub fn name(&self) -> &str {
        &self.common.name
    }

    /// [`ModelKind::Embedder`] or [`ModelKind::Reranker`].
    pub fn kind(&self) -> ModelKind {
        self.config.kind
    }

    /// Where it runs. Never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.common.backend.device()
    }

    /// The form in which its weights are computed.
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

    /// As [`Model::system_fingerprint`](crate::Model::system_fingerprint). Keep it with an index.
    pub fn system_fingerprint(&self) -> Result<String> {
        self.common.system_fingerprint(None)
    }

    pub(crate) fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.common.tokenizer
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.stack.architecture.limits.vocabulary
    }

    pub(crate) fn seat(&self) -> Seat {
        self.common.turns.seat()
    }

    /// How many Tokens a pass should have, unless one text has more.
    pub(crate) fn pass_rows(&self) -> usize {
        // Encoders are narrow, so it takes more rows to outweigh what each operation costs.
        self.common.backend.profile().prefill_alone.max(384)
    }

    /// Room for any pass. No layer needs another's keys and values, so they all use the same.
    pub(crate) fn kv_store(&self) -> Result<Box<dyn KvStore>> {
        let shape = KvShape { layers: 1, ..self.stack.architecture.shape };
        self.common
            .backend
            .kv_store(shape, self.pass_rows().max(self.config.longest.div_ceil(BLOCK_SIZE)))
    }

    /// One pass over the `inputs`, end to end with no padding. Gives each what [`PoolingConfig::finish`] takes.
    pub(crate) fn run(
        &self,
        store: &mut dyn KvStore,
        inputs: &[&EncoderInput],
        seat: &mut Seat,
    ) -> Result<Vec<Vec<f32>>> {
        let (mut mappings, mut firsts, mut rows, mut blocks) = (Vec::new(), Vec::new(), 0, 0..);
        for EncoderInput { ids, skipped, .. } in inputs {
            let blocks = blocks.by_ref().take(ids.len().div_ceil(BLOCK_SIZE)).collect();
            mappings.push(SlotMapping { positions: 0..ids.len(), blocks });
            firsts.push((rows + skipped) as u32);
            rows += ids.len();
        }
        let (mut pass, pooling) = (store.begin(mappings)?, &self.config.pooling);
        let wanted = (*pooling == [Pooling::First]).then_some(&firsts[..]);
        let hidden = self.stack.forward(&mut *pass, inputs, wanted, seat)?;
        let last = self.stack.classify(&mut *pass, hidden)?;
        let values = pass.read(&last)?;
        let mut rows = values.chunks(last.dim(1)?);
        if wanted.is_some() {
            return Ok(rows.map(Vec::from).collect());
        }
        let pool = |&&EncoderInput { ref ids, skipped, .. }: &&EncoderInput| {
            let own: Vec<_> = rows.by_ref().take(ids.len()).skip(skipped).collect();
            pooling.iter().flat_map(|mode| mode.apply(&own, skipped)).collect()
        };
        Ok(inputs.iter().map(pool).collect())
    }
}

/// The Encoder's name, device and kernels, for a log line.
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
