//! The integer half of the 16-lane vector. Integer sums are exact, so only speed differs here.

pub(super) const LANES: usize = 16;

/// Two consecutive weights for each of 16 outputs.
pub(super) type WeightPairs = [[i8; 2]; LANES];

/// Two consecutive activations.
pub(super) type Pair = [i16; 2];

pub(super) trait Integers: Copy {
    /// 16 sums of 32 bits.
    type Sums: Copy;
    /// 16 pairs of 16 bits.
    type Pairs: Copy;

    fn no_sums(self) -> Self::Sums;
    fn widen(self, weights: &WeightPairs) -> Self::Pairs;
    /// The low and the high four bits of widened bytes, each as a signed number.
    fn nibbles(self, bytes: Self::Pairs) -> [Self::Pairs; 2];
    fn splat_pair(self, pair: Pair) -> Self::Pairs;
    /// `sums + a[0] × b[0] + a[1] × b[1]` in each lane. It must not overflow.
    fn add_dots(self, sums: Self::Sums, a: Self::Pairs, b: Self::Pairs) -> Self::Sums;
    fn to_floats(self, sums: Self::Sums) -> [f32; LANES];
}

/// Plain loops, which the compiler turns into widening multiply-adds.
macro_rules! plain_integers {
    ($native:ty, $inline:ident) => {
        impl Integers for $native {
            type Sums = [i32; LANES];
            type Pairs = [[i16; LANES]; 2];

            #[inline($inline)]
            fn no_sums(self) -> Self::Sums {
                [0; LANES]
            }

            #[inline($inline)]
            fn widen(self, weights: &WeightPairs) -> Self::Pairs {
                [weights.map(|pair| pair[0].into()), weights.map(|pair| pair[1].into())]
            }

            #[inline($inline)]
            fn nibbles(self, bytes: Self::Pairs) -> [Self::Pairs; 2] {
                [
                    bytes.map(|half| half.map(|x| x << 12 >> 12)),
                    bytes.map(|half| half.map(|x| x >> 4)),
                ]
            }

            #[inline($inline)]
            fn splat_pair(self, pair: Pair) -> Self::Pairs {
                [[pair[0]; LANES], [pair[1]; LANES]]
            }

            #[inline($inline)]
            fn add_dots(self, mut sums: Self::Sums, a: Self::Pairs, b: Self::Pairs) -> Self::Sums {
                for half in 0..2 {
                    for lane in 0..LANES {
                        let product = i32::from(a[half][lane]) * i32::from(b[half][lane]);
                        sums[lane] = sums[lane].wrapping_add(product);
                    }
                }
                sums
            }

            #[inline($inline)]
            fn to_floats(self, sums: Self::Sums) -> [f32; LANES] {
                sums.map(|sum| sum as f32)
            }
        }
    };
}

plain_integers!(pulp::Scalar128b, never);
#[cfg(target_arch = "aarch64")]
plain_integers!(pulp::aarch64::Neon, always);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, __m256i, __m512i};

    use pulp::cast;
    use pulp::x86::{V3, V4};

    use super::{Integers, LANES, Pair, WeightPairs};

    impl Integers for V3 {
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
        fn nibbles(self, bytes: Self::Pairs) -> [Self::Pairs; 2] {
            let mut nibbles = [bytes; 2];
            for (half, bytes) in bytes.into_iter().enumerate() {
                nibbles[0][half] =
                    self.avx2._mm256_srai_epi16::<12>(self.avx2._mm256_slli_epi16::<12>(bytes));
                nibbles[1][half] = self.avx2._mm256_srai_epi16::<4>(bytes);
            }
            nibbles
        }

        #[inline(always)]
        fn splat_pair(self, pair: Pair) -> Self::Pairs {
            [self.avx._mm256_set1_epi32(cast(pair)); 2]
        }

        #[inline(always)]
        fn add_dots(self, sums: Self::Sums, a: Self::Pairs, b: Self::Pairs) -> Self::Sums {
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
        type Sums = __m512i;
        type Pairs = __m512i;

        #[inline(always)]
        fn no_sums(self) -> Self::Sums {
            self.avx512f._mm512_setzero_si512()
        }

        #[inline(always)]
        fn widen(self, weights: &WeightPairs) -> Self::Pairs {
            self.avx512bw._mm512_cvtepi8_epi16(cast(*weights))
        }

        #[inline(always)]
        fn nibbles(self, bytes: Self::Pairs) -> [Self::Pairs; 2] {
            let bw = self.avx512bw;
            [
                bw._mm512_srai_epi16::<12>(bw._mm512_slli_epi16::<12>(bytes)),
                bw._mm512_srai_epi16::<4>(bytes),
            ]
        }

        #[inline(always)]
        fn splat_pair(self, pair: Pair) -> Self::Pairs {
            self.avx512f._mm512_set1_epi32(cast(pair))
        }

        #[inline(always)]
        fn add_dots(self, sums: Self::Sums, a: Self::Pairs, b: Self::Pairs) -> Self::Sums {
            self.avx512f._mm512_add_epi32(sums, self.avx512bw._mm512_madd_epi16(a, b))
        }

        #[inline(always)]
        fn to_floats(self, sums: Self::Sums) -> [f32; LANES] {
            cast(self.avx512f._mm512_cvtepi32_ps(sums))
        }
    }
}
