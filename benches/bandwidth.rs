//! Prints the best rate, in GB/s, at which all cores together read memory that no cache can hold.
//! After it comes their best rate of fused multiply-adds, in GFLOP/s.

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

fn flops(cores: usize) -> f64 {
    let start = Instant::now();
    let done: usize = thread::scope(|scope| {
        let all: Vec<_> =
            (0..cores).map(|_| scope.spawn(|| pulp::Arch::new().dispatch(Arithmetic))).collect();
        all.into_iter().filter_map(|thread| thread.join().ok()).sum()
    });
    done as f64 / start.elapsed().as_secs_f64()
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
    let flops = (0..20).map(|_| flops(cores)).fold(0.0, f64::max);
    println!("{:.1} {:.0}", BYTES as f64 / best / 1e9, flops / 1e9);
    Ok(())
}
