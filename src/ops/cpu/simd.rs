//! A 16-lane vector on every instruction set, and the choice between them at run time.
//!
//! Kernels are written once against [`Simd`]. The lane count does not follow the hardware, so
//! neither does the order of a sum.
//!
//! Everything that a kernel calls must be `#[inline(always)]`, and closures are best avoided: code
//! that is not inlined into [`vectorize`] is compiled without the instruction set.

use bytemuck::{Pod, cast};

use super::integer::Integers;
pub(super) use super::integer::LANES;

/// One vector in memory: a cache line.
pub(super) type Line = [f32; LANES];

/// An instruction set. Holding one proves that the CPU has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    /// Plain Rust on arrays of four, left to the compiler to vectorise.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

impl Isa {
    /// What this CPU can run, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
        ]
        .into_iter()
        .flatten()
    }

    pub fn detect() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }

    /// Whether one instruction multiplies and adds bytes.
    pub(super) fn has_byte_products(self) -> bool {
        match self {
            Self::Portable => false,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) | Self::Avx512(_) => true,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => std::arch::is_aarch64_feature_detected!("dotprod"),
        }
    }

    /// Whether one instruction does 64 products of bytes and adds them up.
    pub(super) fn has_wide_dot_products(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => is_x86_feature_detected!("avx512vnni"),
            _ => false,
        }
    }

    /// Whether each fused multiply-add is a library call.
    pub(super) fn emulates_fma(self) -> bool {
        cfg!(target_arch = "x86_64") && matches!(self, Self::Portable)
    }
}

