//! The layers after pooling: a classification head, or the modules of a sentence-transformers folder.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::path::PathBuf;
use std::sync::Arc;

use super::pooling::normalise;
use crate::error::{InferenceError, Result};
use crate::model::architecture::Architecture;
use crate::model::head::HeadActivation;
use crate::model::weights::norms::load_norm;
use crate::model::weights::reader::{Projection, Reader};
use crate::model::weights::safetensors;
use crate::ops::{self, Epilogue, Linear, Norm, Pass, Weights};

/// One layer of the head, before it is loaded.
pub(in crate::model) enum HeadLayer {
    /// Without a `file`, the weights are in the Model's checkpoint.
    Dense {
        file: Option<PathBuf>,
        projection: Projection,
        activation: HeadActivation,
    },
    /// A norm of the backbone's kind, in the Model's checkpoint.
    Norm(&'static str),
    /// sentence-transformers' `LayerNorm`, with its weights' file and its width.
    LayerNorm(PathBuf, usize),
    Normalise,
    /// The language model's logit for the first of these Tokens, minus that for the second if there is one.
    TokenLogits(Vec<u32>),
}

enum Step {
    Dense(Box<dyn Linear>, HeadActivation),
    Norm(Box<dyn Norm>),
    Normalise,
    /// The first number minus the others, each after this cap on logits.
    Difference(Option<f32>),
}

pub(in crate::model) struct PooledHead(Vec<Step>);

impl PooledHead {
    pub fn load(layers: &[HeadLayer], architecture: &Architecture, model: &Reader) -> Result<Self> {
        let (mut steps, backend) = (Vec::new(), model.backend);
        let open = |file: &PathBuf| safetensors::open(std::slice::from_ref(file));
        for layer in layers {
            match layer {
                HeadLayer::Dense { file, projection, activation } => {
                    let own = file.as_ref().map(open).transpose()?;
                    let reader = Reader::new(own.as_ref().unwrap_or(model.checkpoint), backend);
                    steps.push(Step::Dense(reader.linear(projection)?, *activation));
                }
                HeadLayer::Norm(name) => {
                    steps.extend(load_norm(architecture, model, Some(name), 1.0)?.map(Step::Norm))
                }
                HeadLayer::LayerNorm(file, width) => {
                    let own = open(file)?;
                    let reader = Reader::new(&own, backend);
                    let (gains, bias) =
                        (reader.weight("norm", &[*width])?.to_vec()?, reader.bias("norm", *width)?);
                    steps.push(Step::Norm(backend.layer_norm(gains, bias, 1e-5)?));
                }
                HeadLayer::Normalise => steps.push(Step::Normalise),
                HeadLayer::TokenLogits(ids) => steps.extend([
                    Step::Dense(
                        lm_head_rows(ids.clone(), architecture, model)?,
                        HeadActivation::Identity,
                    ),
                    Step::Difference(architecture.scales.logit_cap),
                ]),
            }
        }
        Ok(Self(steps))
    }

    /// The head's output for each of the pooled `vectors`, of which there is at least one.
    pub fn run(&self, pass: &mut dyn Pass, mut vectors: Vec<Vec<f32>>) -> Result<Vec<Vec<f32>>> {
        for step in &self.0 {
            let mut input = || pass.write(vectors.concat(), vectors[0].len());
            let (output, activation) = match step {
                Step::Dense(linear, activation) => {
                    (linear.forward(&input()?, Epilogue::Keep, Weights::Exact)?, *activation)
                }
                Step::Norm(norm) => (norm.forward(&input()?)?, HeadActivation::Identity),
                Step::Normalise => {
                    vectors.iter_mut().for_each(|vector| normalise(vector));
                    continue;
                }
                Step::Difference(cap) => {
                    for logits in &mut vectors {
                        cap.inspect(|&cap| ops::soft_cap(logits, cap));
                        *logits = vec![logits[0] - logits[1..].iter().sum::<f32>()];
                    }
                    continue;
                }
            };
            let activate = |row: &[f32]| row.iter().map(|&x| activation.apply(x)).collect();
            vectors = pass.read(&output)?.chunks(output.dim(1)?).map(activate).collect();
        }
        Ok(vectors)
    }
}

/// The rows of the language-model head for these Token `ids`.
fn lm_head_rows(
    ids: Vec<u32>,
    architecture: &Architecture,
    model: &Reader,
) -> Result<Box<dyn Linear>> {
    let (limits, root) = (architecture.limits, architecture.root(model));
    let (reader, name) = match architecture.lm_head {
        Some(head) => match head.names.iter().find(|name| model.has(name)) {
            None if head.tied => (&root, architecture.embeddings.tokens),
            found => (model, *found.unwrap_or(&head.names[0])),
        },
        None => {
            let problem = "its LogitScore module needs a language model: save the Model again";
            return Err(InferenceError::ModelLoadingError(problem.into()));
        }
    };
    reader.linear(&Projection {
        outputs: ids.len(),
        biased: false,
        stored_row: Some(Arc::new(move |row| ids[row] as usize)),
        ..Projection::plain(name, limits.width, limits.vocabulary)
    })
}

impl HeadActivation {
    /// Through `libm`, since the system's functions have other bits on other systems.
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Identity => x,
            Self::Tanh => libm::tanhf(x),
            // Unlike `max`, this keeps a NaN.
            Self::Relu => {
                if x < 0.0 {
                    0.0
                } else {
                    x
                }
            }
            Self::Sigmoid => 1.0 / (1.0 + libm::expf(-x)),
            Self::Silu => x * Self::Sigmoid.apply(x),
            Self::ErfGelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
            Self::TanhGelu => {
                let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
                0.5 * x * (1.0 + libm::tanhf(inner))
            }
        }
    }
}
