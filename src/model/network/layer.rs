//! One transformer layer: a mixer, an MLP, and the norms around them.

use candle_core::Tensor;

use super::forward::ForwardBatch;
use super::mixer::{CacheContents, LoadedMixer};
use crate::error::Result;
use crate::model::architecture::{Activation, Architecture, Residual};
use crate::model::weights::norms::load_norm;
use crate::model::weights::reader::{Projection, Reader};
use crate::ops::{Epilogue, GateFunction, Linear, Norm, Pass};

pub(super) struct Layer {
    pub mixer: LoadedMixer,
    pub around_mixer: Sublayer,
    mlp_gate: Option<Box<dyn Linear>>,
    mlp_up: Box<dyn Linear>,
    mlp: Sublayer,
    pub per_layer: Option<PerLayer>,
    /// Multiplies the layer's output.
    pub scalar: Option<f32>,
}

/// What surrounds the mixer or the MLP, `f`: `post_norm(x + scale × out_norm(out(f(pre_norm(x)))))`.
pub(super) struct Sublayer {
    pre_norm: Option<Box<dyn Norm>>,
    out: Box<dyn Linear>,
    out_norm: Option<Box<dyn Norm>>,
    scale: f32,
    post_norm: Option<Box<dyn Norm>>,
}

/// A third sublayer, whose input comes from the Token itself, and is gated by the hidden state.
pub(super) struct PerLayer {
    pub projection: Box<dyn Linear>,
    gate: Box<dyn Linear>,
    around: Sublayer,
}

pub(super) fn apply(norm: Option<&dyn Norm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}

impl Sublayer {
    pub fn input(&self, x: &Tensor) -> Result<Tensor> {
        apply(self.pre_norm.as_deref(), x.clone())
    }

    pub fn output(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        y: &Tensor,
        x: &Tensor,
    ) -> Result<Tensor> {
        let sum = if self.out_norm.is_none() && self.scale == 1.0 {
            batch.project(&*self.out, y, Epilogue::Add(x))?
        } else {
            let y = apply(self.out_norm.as_deref(), batch.project(&*self.out, y, Epilogue::Keep)?)?;
            pass.add_scaled(&y, self.scale, Some(x))?
        };
        apply(self.post_norm.as_deref(), sum)
    }
}

impl PerLayer {
    /// `x` plus what the layer's own `inputs` add to it.
    pub fn forward(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        inputs: &Tensor,
        x: &Tensor,
    ) -> Result<Tensor> {
        let gates = batch.project(&*self.gate, x, Epilogue::Keep)?;
        let gated = pass.gate(inputs, &gates, GateFunction::Gelu)?;
        self.around.output(pass, batch, &gated, x)
    }
}

impl Layer {
    /// Loads layer `index` from the backbone's `root`, and adds what it caches to the `contents`.
    pub fn load(
        architecture: &Architecture,
        index: usize,
        root: &Reader,
        contents: &mut CacheContents,
    ) -> Result<Self> {
        let Architecture { residual, scales, ref names, .. } = *architecture;
        let (projections, reader) =
            (architecture.projections(index), &architecture.layer(root, index));
        let norm = |name| load_norm(architecture, reader, name, 1.0);
        let sublayer = |norm_name: Option<&'static str>, out: &Projection, out_norm| -> Result<_> {
            let is_post_norm = residual == Residual::PostNorm;
            Ok(Sublayer {
                pre_norm: norm(norm_name.filter(|_| !is_post_norm))?,
                out: reader.linear(out)?,
                out_norm: norm(out_norm)?,
                scale: scales.residual,
                post_norm: norm(norm_name.filter(|_| is_post_norm))?,
            })
        };
        let per_layer = match (&projections.per_layer, &architecture.per_layer) {
            (Some([projection, gate, out]), Some(inputs)) => Some(PerLayer {
                projection: root.linear(projection)?,
                gate: reader.linear(gate)?,
                around: sublayer(None, out, Some(inputs.out_norm))?,
            }),
            _ => None,
        };
        let scalar = |name| -> Result<f32> { Ok(reader.tensor(name, &[1])?.to_vec()?[0]) };
        Ok(Self {
            mixer: LoadedMixer::load(architecture, index, &projections, reader, contents)?,
            around_mixer: sublayer(
                Some(names.attention_norm).filter(|_| index > 0 || !names.skips_first_norm),
                &projections.mixer_out,
                names.attention_out_norm,
            )?,
            mlp_gate: projections.mlp_gate.as_ref().map(|gate| reader.linear(gate)).transpose()?,
            mlp_up: reader.linear(&projections.mlp_up)?,
            mlp: sublayer(Some(names.mlp_norm), &projections.mlp_down, names.mlp_out_norm)?,
            per_layer,
            scalar: names.layer_scalar.map(scalar).transpose()?,
        })
    }

    /// `onto` plus the MLP's output for `x`.
    pub fn run_mlp(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        activation: Activation,
        [x, onto]: [&Tensor; 2],
    ) -> Result<Tensor> {
        let input = self.mlp.input(x)?;
        let project = |linear| batch.project(linear, &input, Epilogue::Keep);
        let gate = self.mlp_gate.as_deref().map(project).transpose()?;
        let then = match (activation, &gate) {
            (Activation::GeGlu, Some(gate)) => Epilogue::GeluGate(gate),
            (Activation::ErfGeGlu, Some(gate)) => Epilogue::ErfGeluGate(gate),
            (_, Some(gate)) => Epilogue::Gate(gate),
            (Activation::ErfGelu, None) => Epilogue::ErfGelu,
            (_, None) => Epilogue::Gelu,
        };
        let inner = batch.project(&*self.mlp_up, &input, then)?;
        self.mlp.output(pass, batch, &inner, onto)
    }

    /// In the order of [`Architecture::projections`].
    pub fn linears_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Linear>> {
        let Self { mixer, around_mixer, mlp_gate, mlp_up, mlp, per_layer, .. } = self;
        let own = per_layer
            .iter_mut()
            .flat_map(|own| [&mut own.projection, &mut own.gate, &mut own.around.out]);
        let always = [&mut mixer.input, &mut around_mixer.out, mlp_up, &mut mlp.out].into_iter();
        always.chain(mlp_gate).chain(&mut mixer.gate).chain(own)
    }
}
