//! Integer operations on the 16-lane vector, and its conversions. All are exact, so instruction sets differ
//! only in speed.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) const LANES: usize = 16;

/// Two consecutive weights for each of 16 outputs.
pub(super) type WeightPairs = [[i8; 2]; LANES];

/// Two consecutive activations.
pub(super) type Pair = [i16; 2];

/// Four consecutive activations.
pub(super) type Quad = [i8; 4];

/// Makes x86 kernels run as on a CPU without VNNI. No result changes, so other tests are not disturbed.
#[cfg(test)]
pub(super) static WITHOUT_VNNI: std::sync::atomic::AtomicBool =
    std::sync::atomic::AtomicBool::new(false);

pub(super) trait Integers: Copy {
    /// Proof that the CPU has dot-product instructions beyond those of this instruction set.
    type Fused: Copy;
    /// 16 sums of 32 bits.
    type Sums: bytemuck::Pod;
    /// 16 pairs of 16 bits.
    type Pairs: Copy;

    const IS_PORTABLE: bool = false;

    /// Runs `kernel`, which must be inlined, with the dot-product instructions if the CPU has them.
    #[inline(always)]
    fn with_dot_products(self, kernel: impl FnOnce(Option<Self::Fused>)) {
        kernel(None)
    }

    /// Whether [`add_quad_dots`](Self::add_quad_dots) keeps two 16-bit partial sums in a lane.
    #[inline(always)]
    fn has_narrow_sums(self, _: Option<Self::Fused>) -> bool {
        false
    }

    /// Whether [`add_byte_dots`](Self::add_byte_dots) takes 128 from each level.
    #[inline(always)]
    fn centres_bytes(self, _: Option<Self::Fused>) -> bool {
        true
    }

    #[inline(always)]
    fn no_sums(self) -> Self::Sums {
        self.splat_sum(0)
    }

    #[inline(always)]
    fn splat_sum(self, sum: i32) -> Self::Sums {
        bytemuck::cast([sum; LANES])
    }

    /// The bits of a `line` as integers.
    #[inline(always)]
    fn load(self, line: &[f32; LANES]) -> Self::Sums {
        bytemuck::cast(*line)
    }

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
    /// Adds the dot product of each lane's four `levels`, each below 128, with `quad`.
    fn add_quad_dots(
        self,
        fused: Option<Self::Fused>,
        sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums;
    /// The same for levels of 8 bits, and with 32-bit sums. No activation may be −128.
    fn add_byte_dots(
        self,
        fused: Option<Self::Fused>,
        sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums;
    /// Reduces each lane of [`add_quad_dots`](Self::add_quad_dots)'s `sums` to one 32-bit sum.
    #[inline(always)]
    fn fold(self, _: Option<Self::Fused>, sums: Self::Sums) -> Self::Sums {
        sums
    }
    /// Widens F16 values.
    fn halves_to_floats(self, halves: &[u16; LANES]) -> [f32; LANES];
    fn to_floats(self, sums: Self::Sums) -> [f32; LANES];
}

/// Plain loops.
impl Integers for pulp::Scalar128b {
    type Fused = ();
    type Sums = [i32; LANES];
    type Pairs = [[i16; LANES]; 2];

    const IS_PORTABLE: bool = true;

    #[inline(never)]
    fn widen(self, weights: &WeightPairs) -> Self::Pairs {
        [weights.map(|pair| pair[0].into()), weights.map(|pair| pair[1].into())]
    }

    #[inline(never)]
    fn add_quad_dots(
        self,
        _: Option<()>,
        mut sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        for lane in 0..LANES {
            for (level, x) in levels[lane].to_le_bytes().into_iter().zip(quad) {
                sums[lane] += i32::from(level) * i32::from(x);
            }
        }
        sums
    }

    #[inline(never)]
    fn add_byte_dots(
        self,
        _: Option<()>,
        sums: Self::Sums,
        levels: Self::Sums,
        quad: Quad,
    ) -> Self::Sums {
        let centre = 128 * quad.into_iter().map(i32::from).sum::<i32>();
        self.add_quad_dots(None, sums, levels, quad).map(|sum| sum - centre)
    }

    #[inline(never)]
    fn halves_to_floats(self, halves: &[u16; LANES]) -> [f32; LANES] {
        halves.map(|half| half::f16::from_bits(half).to_f32())
    }

    #[inline(never)]
    fn splat_pair(self, pair: Pair) -> Self::Pairs {
        [[pair[0]; LANES], [pair[1]; LANES]]
    }

    #[inline(never)]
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

    #[inline(never)]
    fn to_floats(self, sums: Self::Sums) -> [f32; LANES] {
        sums.map(|sum| sum as f32)
    }
}
