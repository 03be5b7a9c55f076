//! The angles of rotary positions. They go through `libm`, so that every platform gets the same bits.

use std::f32::consts::TAU;

use serde_json::json;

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
        if rope.get::<String>("rope_type")?.as_deref() == Some("proportional") {
            return Self::proportional(config, rope, base, head_size);
        }
        for place in [config, rope] {
            if place.positive("partial_rotary_factor", Some(1.0))? != 1.0 {
                return Err(config.unsupported("partial_rotary_factor"));
            }
        }
        Self::new(config, rope, base, head_size, head_size)
    }

    /// A whole head's frequencies, of which only the highest share is used.
    fn proportional(config: &Config, rope: &Config, base: f32, head_size: usize) -> Result<Self> {
        let share: f64 = rope.within("partial_rotary_factor", 0.0..=1.0)?.unwrap_or(1.0);
        let (base, slower) =
            (rope.positive("rope_theta", Some(base))?, rope.positive("factor", Some(1.0))?);
        let mut whole = Self::new(config, &Config::default(), base, head_size, head_size)?;
        whole.0.iter_mut().for_each(|frequency| *frequency /= slower);
        whole.0[(share * head_size as f64 / 2.0) as usize..].fill(0.0);
        Ok(whole)
    }

    /// The ropes of the layers that see all positions and of those with a window, for these head `sizes`. By
    /// default, the first rope is proportional with this `share`.
    pub fn by_layer_type(config: &Config, share: f64, sizes: [usize; 2]) -> Result<Vec<Self>> {
        let mut by_type = config.part(&["rope_parameters"])?;
        if by_type.entries().next().is_none() {
            let full = json!({"full_attention": {"rope_type": "proportional", "partial_rotary_factor": share}});
            by_type = Config::new(&config.path, serde_json::from_value(full)?);
        }
        let each = [("full_attention", 1e6), ("sliding_attention", 1e4)].into_iter().zip(sizes);
        each.map(|((key, base), size)| Self::whole(config, &by_type.part(&[key])?, base, size))
            .collect()
    }

    /// How many of a head's dimensions rotate: a quarter by default. `old_key` may have that share in `config`.
    pub fn rotary_size(
        config: &Config,
        rope: &Config,
        old_key: &str,
        head_size: usize,
    ) -> Result<usize> {
        let share = rope.within("partial_rotary_factor", 0.0..=1.0)?;
        let share: f64 = share.or(config.within(old_key, 0.0..=1.0)?).unwrap_or(0.25);
        let rotary_size = (head_size as f64 * share) as usize;
        if !rotary_size.is_multiple_of(2) {
            let problem = format!(
                "partial_rotary_factor {share} leaves no whole pairs of {head_size} dimensions"
            );
            return Err(config.error(problem));
        }
        Ok(rotary_size)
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
        // A proportional rope's unused frequencies have a factor of 1e30.
        if factors.iter().all(|&factor| factor == 1.0 || factor > 1e29) {
            let unused = self.0.iter_mut().zip(factors).filter(|(_, factor)| **factor != 1.0);
            return unused.for_each(|(frequency, _)| *frequency = 0.0);
        }
        let mut llama3 = Self(self.0.clone());
        llama3.blend(factors.iter().copied().fold(1.0, f32::max), 1.0, 4.0, 8192.0);
        self.0.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
        if self.0.iter().zip(&llama3.0).all(|(a, b)| (a - b).abs() <= 1e-5 * a) {
            *self = llama3;
        }
    }

    pub fn pairs(&self) -> usize {
        self.0.len()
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
