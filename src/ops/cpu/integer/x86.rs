//! AVX2 and AVX-512, each with or without VNNI.

use std::arch::asm;
use std::arch::x86_64::{
    __m128i, __m256, __m256i, __m512i, _mm256_dpbusd_avx_epi32, _mm256_dpwssd_avx_epi32,
    _mm512_dpbusd_epi32, _mm512_dpwssd_epi32,
};

use pulp::cast;
use pulp::x86::{V3, V4};

use super::{Integers, LANES, Pair, Quad, WeightPairs};

pulp::simd_type! {
    pub struct Vnni {
        avx512f: "avx512f",
        avx512bw: "avx512bw",
        avx512cd: "avx512cd",
        avx512dq: "avx512dq",
        avx512vl: "avx512vl",
        avx512vnni: "avx512vnni",
        bmi1: "bmi1",
        bmi2: "bmi2",
    }
}

/// Proof that the CPU has AVX-VNNI.
#[derive(Clone, Copy)]
pub struct AvxVnni(());

#[target_feature(enable = "avx2,fma,avxvnni,bmi1,bmi2")]
fn enter(kernel: impl FnOnce(Option<AvxVnni>)) {
    kernel(Some(AvxVnni(())));
}

#[inline(always)]
fn allows_vnni() -> bool {
    #[cfg(test)]
    return !super::WITHOUT_VNNI.load(std::sync::atomic::Ordering::Relaxed);
    #[cfg(not(test))]
    true
}

/// `_mm256_cvtph_ps`, which would not be inlined into pulp's AVX2 kernels. Every CPU with AVX2 has F16C.
#[inline]
#[target_feature(enable = "avx")]
fn cvtph(halves: __m128i) -> __m256 {
    let floats;
    // SAFETY: it only computes on these registers.
    unsafe {
        asm!("vcvtph2ps {}, {}", lateout(ymm_reg) floats, in(xmm_reg) halves, options(pure, nomem, nostack, preserves_flags));
    }
    floats
}

impl Integers for V3 {
    type Fused = AvxVnni;
    type Sums = [__m256i; 2];
    type Pairs = [__m256i; 2];

    #[inline(always)]
    fn with_dot_products(self, kernel: impl FnOnce(Option<AvxVnni>)) {
        match is_x86_feature_detected!("avxvnni") && allows_vnni() {
            // SAFETY: the CPU has it, and `self` proves the rest.
            true => unsafe { enter(kernel) },
            false => kernel(None),
        }
    }

    #[inline(always)]
    fn has_narrow_sums(self, fused: Option<AvxVnni>) -> bool {
        fused.is_none()
    }

    #[inline(always)]
    fn centres_bytes(self, fused: Option<AvxVnni>) -> bool {
        fused.is_none()
    }

    #[inline(always)]
    fn widen(self, weights: &WeightPairs) -> Self::Pairs {
        let [low, high]: [__m128i; 2] = cast(*weights);
        [self.avx2._mm256_cvtepi8_epi16(low), self.avx2._mm256_cvtepi8_epi16(high)]
    }

    #[inline(always)]
    fn add_quad_dots(
        self,
        fused: Option<AvxVnni>,
        mut sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        let (avx2, quad) = (self.avx2, self.avx._mm256_set1_epi32(cast(quad)));
        for half in 0..2 {
            sums[half] = match fused {
                // SAFETY: `fused` proves that the CPU has it.
                Some(_) => unsafe { _mm256_dpbusd_avx_epi32(sums[half], levels[half], quad) },
                None => {
                    avx2._mm256_add_epi16(sums[half], avx2._mm256_maddubs_epi16(levels[half], quad))
                }
            };
        }
        sums
    }

    /// `maddubs` would saturate on levels up to 255. So each centred level's sign moves to its activation.
    #[inline(always)]
    fn add_byte_dots(
        self,
        fused: Option<AvxVnni>,
        sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        if fused.is_some() {
            return self.add_quad_dots(fused, sums, levels, quad);
        }
        let (avx2, quad) = (self.avx2, self.avx._mm256_set1_epi32(cast(quad)));
        let mut pairs = levels;
        for pair in &mut pairs {
            let centred = avx2._mm256_xor_si256(*pair, self.avx._mm256_set1_epi8(i8::MIN));
            *pair = avx2._mm256_maddubs_epi16(
                avx2._mm256_abs_epi8(centred),
                avx2._mm256_sign_epi8(quad, centred),
            );
        }
        self.add_dots(None, sums, pairs, self.splat_pair([1, 1]))
    }

    #[inline(always)]
    fn fold(self, fused: Option<AvxVnni>, sums: Self::Sums) -> Self::Sums {
        match fused {
            Some(_) => sums,
            None => self.add_dots(None, self.no_sums(), sums, self.splat_pair([1, 1])),
        }
    }

