//! Prints the best rate, in GB/s, at which all cores together read memory that no cache can hold.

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

fn main() -> std::io::Result<()> {
    let mut memory = memmap2::MmapMut::map_anon(BYTES)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let words: &[u64] = bytemuck::cast_slice(&memory);
    let share = words.len().div_ceil(thread::available_parallelism()?.get());

    let mut best = f64::INFINITY;
    for pattern in [read::<1>, read::<2>, read::<4>, read::<8>].repeat(10) {
        let start = Instant::now();
        thread::scope(|scope| {
            words.chunks(share).for_each(|part| _ = scope.spawn(move || pattern(part)));
        });
        best = best.min(start.elapsed().as_secs_f64());
    }
    println!("{:.1}", BYTES as f64 / best / 1e9);
    Ok(())
}
