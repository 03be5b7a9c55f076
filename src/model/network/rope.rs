//! The angles of rotary positions. They go through `libm`, so that every platform gets the same bits.

use std::f32::consts::TAU;

use crate::error::Result;
use crate::hub::config::Config;

/// Radians per position, for each pair of a head's dimensions. FP32 throughout, as in transformers.
pub(in crate::model) struct Frequencies(Vec<f32>);

impl Frequencies {
    /// The rotary settings. Before transformers 5 they were in `rope_scaling`, with the base beside them.
    pub fn parameters(config: &Config) -> Result<Config> {
        let rope = config.part(&["rope_scaling", "rope_parameters"])?;
        if rope.mentions("full_attention") {
            return Err(
                config.error("rope_parameters by layer type are not supported: give one set")
            );
        }
        Ok(rope)
    }

    /// [`new`](Self::new) for whole heads.
    pub fn whole(config: &Config, rope: &Config, base: f32, head_size: usize) -> Result<Self> {
        for place in [config, rope] {
            if place.positive("partial_rotary_factor", Some(1.0))? != 1.0 {
                return Err(config.unsupported("partial_rotary_factor"));
            }
        }
        Self::new(config, rope, base, head_size, head_size)
    }

    /// Rotates `rotary_size` of a head's dimensions, and leaves the others as they are. A `rope_theta` in
    /// `rope` overrides `base`.
    pub fn new(
        config: &Config,
        rope: &Config,
        base: f32,
        rotary_size: usize,
        head_size: usize,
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
            let power = (2 * pair) as f32 / rotary_size as f32;
            1.0 / libm::pow(base.into(), power.into()) as f32 / slower
        };
        let mut frequencies = Self((0..rotary_size / 2).map(plain).collect());
        if kind == "llama3" {
            frequencies.stretch(rope, config.positive("max_position_embeddings", None).ok())?;
        }
        frequencies.0.resize(head_size / 2, 0.0);
        Ok(frequencies)
    }

    /// Llama 3 divides the low frequencies by a factor, keeps the high ones, and blends those between.
    fn stretch(&mut self, rope: &Config, context: Option<f32>) -> Result<()> {
        let factor = rope.positive("factor", None)?;
        let (low, high) =
            (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
        let trained = rope.positive("original_max_position_embeddings", context)?;
        if high <= low {
            return Err(rope.error("high_freq_factor must be above low_freq_factor"));
        }
        self.blend(factor, low, high, trained);
        Ok(())
    }

    fn blend(&mut self, factor: f32, low: f32, high: f32, trained: f32) {
        for frequency in &mut self.0 {
            let turns = trained / (TAU / *frequency);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
    }

    /// Divides each frequency by its factor, which is how a GGUF file states Llama 3's scaling. Factors that
    /// are Llama 3's own give the same bits as its `config.json`, although they were rounded on the way.
    pub fn divide(&mut self, factors: &[f32]) {
        let mut llama3 = Self(self.0.clone());
        llama3.blend(factors.iter().copied().fold(1.0, f32::max), 1.0, 4.0, 8192.0);
        self.0.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
        if self.0.iter().zip(&llama3.0).all(|(a, b)| (a - b).abs() <= 1e-5 * a) {
            *self = llama3;
        }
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
