//! NEON, with or without the dot-product extension.
//!
//! Every `unsafe` block here calls NEON intrinsics, and `self` proves that the CPU has those.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use pulp::aarch64::Neon;
use pulp::cast;

use super::{Integers, LANES, Pair, Quad, WeightPairs};

/// Proof that the CPU has `sdot`.
#[derive(Clone, Copy)]
pub struct DotProducts(());

#[target_feature(enable = "dotprod")]
fn enter(kernel: impl FnOnce(Option<DotProducts>)) {
    kernel(Some(DotProducts(())));
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it only computes on these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl Integers for Neon {
    type Fused = DotProducts;
    type Sums = [int32x4_t; 4];
    /// The first elements of all pairs, then the second elements.
    type Pairs = [[int16x8_t; 2]; 2];

    #[inline(always)]
    fn with_dot_products(self, kernel: impl FnOnce(Option<DotProducts>)) {
        match is_aarch64_feature_detected!("dotprod") {
            // SAFETY: the CPU has it.
            true => unsafe { enter(kernel) },
            false => kernel(None),
        }
    }

    #[inline(always)]
    fn widen(self, weights: &WeightPairs) -> Self::Pairs {
        let [low, high]: [int16x8_t; 2] = cast(*weights);
        unsafe {
            [
                [vshrq_n_s16::<8>(vshlq_n_s16::<8>(low)), vshrq_n_s16::<8>(vshlq_n_s16::<8>(high))],
                [vshrq_n_s16::<8>(low), vshrq_n_s16::<8>(high)],
            ]
        }
    }

    #[inline(always)]
    fn splat_pair(self, pair: Pair) -> Self::Pairs {
        unsafe { [[vdupq_n_s16(pair[0]); 2], [vdupq_n_s16(pair[1]); 2]] }
    }

    /// `sdot` takes only bytes, and these activations have 16 bits.
    #[inline(always)]
    fn add_dots(
        self,
        _: Option<DotProducts>,
        mut sums: Self::Sums,
        a: Self::Pairs,
        b: Self::Pairs,
    ) -> Self::Sums {
        for member in 0..2 {
            for half in 0..2 {
                let (a, b) = (a[member][half], b[member][half]);
                unsafe {
                    sums[2 * half] = vmlal_s16(sums[2 * half], vget_low_s16(a), vget_low_s16(b));
                    sums[2 * half + 1] = vmlal_high_s16(sums[2 * half + 1], a, b);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn add_quad_dots(
        self,
        fused: Option<DotProducts>,
        mut sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        let quads: int8x16_t = cast([quad; 4]);
        for part in 0..4 {
            let levels: int8x16_t = cast(levels[part]);
            sums[part] = match fused {
                // SAFETY: `fused` proves that the CPU has it.
                Some(_) => unsafe { sdot(sums[part], levels, quads) },
                None => unsafe {
                    let low = vmull_s8(vget_low_s8(levels), vget_low_s8(quads));
                    vpadalq_s16(sums[part], vpaddq_s16(low, vmull_high_s8(levels, quads)))
                },
            };
        }
        sums
    }

    #[inline(always)]
    fn add_byte_dots(
        self,
        fused: Option<DotProducts>,
        sums: Self::Sums,
        mut levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        // NEON's products are of signed bytes.
        for part in &mut levels {
            *part = unsafe { veorq_s32(*part, cast([128_u8; 16])) };
        }
        self.add_quad_dots(fused, sums, levels, quad)
    }

    #[inline(always)]
    fn halves_to_floats(self, halves: &[u16; LANES]) -> [f32; LANES] {
        let halves: [uint16x4_t; 4] = cast(*halves);
        let mut floats: [float32x4_t; 4] = cast([0.0_f32; LANES]);
        for part in 0..4 {
            // SAFETY: it only computes on these registers.
            unsafe {
                asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats[part], in(vreg) halves[part], options(pure, nomem, nostack, preserves_flags));
            }
        }
        cast(floats)
    }

    #[inline(always)]
    fn to_floats(self, [a, b, c, d]: Self::Sums) -> [f32; LANES] {
        unsafe { cast([vcvtq_f32_s32(a), vcvtq_f32_s32(b), vcvtq_f32_s32(c), vcvtq_f32_s32(d)]) }
    }
}