    #[inline(always)]
    fn splat_pair(self, pair: Pair) -> Self::Pairs {
        [self.avx._mm256_set1_epi32(cast(pair)); 2]
    }

    #[inline(always)]
    fn add_dots(
        self,
        fused: Option<AvxVnni>,
        mut sums: Self::Sums,
        a: Self::Pairs,
        b: Self::Pairs,
    ) -> Self::Sums {
        for half in 0..2 {
            sums[half] = match fused {
                // SAFETY: `fused` proves that the CPU has it.
                Some(_) => unsafe { _mm256_dpwssd_avx_epi32(sums[half], a[half], b[half]) },
                None => self
                    .avx2
                    ._mm256_add_epi32(sums[half], self.avx2._mm256_madd_epi16(a[half], b[half])),
            };
        }
        sums
    }

    #[inline(always)]
    fn halves_to_floats(self, halves: &[u16; LANES]) -> [f32; LANES] {
        let [low, high]: [__m128i; 2] = cast(*halves);
        // SAFETY: `self` proves that the CPU has AVX.
        cast(unsafe { [cvtph(low), cvtph(high)] })
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Sums) -> [f32; LANES] {
        cast([self.avx._mm256_cvtepi32_ps(sums[0]), self.avx._mm256_cvtepi32_ps(sums[1])])
    }
}

impl Integers for V4 {
    type Fused = Vnni;
    type Sums = __m512i;
    type Pairs = __m512i;

    #[inline(always)]
    fn with_dot_products(self, kernel: impl FnOnce(Option<Vnni>)) {
        match Vnni::try_new().filter(|_| allows_vnni()) {
            Some(vnni) => vnni.vectorize(
                #[inline(always)]
                || kernel(Some(vnni)),
            ),
            None => kernel(None),
        }
    }

    #[inline(always)]
    fn has_narrow_sums(self, fused: Option<Vnni>) -> bool {
        fused.is_none()
    }

    #[inline(always)]
    fn centres_bytes(self, fused: Option<Vnni>) -> bool {
        fused.is_none()
    }

    /// As with AVX2.
    #[inline(always)]
    fn add_byte_dots(
        self,
        fused: Option<Vnni>,
        sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        if fused.is_some() {
            return self.add_quad_dots(fused, sums, levels, quad);
        }
        let (f, bw) = (self.avx512f, self.avx512bw);
        let (centred, quad) = (
            f._mm512_xor_si512(levels, f._mm512_set1_epi8(i8::MIN)),
            f._mm512_set1_epi32(cast(quad)),
        );
        let signed =
            bw._mm512_mask_sub_epi8(quad, bw._mm512_movepi8_mask(centred), self.no_sums(), quad);
        self.add_dots(
            None,
            sums,
            bw._mm512_maddubs_epi16(bw._mm512_abs_epi8(centred), signed),
            self.splat_pair([1, 1]),
        )
    }

    #[inline(always)]
    fn halves_to_floats(self, halves: &[u16; LANES]) -> [f32; LANES] {
        cast(self.avx512f._mm512_cvtph_ps(cast(*halves)))
    }

    #[inline(always)]
    fn widen(self, weights: &WeightPairs) -> Self::Pairs {
        self.avx512bw._mm512_cvtepi8_epi16(cast(*weights))
    }

    #[inline(always)]
    fn add_quad_dots(
        self,
        fused: Option<Vnni>,
        sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        let (bw, quad) = (self.avx512bw, self.avx512f._mm512_set1_epi32(cast(quad)));
        match fused {
            // SAFETY: `fused` proves that the CPU has it.
            Some(_) => unsafe { _mm512_dpbusd_epi32(sums, levels, quad) },
            None => bw._mm512_add_epi16(sums, bw._mm512_maddubs_epi16(levels, quad)),
        }
    }

    #[inline(always)]
    fn fold(self, fused: Option<Vnni>, sums: Self::Sums) -> Self::Sums {
        match fused {
            Some(_) => sums,
            None => self.avx512bw._mm512_madd_epi16(sums, self.splat_pair([1, 1])),
        }
    }

    #[inline(always)]
    fn splat_pair(self, pair: Pair) -> Self::Pairs {
        self.avx512f._mm512_set1_epi32(cast(pair))
    }

    #[inline(always)]
    fn add_dots(
        self,
        fused: Option<Vnni>,
        sums: Self::Sums,
        a: Self::Pairs,
        b: Self::Pairs,
    ) -> Self::Sums {
        match fused {
            // SAFETY: `fused` proves that the CPU has it.
            Some(_) => unsafe { _mm512_dpwssd_epi32(sums, a, b) },
            None => self.avx512f._mm512_add_epi32(sums, self.avx512bw._mm512_madd_epi16(a, b)),
        }
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Sums) -> [f32; LANES] {
        cast(self.avx512f._mm512_cvtepi32_ps(sums))
    }
}
