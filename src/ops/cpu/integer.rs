//! The integer half of the 16-lane vector. Integer sums are exact, so only speed differs here.

pub(super) const LANES: usize = 16;

/// Two consecutive weights for each of 16 outputs.
pub(super) type WeightPairs = [[i8; 2]; LANES];

/// Two consecutive activations.
pub(super) type Pair = [i16; 2];

/// Four bytes of weights for each of 16 outputs.
pub(super) type WeightQuads = [[u8; 4]; LANES];

/// Four consecutive activations.
pub(super) type Quad = [i8; 4];

pub(super) trait Integers: Copy {
    /// Proof that the CPU has dot-product instructions beyond those of this instruction set.
    type Fused: Copy;
    /// 16 sums of 32 bits.
    type Sums: Copy;
    /// 16 pairs of 16 bits.
    type Pairs: Copy;

    /// Runs the `kernel`, which must be inlined, with those instructions if the CPU has them.
    #[inline(always)]
    fn with_dot_products(self, kernel: impl FnOnce(Option<Self::Fused>)) {
        kernel(None)
    }

    fn no_sums(self) -> Self::Sums;
    fn widen(self, weights: &WeightPairs) -> Self::Pairs;
    fn splat_pair(self, pair: Pair) -> Self::Pairs;
    /// `sums + a[0] × b[0] + a[1] × b[1]` in each lane. It must not overflow.
    fn add_dots(
        self,
        fused: Option<Self::Fused>,
        sums: Self::Sums,
        a: Self::Pairs,
        b: Self::Pairs,
    ) -> Self::Sums;
    /// The low and the high four bits of each byte.
    fn nibbles(self, bytes: &WeightQuads) -> [Self::Sums; 2];
    /// Adds each lane's four `nibbles` times the `quad`. A lane may keep its sum as two of 16 bits.
    fn add_quad_dots(
        self,
        fused: Option<Self::Fused>,
        sums: Self::Sums,
        nibbles: Self::Sums,
        quad: Quad,
    ) -> Self::Sums;
    /// Makes each lane of such `sums` one number.
    fn fold(self, fused: Option<Self::Fused>, sums: Self::Sums) -> Self::Sums;
    fn to_floats(self, sums: Self::Sums) -> [f32; LANES];
}

/// Plain loops, which the compiler turns into widening multiply-adds.
macro_rules! plain_integers {
    ($native:ty, $inline:ident) => {
        impl Integers for $native {
            type Fused = ();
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
            fn nibbles(self, bytes: &WeightQuads) -> [Self::Sums; 2] {
                [0, 4]
                    .map(|shift| bytes.map(|quad| i32::from_le_bytes(quad) >> shift & 0x0f0f_0f0f))
            }

            #[inline($inline)]
            fn add_quad_dots(
                self,
                _: Option<()>,
                mut sums: Self::Sums,
                nibbles: Self::Sums,
                quad: Quad,
            ) -> Self::Sums {
                for lane in 0..LANES {
                    for (level, x) in nibbles[lane].to_le_bytes().into_iter().zip(quad) {
                        sums[lane] += i32::from(level) * i32::from(x);
                    }
                }
                sums
            }

            #[inline(always)]
            fn fold(self, _: Option<()>, sums: Self::Sums) -> Self::Sums {
                sums
            }

            #[inline($inline)]
            fn splat_pair(self, pair: Pair) -> Self::Pairs {
                [[pair[0]; LANES], [pair[1]; LANES]]
            }

            #[inline($inline)]
            fn add_dots(
                self,
                _: Option<()>,
                mut sums: Self::Sums,
                a: Self::Pairs,
                b: Self::Pairs,
            ) -> Self::Sums {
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
            let (mask, high) =
                (f._mm512_set1_epi8(15), self.avx512bw._mm512_srli_epi16::<4>(bytes));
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
}
