//! Backends and seeded data for tests.

use proptest::test_runner::{Config, RngSeed};

use super::reference::Reference;
use super::{
    BLOCK_SIZE, Backend, CacheLayout, Format, KvShape, Precision, Quantization, RelativeBias,
    Stored, cpu,
};
use crate::error::Result;

pub(crate) fn reference() -> Box<dyn Backend> {
    Box::new(Reference::new(candle_core::Device::Cpu))
}

/// The tuned backend on every instruction set that this CPU has, at several thread counts.
pub(crate) fn tuned() -> Vec<Box<dyn Backend>> {
    tuned_at(Precision::F32)
}

pub(crate) fn tuned_at(precision: Precision) -> Vec<Box<dyn Backend>> {
    let on = |isa| {
        [1, 2, 3].map(|threads| Box::new(cpu::Cpu::new(isa, threads).unwrap().at(precision)) as _)
    };
    cpu::Isa::available().flat_map(on).collect()
}

pub(crate) fn fastest() -> Box<dyn Backend> {
    Box::new(cpu::Cpu::new(cpu::Isa::detect(), 2).unwrap())
}

/// `count` values in [-1, 1), the same on every platform.
pub(crate) fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

pub(crate) fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (at, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a - e).abs() <= tolerance * e.abs().max(1.0), "{a} is not {e} at {at}");
    }
}

impl Stored for Vec<f32> {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self[start..][..out.len()]);
        Ok(())
    }

    fn format(&self) -> Format {
        Format::F32
    }
}

/// Values that a 16-bit format represents exactly.
pub(crate) struct Narrow(pub Vec<f32>, Format);

impl Narrow {
    pub fn rounding(values: &[f32], format: Format) -> Self {
        let round = |&value: &f32| match format {
            Format::Bf16 => half::bf16::from_f32(value).to_f32(),
            _ => half::f16::from_f32(value).to_f32(),
        };
        Self(values.iter().map(round).collect(), format)
    }
}

impl Stored for Narrow {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        self.0.read(start, out)
    }

    fn format(&self) -> Format {
        self.1
    }
}

/// A matrix whose rows are stored as blocks, or as floats where a row has no block type.
pub(crate) struct BlockRows {
    pub inputs: usize,
    pub rows: Vec<(Option<Quantization>, Vec<u8>)>,
}

impl Quantization {
    pub const ALL: [Self; 8] = [
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
    ];
}

impl Stored for BlockRows {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        for ((kind, bytes), out) in
            self.rows[start / self.inputs..].iter().zip(out.chunks_mut(self.inputs))
        {
            match kind {
                Some(kind) => out.copy_from_slice(&kind.widen(bytes)?),
                None => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            }
        }
        Ok(())
    }

    fn format(&self) -> Format {
        Format::F32
    }

    fn quantization(&self, row: usize) -> Option<Quantization> {
        self.rows[row].0
    }

    fn read_blocks(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        let rows = &self.rows[first_row..];
        out.chunks_mut(rows[0].1.len())
            .zip(rows)
            .for_each(|(out, (_, bytes))| out.copy_from_slice(bytes));
        Ok(())
    }
}

/// A proptest configuration that generates the same `cases` on every run.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub(crate) fn uniform(shape: KvShape) -> CacheLayout {
    CacheLayout::new(&vec![(shape, None); shape.layers], &[], Format::F32)
}

/// [`uniform`], with a seeded bias by distance.
pub(crate) fn biased(shape: KvShape) -> CacheLayout {
    let row = 2 * RelativeBias::REACH;
    let drawn = noise(7, shape.heads * row);
    let value = |at: usize| drawn[at / row * row + (at % row).clamp(BLOCK_SIZE, row - BLOCK_SIZE)];
    let bias = RelativeBias { values: (0..drawn.len()).map(value).collect() };
    CacheLayout { bias: Some(bias.into()), ..uniform(shape) }
}
