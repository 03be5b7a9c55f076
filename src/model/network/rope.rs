//! The angles of rotary positions. They go through `libm`, so that every platform gets the same bits.

use std::f32::consts::TAU;

use crate::error::Result;
use crate::hub::config::Config;

/// Radians a position, for each pair of a head's dimensions. FP32 throughout, as in transformers.
pub(in crate::model) struct Frequencies(Vec<f32>);

impl Frequencies {
    /// For the families that turn all of a head, with one set of frequencies.
    pub fn from_config(config: &Config, head_size: usize, usual_base: f32) -> Result<Self> {
        let rope = Self::parameters(config)?;
        let base = config.positive("rope_theta", Some(usual_base))?;
        Self::whole(config, &rope, base, head_size)
    }

    /// Before transformers 5, the base stood beside `rope_scaling`. Now all is in `rope_parameters`.
    pub fn parameters(config: &Config) -> Result<Config> {
        let rope = config.part(&["rope_scaling", "rope_parameters"])?;
        if rope.mentions("full_attention") {
            return Err(
                config.error("rope_parameters by layer type are not supported: give one set")
            );
        }
        Ok(rope)
    }

    /// [`new`](Self::new) for all of a head.
    pub fn whole(config: &Config, rope: &Config, base: f32, head_size: usize) -> Result<Self> {
        for place in [config, rope] {
            if place.positive("partial_rotary_factor", Some(1.0))? != 1.0 {
                return Err(
                    config.error("partial_rotary_factor is not supported: use a Model without it")
                );
            }
        }
        Self::new(config, rope, base, [head_size; 2])
    }

    /// Turns so many of a head's dimensions, and leaves the other pairs as they are. The parameters in
    /// `rope` may have another `base`.
    pub fn new(
        config: &Config,
        rope: &Config,
        base: f32,
        [turned, head_size]: [usize; 2],
    ) -> Result<Self> {
        if !head_size.is_multiple_of(2) {
            return Err(
                config.error(format!("head_dim is {head_size}, but rotary positions need it even"))
            );
        }
        let kind: String = rope.get("rope_type")?.or(rope.get("type")?).unwrap_or("default".into());
        config.require_one_of("rope_type", Some(kind.clone()), &["default", "linear", "llama3"])?;

        let base = rope.positive("rope_theta", Some(base))?;
        let slower = if kind == "linear" { rope.positive("factor", None)? } else { 1.0 };
        let plain = |pair: usize| {
            let power = (2 * pair) as f32 / turned as f32;
            1.0 / libm::pow(base.into(), power.into()) as f32 / slower
        };
        let mut frequencies = Self((0..turned / 2).map(plain).collect());
        if kind == "llama3" {
            frequencies.stretch(rope, config.positive("max_position_embeddings", None).ok())?;
        }
        frequencies.0.resize(head_size / 2, 0.0);
        Ok(frequencies)
    }

    /// Llama 3 slows the long waves by a factor, keeps the short ones, and blends those between.
    fn stretch(&mut self, rope: &Config, context: Option<f32>) -> Result<()> {
        let factor = rope.positive("factor", None)?;
        let (low, high) =
            (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
        let trained = rope.positive("original_max_position_embeddings", context)?;
        if high <= low {
            return Err(rope.error("high_freq_factor must be above low_freq_factor"));
        }
        for frequency in &mut self.0 {
            let turns = trained / (TAU / *frequency);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
        Ok(())
    }

    /// For each of the `positions`, its cosines and then its sines.
    pub fn angles(&self, positions: &[u32]) -> Vec<f32> {
        let mut angles = Vec::with_capacity(positions.len() * 2 * self.0.len());
        for &position in positions {
            for wave in [libm::cosf, libm::sinf] {
                angles.extend(self.0.iter().map(|frequency| wave(position as f32 * frequency)));
            }
        }
        angles
    }
}
