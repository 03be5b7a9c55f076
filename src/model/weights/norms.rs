//! Reading a norm's gains.

use super::reader::Reader;
use crate::error::Result;
use crate::model::architecture::{Architecture, NormKind};
use crate::ops::Norm;

pub(in crate::model) fn gains(
    architecture: &Architecture,
    reader: &Reader,
    name: &str,
    width: usize,
) -> Result<Vec<f32>> {
    let mut gains = reader.weight(name, &[width])?.to_vec()?;
    if architecture.norm == NormKind::ZeroCentredRms {
        gains.iter_mut().for_each(|gain| *gain += 1.0);
    }
    Ok(gains)
}

/// A norm of the hidden state. `scale` multiplies the gains of an RMS norm.
pub(in crate::model) fn load_norm(
    architecture: &Architecture,
    reader: &Reader,
    name: Option<&str>,
    scale: f32,
) -> Result<Option<Box<dyn Norm>>> {
    let Some(name) = name else { return Ok(None) };
    let (width, epsilon) = (architecture.limits.width, architecture.epsilon);
    let gains = gains(architecture, reader, name, width)?;
    Ok(Some(match architecture.norm {
        NormKind::Layer => reader.backend.layer_norm(gains, reader.bias(name, width)?, epsilon)?,
        NormKind::UnbiasedLayer => reader.backend.layer_norm(gains, vec![0.0; width], epsilon)?,
        _ => reader.backend.rms_norm(gains.iter().map(|gain| gain * scale).collect(), epsilon)?,
    }))
}