/// Runs a kernel: evaluates `$body`, compiled for the instruction set `$isa`, with `$s` as its [`Simd`].
macro_rules! vectorize {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa {
            $crate::ops::cpu::Isa::Portable => vectorize!(@on pulp::Scalar128b, 4, $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::ops::cpu::Isa::Avx2(native) => vectorize!(@on native, 2, $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::ops::cpu::Isa::Avx512(native) => vectorize!(@on native, 1, $s, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::ops::cpu::Isa::Neon(native) => vectorize!(@on native, 4, $s, $body),
        }
    };
    (@on $native:expr, $registers:literal, $s:ident, $body:expr) => {{
        let $s = $crate::ops::cpu::simd::Wide::<_, $registers>($native);
        $crate::ops::cpu::simd::Simd::enter($s, #[inline(always)] || $body)
    }};
}
pub(super) use vectorize;

/// Lane-wise operations, each correctly rounded and so the same on every instruction set.
pub(super) trait Simd: Copy {
    type F: Copy;
    type I: Integers;

    /// How many vectors fit in registers with room left for operands.
    const ACCUMULATORS: usize;

    /// For [`vectorize`]. A closure that is not declared `FnOnce` would get a shim, which is not inlined.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn integers(self) -> Self::I;
    fn splat(self, x: f32) -> Self::F;
    fn load(self, line: &Line) -> Self::F;
    fn line(self, x: Self::F) -> Line;

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a × b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `if a < b { yes } else { no }`. Hardware `min` and `max` disagree about NaN; this does not.
    fn if_less(self, a: Self::F, b: Self::F, yes: Self::F, no: Self::F) -> Self::F;
    /// Only where the result does not matter for a NaN operand, or for zeros of opposite sign.
    fn larger(self, a: Self::F, b: Self::F) -> Self::F;

    // These work on the bits of each lane.
    fn and(self, x: Self::F, mask: u32) -> Self::F;
    fn or(self, a: Self::F, b: Self::F) -> Self::F;
    fn shift_left(self, x: Self::F, places: u32) -> Self::F;
    fn shift_right(self, x: Self::F, places: u32) -> Self::F;

    #[inline(always)]
    fn abs(self, x: Self::F) -> Self::F {
        self.and(x, u32::MAX >> 1)
    }

    /// The first 16 of `values`, with `filler` in the lanes beyond its end.
    #[inline(always)]
    fn load_or(self, values: &[f32], filler: f32) -> Self::F {
        if let Some(line) = values.first_chunk() {
            return self.load(line);
        }
        let mut line = [filler; LANES];
        line[..values.len()].copy_from_slice(values);
        self.load(&line)
    }

    /// Stores as many lanes as `out` has room for.
    #[inline(always)]
    fn store(self, x: Self::F, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(line) => *line = self.line(x),
            None => out.copy_from_slice(&self.line(x)[..out.len()]),
        }
    }

    /// The sum of the lanes, in a fixed tree order.
    #[inline(always)]
    fn sum(self, x: Self::F) -> f32 {
        let mut line = self.line(x);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                line[lane] += line[lane + half];
            }
        }
        line[0]
    }

    /// The largest of `values`, ignoring NaN.
    #[inline(always)]
    fn largest(self, values: &[f32]) -> f32 {
        let mut best = self.splat(f32::NEG_INFINITY);
        for chunk in values.chunks(LANES) {
            let x = self.load_or(chunk, f32::NEG_INFINITY);
            best = self.if_less(best, x, x, best);
        }
        let mut largest = f32::NEG_INFINITY;
        for lane in self.line(best) {
            largest = if largest < lane { lane } else { largest };
        }
        largest
    }

    /// The first index at which `values` has `wanted`.
    #[inline(always)]
    fn position(self, values: &[f32], wanted: f32) -> Option<usize> {
        // Whole runs are compared without a branch, so that it vectorises.
        const RUN: usize = 4 * LANES;
        for (index, run) in values.chunks(RUN).enumerate() {
            let mut found = false;
            for &value in run {
                found |= value == wanted;
            }
            if found {
                return run.iter().position(|&value| value == wanted).map(|at| index * RUN + at);
            }
        }
        None
    }

    /// eˣ within 2 ulp. It is 0 below -80, which keeps denormals out of later sums, and saturates
    /// above 88. NaN stays NaN.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding this leaves round(x) + 127, a biased exponent, in the low mantissa bits.
        const ROUND: f32 = 12_582_912.0 + 127.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - std::f32::consts::LN_2 as f64) as f32;

        let highest = self.splat(88.0);
        let x = self.if_less(highest, x, highest, x);
        // x = n ln 2 + r with |r| <= ln 2 / 2, and eʳ by its Taylor series.
        let rounded = self.fma(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUND));
        let n = self.sub(rounded, self.splat(ROUND));
        let r = self.fma(n, self.splat(-std::f32::consts::LN_2), x);
        let r = self.fma(n, self.splat(-LN_2_LOW), r);
        let mut series = self.splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.fma(series, r, self.splat(1.0 / factorial));
        }
        let y = self.mul(series, self.shift_left(rounded, 23));
        self.if_less(x, self.splat(-80.0), self.splat(0.0), y)
    }

    /// The tanh form of GELU, using (1 + tanh u) / 2 = 1 / (1 + exp(-2u)).
    #[inline(always)]
    fn gelu(self, x: Self::F) -> Self::F {
        const LINEAR: f32 = -std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        let slope = self.fma(self.mul(x, x), self.splat(0.044715 * LINEAR), self.splat(LINEAR));
        self.logistic_times(x, self.mul(x, slope))
    }

    /// The erf form of GELU, as max(x, 0) - |x| erfc(|x| / √2) / 2. The erfc is formula 7.1.26 of
    /// Abramowitz and Stegun, which is within 1.5e-7.
    #[inline(always)]
    fn erf_gelu(self, x: Self::F) -> Self::F {
        const SLOPE: f32 = 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2;
        let (size, zero, one) = (self.abs(x), self.splat(0.0), self.splat(1.0));
        let t = self.div(one, self.fma(size, self.splat(SLOPE), one));
        let mut series = self.splat(-0.5 * 1.061_405_4);
        for factor in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
            series = self.fma(series, t, self.splat(-0.5 * factor));
        }
        let bell = self.exp(self.mul(self.mul(x, x), self.splat(-0.5)));
        let tail = self.mul(self.mul(series, self.mul(t, size)), bell);
        self.add(self.if_less(zero, x, x, zero), tail)
    }

    #[inline(always)]
    fn silu(self, x: Self::F) -> Self::F {
        self.logistic_times(x, self.sub(self.splat(0.0), x))
    }

    #[inline(always)]
    fn sigmoid(self, x: Self::F) -> Self::F {
        self.logistic_times(self.splat(1.0), self.sub(self.splat(0.0), x))
    }

    /// ln(1 + eˣ), as max(x, 0) + ln(1 + u) with u = exp(-|x|). That logarithm is 2 atanh(u / (2 + u)), by its series.
    #[inline(always)]
    fn softplus(self, x: Self::F) -> Self::F {
        let zero = self.splat(0.0);
        let u = self.exp(self.sub(zero, self.abs(x)));
        let z = self.div(u, self.add(self.splat(2.0), u));
        let mut series = self.splat(2.0 / 15.0);
        for odd in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
            series = self.fma(series, self.mul(z, z), self.splat(2.0 / odd));
        }
        self.fma(series, z, self.if_less(zero, x, x, zero))
    }

    /// `x / (1 + exp(power))`.
    #[inline(always)]
    fn logistic_times(self, x: Self::F, power: Self::F) -> Self::F {
        // The cap keeps the quotient clear of the denormal range, where some CPUs crawl.
        let cap = self.splat(60.0);
        let power = self.if_less(cap, power, cap, power);
        self.div(x, self.add(self.splat(1.0), self.exp(power)))
    }
}

