//! The one transformer that every family is a configuration of: from Tokens to final hidden states.

use bytemuck::cast_slice;
use candle_core::Tensor;

use super::forward::ForwardBatch;
use super::layer::{Layer, apply};
use super::mixer::CacheContents;
use super::per_layer::PerLayerTable;
use super::relative_bias;
use crate::error::Result;
use crate::model::architecture::{Architecture, Residual};
use crate::model::head::LmHeadNames;
use crate::model::weights::checkpoint::StoredTensor;
use crate::model::weights::norms::load_norm;
use crate::model::weights::reader::Reader;
use crate::ops::{Epilogue, HostInput, Linear, Norm, Pass, Table};

pub(in crate::model) struct Backbone {
    pub architecture: Architecture,
    pub embedding: Box<dyn Table>,
    segments: Option<Box<dyn Table>>,
    positions: Option<Box<dyn Table>>,
    embedding_norm: Option<Box<dyn Norm>>,
    per_layer: Option<PerLayerTable>,
    pub(super) layers: Vec<Layer>,
    pub final_norm: Option<Box<dyn Norm>>,
    pub cached: CacheContents,
}

impl Backbone {
    pub fn load(architecture: Architecture, file: &Reader) -> Result<Self> {
        let Architecture { limits, layers, embeddings, names, scales, .. } = &architecture;
        let root = architecture.root(file);
        // Such a Model would run, and give wrong answers.
        if architecture.layer(&root, layers.len()).has(names.attention_norm) {
            let problem =
                format!("the weights have more layers than the {} in config.json", layers.len());
            return Err(file.checkpoint.mismatch(problem));
        }

        let table = |name, rows| root.table(&root.weight(name, &[rows, limits.width])?);
        let norm = |name, scale| load_norm(&architecture, &root, name, scale);
        let positions = embeddings.first_position() + limits.context;
        let mut cached = CacheContents::default();
        if let Some(name) = names.relative_bias {
            cached.bias = Some(relative_bias::load(&root, name, architecture.shape.heads)?.into());
        }
        let load = |index| Layer::load(&architecture, index, &root, &mut cached);
        let per_layer = |inputs| PerLayerTable::load(&architecture, inputs, &root);
        Ok(Self {
            embedding: file.table(&stored_embedding(&architecture, file)?)?,
            segments: embeddings
                .segments
                .map(|name| table(name, embeddings.segment_count))
                .transpose()?,
            positions: embeddings.positions.map(|name| table(name, positions)).transpose()?,
            embedding_norm: norm(embeddings.norm, 1.0)?,
            per_layer: architecture.per_layer.as_ref().map(per_layer).transpose()?,
            layers: (0..layers.len()).map(load).collect::<Result<_>>()?,
            // Logits are linear in this norm's gains, so the head needs no scale of its own.
            final_norm: norm(names.final_norm, scales.logits)?,
            cached,
            architecture,
        })
    }

    /// Stores the batch's keys and values, and returns the final hidden states of its wanted rows,
    /// if there are any.
    pub fn forward(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        mut before_layer: impl FnMut(),
    ) -> Result<Option<Tensor>> {
        let ForwardBatch { tokens, positions, wanted, .. } = batch;
        let (limits, angles) = (self.architecture.limits, self.angles(positions));
        let each_row =
            [&tokens[..], positions].into_iter().chain(angles.iter().map(|all| cast_slice(all)));
        let inputs = each_row.map(|words| HostInput { words, rows: tokens.len() });
        pass.declare(&Vec::from_iter(
            inputs.chain([HostInput { words: wanted, rows: wanted.len() }]),
        ));

        let below = |indices: &[u32], end| indices.iter().all(|&index| (index as usize) < end);
        // A replay sees only the declared inputs, and checks no index.
        let is_replayable = batch.adapters.is_empty()
            && batch.segments.is_empty()
            && below(tokens, limits.vocabulary)
            && below(positions, limits.context)
            && below(wanted, tokens.len());
        if is_replayable && let Some(hidden) = pass.recall(wanted.len())? {
            return Ok(Some(hidden));
        }
        let x = self.embed(pass, batch)?;
        let hidden = self.run_layers(pass, batch, &angles, (0, x), &mut before_layer)?;
        hidden.iter().filter(|_| is_replayable).try_for_each(|hidden| pass.remember(hidden))?;
        Ok(hidden)
    }

    pub(super) fn angles(&self, positions: &[u32]) -> Vec<Vec<f32>> {
        self.architecture.ropes.iter().map(|rope| rope.angles(positions)).collect()
    }

    fn embed_tokens(&self, pass: &mut dyn Pass, tokens: &[u32]) -> Result<Tensor> {
        let (x, scale) = (self.embedding.embed(tokens, None)?, self.architecture.scales.embedding);
        if scale == 1.0 { Ok(x) } else { pass.add_scaled(&x, scale, None) }
    }

