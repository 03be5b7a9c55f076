//! Widening stored weights to FP32, which is always exact.
//!
//! A line of 16-bit weights holds two inputs. With BF16, each lane has the even input in its low half and
//! the odd input in its high half, so widening is a shift or a mask. With F16, the line has the even
//! input's 16 values and then the odd input's, as the CPU's conversion instruction reads them.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::integer::Integers;
use super::simd::{LANES, Line, Simd};
use crate::ops::Format;

pub(super) trait Widen: Sync {
    const INPUTS_PER_LINE: usize;

    /// The weights of `input`, from the line that holds them.
    fn widen<S: Simd>(s: S, line: &Line, input: usize) -> S::F;
}

pub(super) struct F32;
pub(super) struct Bf16;
pub(super) struct F16;

impl Widen for F32 {
    const INPUTS_PER_LINE: usize = 1;

    #[inline(always)]
    fn widen<S: Simd>(s: S, line: &Line, _: usize) -> S::F {
        s.load(line)
    }
}

impl Widen for Bf16 {
    const INPUTS_PER_LINE: usize = 2;

    #[inline(always)]
    fn widen<S: Simd>(s: S, line: &Line, input: usize) -> S::F {
        match input % 2 {
            0 => s.shift_left(s.load(line), 16),
            _ => s.and(s.load(line), 0xffff_0000),
        }
    }
}

impl Widen for F16 {
    const INPUTS_PER_LINE: usize = 2;

    #[inline(always)]
    fn widen<S: Simd>(s: S, line: &Line, input: usize) -> S::F {
        s.load(&s.integers().halves_to_floats(&halves(line)[input % 2]))
    }
}

/// The bits of a line's F16 values, for each of its two inputs.
#[inline(always)]
fn halves(line: &Line) -> &[[u16; LANES]; 2] {
    bytemuck::cast_ref(line)
}

#[inline(always)]
pub(super) fn halves_mut(line: &mut Line) -> &mut [[u16; LANES]; 2] {
    bytemuck::cast_mut(line)
}

/// Evaluates `$body` with `$W` as the [`Widen`] for `$format`.
macro_rules! with_format {
    ($format:expr, $W:ident => $body:expr) => {
        with_format!(@arms $format, $W, $body, F32 Bf16 F16)
    };
    (@arms $format:expr, $W:ident, $body:expr, $($name:ident)*) => {
        match $format {
            $($crate::ops::Format::$name => {
                type $W = $crate::ops::cpu::widen::$name;
                $body
            })*
        }
    };
}
pub(super) use with_format;

/// Stores `values`, which must be exact in `format`, in the still-zero bits of `line` that belong to `input`.
#[inline(always)]
pub(super) fn pack(format: Format, line: &mut Line, input: usize, values: &Line) {
    match format {
        Format::F32 => *line = *values,
        Format::F16 => {
            halves_mut(line)[input % 2].reinterpret_cast_mut::<f16>().convert_from_f32_slice(values)
        }
        Format::Bf16 => {
            for (lane, value) in line.iter_mut().zip(values) {
                *lane =
                    f32::from_bits(lane.to_bits() | value.to_bits() >> 16 << (16 * (input % 2)));
            }
        }
    }
}

/// One `lane` of the values that [`pack`] put in.
#[inline(always)]
pub(super) fn unpack(format: Format, line: &Line, lane: usize, input: usize) -> f32 {
    match format {
        Format::F32 => line[lane],
        Format::Bf16 => f32::from_bits(line[lane].to_bits() >> (16 * (input % 2)) << 16),
        Format::F16 => f16::from_bits(halves(line)[input % 2][lane]).to_f32(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cpu::simd::{Isa, vectorize};

    #[test]
    fn every_finite_16_bit_value_widens_exactly_beside_any_other() {
        for (isa, format) in
            Isa::available().flat_map(|isa| [(isa, Format::Bf16), (isa, Format::F16)])
        {
            for (bits, input) in (0..=u16::MAX).flat_map(|bits| [(bits, 0), (bits, 1)]) {
                let mut line = [f32::from_bits(u32::from(bits) << 16 | u32::from(!bits)); LANES];
                line[LANES / 2..].fill(f32::from_bits(u32::from(!bits) << 16 | u32::from(bits)));
                let expected = unpack(format, &line, 3, input);
                if expected.is_finite() {
                    let widened = vectorize!(
                        isa,
                        |s| with_format!(format, W => s.line(W::widen(s, &line, input)))
                    );
                    assert_eq!(widened[3].to_bits(), expected.to_bits());
                }
            }
        }
    }
}
