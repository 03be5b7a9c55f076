//! AVX2, and AVX-512 with or without VNNI.

use std::arch::x86_64::{__m128i, __m256i, __m512i, _mm512_dpbusd_epi32, _mm512_dpwssd_epi32};

use pulp::cast;
use pulp::x86::{V3, V4};

use super::{Integers, LANES, Pair, Quad, WeightPairs, WeightQuads};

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

impl Integers for V3 {
    type Fused = ();
    type Sums = [__m256i; 2];
    type Pairs = [__m256i; 2];

    #[inline(always)]
    fn no_sums(self) -> Self::Sums {
        [self.avx._mm256_setzero_si256(); 2]
    }

    #[inline(always)]
    fn widen(self, weights: &WeightPairs) -> Self::Pairs {
        let [low, high]: [__m128i; 2] = cast(*weights);
        [self.avx2._mm256_cvtepi8_epi16(low), self.avx2._mm256_cvtepi8_epi16(high)]
    }

    #[inline(always)]
    fn nibbles(self, bytes: &WeightQuads) -> [Self::Sums; 2] {
        let (avx2, mask) = (self.avx2, self.avx._mm256_set1_epi8(15));
        let mut nibbles: [Self::Sums; 2] = [cast(*bytes); 2];
        for (half, bytes) in nibbles[0].into_iter().enumerate() {
            nibbles[0][half] = avx2._mm256_and_si256(bytes, mask);
            nibbles[1][half] = avx2._mm256_and_si256(avx2._mm256_srli_epi16::<4>(bytes), mask);
        }
        nibbles
    }

    #[inline(always)]
    fn add_quad_dots(
        self,
        _: Option<()>,
        sums: Self::Sums,
        nibbles: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        let (avx2, quad) = (self.avx2, self.avx._mm256_set1_epi32(cast(quad)));
        [
            avx2._mm256_add_epi16(sums[0], avx2._mm256_maddubs_epi16(nibbles[0], quad)),
            avx2._mm256_add_epi16(sums[1], avx2._mm256_maddubs_epi16(nibbles[1], quad)),
        ]
    }

    #[inline(always)]
    fn fold(self, _: Option<()>, sums: Self::Sums) -> Self::Sums {
        self.add_dots(None, self.no_sums(), sums, self.splat_pair([1, 1]))
    }

    #[inline(always)]
    fn splat_pair(self, pair: Pair) -> Self::Pairs {
        [self.avx._mm256_set1_epi32(cast(pair)); 2]
    }

    #[inline(always)]
    fn add_dots(
        self,
        _: Option<()>,
        sums: Self::Sums,
        a: Self::Pairs,
        b: Self::Pairs,
    ) -> Self::Sums {
        let avx2 = self.avx2;
        [
            avx2._mm256_add_epi32(sums[0], avx2._mm256_madd_epi16(a[0], b[0])),
            avx2._mm256_add_epi32(sums[1], avx2._mm256_madd_epi16(a[1], b[1])),
        ]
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
        match Vnni::try_new() {
            Some(vnni) => vnni.vectorize(
                #[inline(always)]
                || kernel(Some(vnni)),
            ),
            None => kernel(None),
        }
    }

    #[inline(always)]
    fn no_sums(self) -> Self::Sums {
        self.avx512f._mm512_setzero_si512()
    }

    #[inline(always)]
    fn widen(self, weights: &WeightPairs) -> Self::Pairs {
        self.avx512bw._mm512_cvtepi8_epi16(cast(*weights))
    }

    #[inline(always)]
    fn nibbles(self, bytes: &WeightQuads) -> [Self::Sums; 2] {
        let (f, bytes) = (self.avx512f, cast(*bytes));
        let (mask, high) = (f._mm512_set1_epi8(15), self.avx512bw._mm512_srli_epi16::<4>(bytes));
        [f._mm512_and_si512(bytes, mask), f._mm512_and_si512(high, mask)]
    }

    #[inline(always)]
    fn add_quad_dots(
        self,
        fused: Option<Vnni>,
        sums: Self::Sums,
        nibbles: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        let (bw, quad) = (self.avx512bw, self.avx512f._mm512_set1_epi32(cast(quad)));
        match fused {
            // SAFETY: `fused` proves that the CPU has it.
            Some(_) => unsafe { _mm512_dpbusd_epi32(sums, nibbles, quad) },
            None => bw._mm512_add_epi16(sums, bw._mm512_maddubs_epi16(nibbles, quad)),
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
