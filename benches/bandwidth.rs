//! Prints the best rate, in GB/s, at which all cores together read memory that no cache can hold.
//! After it comes their best rate of fused multiply-adds, in GFLOP/s, and of multiply-adds of bytes, in
//! G operations a second.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

/// About the size of GPT-2's weights.
const BYTES: usize = 512 << 20;

/// Reads `words` as `STREAMS` interleaved runs. More runs keep more reads in flight.
fn read<const STREAMS: usize>(words: &[u64]) {
    let (lines, _) = words.as_chunks::<8>();
    let run = lines.len() / STREAMS;
    let mut folded = 0;
    for line in 0..run {
        for stream in 0..STREAMS {
            // One word brings in its whole cache line.
            folded ^= lines[stream * run + line][0];
        }
    }
    black_box(folded);
}

/// Independent chains of the widest fused multiply-adds. It gives how many operations it did.
struct Arithmetic;

impl pulp::WithSimd for Arithmetic {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, s: S) -> usize {
        const STEPS: usize = 10_000_000;
        let (x, mut sums) = black_box((s.splat_f32s(0.5), [s.splat_f32s(1.0); 12]));
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = s.mul_add_f32s(x, x, *sum);
            }
        }
        2 * STEPS * size_of_val(&black_box(sums)) / size_of::<f32>()
    }
}

/// The same for the CPU's best products of bytes, each with the addition that it needs.
#[cfg(target_arch = "x86_64")]
fn byte_products() -> usize {
    use std::arch::x86_64::*;

    const STEPS: usize = 10_000_000;
    macro_rules! timed {
        ($features:literal, $one:expr, |$x:ident, $sum:ident| $step:expr) => {{
            #[target_feature(enable = $features)]
            fn run() -> usize {
                let ($x, mut sums) = black_box(($one, [$one; 12]));
                for _ in 0..STEPS {
                    for place in &mut sums {
                        let $sum = *place;
                        *place = $step;
                    }
                }
                2 * STEPS * size_of_val(&black_box(sums))
            }
            // SAFETY: the CPU has these features.
            unsafe { run() }
        }};
    }
    if is_x86_feature_detected!("avx512vnni") {
        timed!("avx512vnni", _mm512_set1_epi8(1), |x, sum| _mm512_dpbusd_epi32(sum, x, x))
    } else if is_x86_feature_detected!("avx512bw") {
        timed!("avx512bw", _mm512_set1_epi8(1), |x, sum| _mm512_add_epi16(
            sum,
            _mm512_maddubs_epi16(sum, x)
        ))
    } else if is_x86_feature_detected!("avxvnni") {
        timed!("avxvnni", _mm256_set1_epi8(1), |x, sum| _mm256_dpbusd_avx_epi32(sum, x, x))
    } else if is_x86_feature_detected!("avx2") {
        timed!("avx2", _mm256_set1_epi8(1), |x, sum| _mm256_add_epi16(
            sum,
            _mm256_maddubs_epi16(sum, x)
        ))
    } else {
        floats()
    }
}

/// Not measured: a dot product of bytes does four times the work of a fused multiply-add.
#[cfg(not(target_arch = "x86_64"))]
fn byte_products() -> usize {
    4 * floats()
}

fn floats() -> usize {
    pulp::Arch::new().dispatch(Arithmetic)
}

/// G operations a second, when each core does `work`.
fn rate(cores: usize, work: fn() -> usize) -> f64 {
    let start = Instant::now();
    let done: usize = thread::scope(|scope| {
        let all: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        all.into_iter().filter_map(|thread| thread.join().ok()).sum()
    });
    done as f64 / start.elapsed().as_secs_f64() / 1e9
}

fn main() -> std::io::Result<()> {
    let mut memory = memmap2::MmapMut::map_anon(BYTES)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let words: &[u64] = bytemuck::cast_slice(&memory);
    let cores = thread::available_parallelism()?.get();
    let share = words.len().div_ceil(cores);

    let mut best = f64::INFINITY;
    for pattern in [read::<1>, read::<2>, read::<4>, read::<8>].repeat(10) {
        let start = Instant::now();
        thread::scope(|scope| {
            words.chunks(share).for_each(|part| _ = scope.spawn(move || pattern(part)));
        });
        best = best.min(start.elapsed().as_secs_f64());
    }
    let [flops, bytes] =
        [floats, byte_products].map(|work| (0..20).map(|_| rate(cores, work)).fold(0.0, f64::max));
    println!("{:.1} {flops:.0} {bytes:.0}", BYTES as f64 / best / 1e9);
    Ok(())
}