    pub(super) fn embed(&self, pass: &mut dyn Pass, batch: &ForwardBatch) -> Result<Tensor> {
        let mut x = self.embed_tokens(pass, &batch.tokens)?;
        if let Some(table) = &self.segments {
            x = table.embed(&batch.segments, Some(&x))?;
        }
        if let Some(table) = &self.positions {
            x = table.embed(&batch.positions, Some(&x))?;
        }
        apply(self.embedding_norm.as_deref(), x)
    }

    /// Runs the layers from number `first` on, whose input is `x`.
    fn run_layers(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        angles: &[Vec<f32>],
        (first, mut x): (usize, Tensor),
        before_layer: &mut dyn FnMut(),
    ) -> Result<Option<Tensor>> {
        let (kinds, wanted) = (&self.architecture.layers, &batch.wanted);
        let own_rows = self.own_rows(&batch.tokens)?;
        let storing = kinds.iter().rposition(|kind| !kind.only_reads()).map_or(0, |last| last + 1);
        for (index, layer) in self.layers.iter().enumerate().skip(first) {
            before_layer();
            // Layers that store nothing matter only for the wanted rows.
            let may_drop = wanted.len() < batch.tokens.len() && !batch.wants_inner_rows;
            if index == storing && may_drop && pass.keep_rows(wanted) {
                let kept = batch.only_wanted();
                let (x, angles) = (pass.select_rows(&x, wanted)?, self.angles(&kept.positions));
                return self.run_layers(pass, &kept, &angles, (index, x), before_layer);
            }
            let projected = layer.mixer.project(batch, &layer.around_mixer.input(&x)?, angles)?;
            let mixed = layer.mixer.mix(pass, &projected)?;
            drop(projected);
            if index + 1 == storing && wanted.is_empty() {
                return Ok(None);
            }
            x = match index + 1 == self.layers.len() {
                true => self.after_last_mixer(pass, batch, [x, mixed])?,
                false => self.after_mixer(pass, index, (batch, &own_rows), [x, mixed])?,
            };
        }
        apply(self.final_norm.as_deref(), x).map(Some)
    }

    /// The `tokens`' rows of the per-layer embeddings, if there are any.
    pub(super) fn own_rows(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.per_layer.as_ref().map_or(Ok(Vec::new()), |table| table.read(tokens))
    }

    /// The output of layer `index`, from its input `x` and what its mixer gave.
    pub(super) fn after_mixer(
        &self,
        pass: &mut dyn Pass,
        index: usize,
        (rows, own_rows): (&ForwardBatch, &[f32]),
        [x, mixed]: [Tensor; 2],
    ) -> Result<Tensor> {
        let (layer, Architecture { activation, residual, .. }) =
            (&self.layers[index], &self.architecture);
        let attended = layer.around_mixer.output(pass, rows, &mixed, &x)?;
        let input = if *residual == Residual::Parallel { &x } else { &attended };
        let mut x = layer.run_mlp(pass, rows, *activation, [input, &attended])?;
        if let (Some(own), Some(table)) = (&layer.per_layer, &self.per_layer) {
            // A GPU keeps only the latest activations, so the embeddings are looked up again.
            let projected = rows.project(
                &*own.projection,
                &self.embed_tokens(pass, &rows.tokens)?,
                Epilogue::Keep,
            )?;
            let inputs = table.inputs(pass, own_rows, index, &projected)?;
            x = own.forward(pass, rows, &inputs, &x)?;
        }
        layer.scalar.map_or(Ok(x.clone()), |scalar| pass.add_scaled(&x, scalar, None))
    }

    /// [`after_mixer`](Self::after_mixer) for the last layer, and for the wanted rows alone.
    pub(super) fn after_last_mixer(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        [x, mixed]: [Tensor; 2],
    ) -> Result<Tensor> {
        let selected =
            [pass.select_rows(&x, &batch.wanted)?, pass.select_rows(&mixed, &batch.wanted)?];
        let kept = batch.only_wanted();
        self.after_mixer(
            pass,
            self.layers.len() - 1,
            (&kept, &self.own_rows(&kept.tokens)?),
            selected,
        )
    }

    /// Layer by layer, in the order of [`Architecture::projections`].
    pub fn linears_mut(&mut self) -> Vec<&mut Box<dyn Linear>> {
        self.layers.iter_mut().flat_map(Layer::linears_mut).collect()
    }
}

/// The Token embeddings in `file`. Tied ones may be stored under the head's name alone.
pub(super) fn stored_embedding<'a>(
    architecture: &Architecture,
    file: &Reader<'a>,
) -> Result<StoredTensor<'a>> {
    let Architecture { limits, embeddings, lm_head, .. } = architecture;
    let (root, shape) = (architecture.root(file), [limits.vocabulary, limits.width]);
    if let Some(LmHeadNames { names, tied: true }) = lm_head
        && !root.has(embeddings.tokens)
        && let Some(name) = names.iter().find(|name| file.has(name))
    {
        return file.weight(name, &shape);
    }
    root.weight(embeddings.tokens, &shape)
}