/// `N` native registers as one 16-lane vector.
#[derive(Clone, Copy)]
pub(super) struct Wide<S, const N: usize>(pub S);

/// Applies `$body` to each native register of the operands.
macro_rules! each {
    ($first:ident $(, $rest:ident)* => $body:expr) => {{
        let mut out = $first;
        for part in 0..N {
            let ($first, $($rest),*) = ($first[part], $($rest[part]),*);
            out[part] = $body;
        }
        out
    }};
}

/// Methods that are each one `$native` operation.
macro_rules! binary {
    ($($name:ident: $native:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::F, b: Self::F) -> Self::F {
            each!(a, b => self.0.$native(a, b))
        }
    )*};
}

impl<S: pulp::Simd + Integers, const N: usize> Simd for Wide<S, N>
where
    [S::f32s; N]: Pod,
{
    type F = [S::f32s; N];
    type I = S;

    const ACCUMULATORS: usize = if N == 1 { 24 } else { 6 };

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.vectorize(kernel)
    }

    binary!(add: add_f32s, sub: sub_f32s, mul: mul_f32s, div: div_f32s, larger: max_f32s);

    #[inline(always)]
    fn integers(self) -> S {
        self.0
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::F {
        [self.0.splat_f32s(x); N]
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Self::F {
        cast(*line)
    }

    #[inline(always)]
    fn line(self, x: Self::F) -> Line {
        cast(x)
    }

    #[inline(always)]
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F {
        if const { N == 4 && cfg!(target_arch = "x86_64") } {
            return cast(emulated_fma(cast(a), cast(b), cast(c)));
        }
        each!(a, b, c => self.0.mul_add_f32s(a, b, c))
    }

    #[inline(always)]
    fn if_less(self, a: Self::F, b: Self::F, yes: Self::F, no: Self::F) -> Self::F {
        // pulp's `select_f32s` is not always inlined; its integer twin is.
        each!(a, b, yes, no => cast(self.0.select_u32s(self.0.less_than_f32s(a, b), cast(yes), cast(no))))
    }

    #[inline(always)]
    fn and(self, x: Self::F, mask: u32) -> Self::F {
        each!(x => cast(self.0.and_u32s(cast(x), self.0.splat_u32s(mask))))
    }

    #[inline(always)]
    fn shift_left(self, x: Self::F, places: u32) -> Self::F {
        each!(x => cast(self.0.wrapping_dyn_shl_u32s(cast(x), self.0.splat_u32s(places))))
    }

    #[inline(always)]
    fn shift_right(self, x: Self::F, places: u32) -> Self::F {
        each!(x => cast(self.0.wrapping_dyn_shr_u32s(cast(x), self.0.splat_u32s(places))))
    }

    #[inline(always)]
    fn or(self, a: Self::F, b: Self::F) -> Self::F {
        each!(a, b => cast(self.0.or_u32s(cast(a), cast(b))))
    }
}

/// FMA as 16 library calls. If inlined, they would make up most of the kernels' machine code.
#[inline(never)]
fn emulated_fma(a: Line, b: Line, c: Line) -> Line {
    std::array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults and changes no state that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn erf_gelu_is_within_a_millionth() {
        for isa in Isa::available() {
            let gelu = |x: f32| vectorize!(isa, |s| s.line(s.erf_gelu(s.splat(x)))[0]);
            for x in (-2000..2000).map(|step| step as f32 / 100.0) {
                let exact = f64::from(x) * libm::erfc(f64::from(-x) / 2_f64.sqrt()) / 2.0;
                assert!((f64::from(gelu(x)) - exact).abs() < 1e-6, "{x} on {}", isa.name());
            }
            assert!(gelu(f32::NAN).is_nan());
        }
    }

    #[test]
    fn softplus_is_within_a_millionth_of_its_value() {
        for x in (-700..700).map(|step| step as f32 / 10.0) {
            let ours = vectorize!(Isa::detect(), |s| s.line(s.softplus(s.splat(x))))[0];
            assert!((f64::from(ours) / f64::from(x).exp().ln_1p() - 1.0).abs() < 1e-6, "{x}");
        }
    }

    #[test]
    fn exp_is_within_two_ulp() {
        for isa in Isa::available() {
            let exp = |x: f32| vectorize!(isa, |s| s.line(s.exp(s.splat(x)))[0]);
            for step in -80_000..88_000 {
                let x = step as f32 / 1000.0;
                let expected = f64::from(x).exp() as f32;
                let ulp = exp(x).to_bits().abs_diff(expected.to_bits());
                assert!(ulp <= 2, "exp({x}) is {ulp} ulp off on {}", isa.name());
            }
            assert_eq!(exp(f32::NEG_INFINITY), 0.0);
            assert!(exp(f32::INFINITY).is_finite());
            assert!(exp(f32::NAN).is_nan());
        }
    }
}
