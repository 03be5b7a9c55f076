//! Widening stored weights to FP32, which is always exact.
//!
//! A line of 16-bit weights holds two inputs: each lane has the even one in its low half and the odd
//! one in its high half. So widening moves no value between lanes.

use half::f16;

use super::simd::{Line, Simd};
use crate::ops::Format;

pub(super) trait Widen: Sync {
    const INPUTS_PER_LINE: usize;

    /// The weights of `input`, from the line that holds them.
    fn widen<S: Simd>(s: S, line: &Line, input: usize) -> S::F;
}

pub(super) struct F32;
pub(super) struct Bf16;
/// Only for finite values.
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
        const LEAST_NORMAL: f32 = 1.0 / 16_384.0;
        let high =
            if input.is_multiple_of(2) { s.shift_left(s.load(line), 16) } else { s.load(line) };
        let fields = s.and(s.shift_right(high, 3), 0x0fff_e000);
        let normal = s.add_bits(fields, (127 - 15) << 23);
        // An F16 subnormal has no implicit leading 1. Removing it gives the smaller value only for
        // subnormals, and unlike scaling by 2¹¹² it needs no FP32 denormal, which is slow on some CPUs.
        let subnormal = s.fma(normal, s.splat(2.0), s.splat(-LEAST_NORMAL));
        s.or(s.smaller(normal, subnormal), s.and(high, 1 << 31))
    }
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

/// Stores `value`, which must be exact in `format`, in the still-zero bits of `lane` that belong to `input`.
#[inline(always)]
pub(super) fn pack(format: Format, lane: &mut f32, input: usize, value: f32) {
    let half = match format {
        Format::F32 => return *lane = value,
        Format::Bf16 => value.to_bits() >> 16,
        Format::F16 => f16::from_f32(value).to_bits().into(),
    };
    *lane = f32::from_bits(lane.to_bits() | half << (16 * (input % 2)));
}

/// The value that [`pack`] put in.
pub(super) fn unpack(format: Format, lane: f32, input: usize) -> f32 {
    let half = (lane.to_bits() >> (16 * (input % 2))) as u16;
    match format {
        Format::F32 => lane,
        Format::Bf16 => f32::from_bits(u32::from(half) << 16),
        Format::F16 => f16::from_bits(half).to_f32(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cpu::simd::{Isa, LANES, vectorize};

    #[test]
    fn every_finite_16_bit_value_widens_exactly_beside_any_other() {
        for (isa, format) in
            Isa::available().flat_map(|isa| [(isa, Format::Bf16), (isa, Format::F16)])
        {
            for (bits, input) in (0..=u16::MAX).flat_map(|bits| [(bits, 0), (bits, 1)]) {
                let lane = f32::from_bits(u32::from(bits) << 16 | u32::from(!bits));
                let expected = unpack(format, lane, input);
                if expected.is_finite() {
                    let widened = vectorize!(
                        isa,
                        |s| with_format!(format, W => s.line(W::widen(s, &[lane; LANES], input)))
                    );
                    assert_eq!(widened[3].to_bits(), expected.to_bits());
                }
            }
        }
    }
}
