//! Moving the blocks of 16 stored rows into one panel. The byte offsets are those of ggml's block structs.

use super::layout::{BLOCK, EACH_BYTE, GROUP_BLOCKS, Layout, QUADS, Scales, set_levels};
use crate::ops::Quantization::{self, *};
use crate::ops::cpu::simd::{LANES, Line, Simd};
use crate::ops::cpu::widen::halves_mut;

/// The same stored unit of each of 16 rows.
#[derive(Clone, Copy)]
struct Units<'a> {
    /// From the first row's unit on.
    bytes: &'a [u8],
    row_bytes: usize,
}

impl Units<'_> {
    /// Each row's `N` bytes at `offset`.
    #[inline(always)]
    fn gather<const N: usize>(self, offset: usize) -> [[u8; N]; LANES] {
        let bytes = &self.bytes[offset..][..(LANES - 1) * self.row_bytes + N];
        let mut all = [[0; N]; LANES];
        for (lane, one) in all.iter_mut().enumerate() {
            // SAFETY: `bytes` ends with the last row's `N` bytes.
            *one = unsafe { bytes.as_ptr().add(lane * self.row_bytes).cast::<[u8; N]>().read() };
        }
        all
    }

    #[inline(always)]
    fn halves(self, offset: usize) -> [u16; LANES] {
        bytemuck::cast(self.gather::<2>(offset))
    }

    #[inline(always)]
    fn word<S: Simd>(self, s: S, offset: usize) -> S::F {
        s.load(&bytemuck::cast(self.gather::<4>(offset)))
    }

    /// The four bytes at `offset`, with the top bit of each flipped: signed bytes plus 128.
    #[inline(always)]
    fn unsigned<S: Simd>(self, s: S, offset: usize) -> S::F {
        let mut words: [u32; LANES] = bytemuck::cast(self.gather::<4>(offset));
        for word in &mut words {
            *word ^= 128 * EACH_BYTE;
        }
        s.load(&bytemuck::cast(words))
    }

    /// `count` bits from bit `first` on, of each of the four bytes at `offset`.
    #[inline(always)]
    fn field<S: Simd>(self, s: S, offset: usize, first: usize, count: usize) -> S::F {
        s.and(s.shift_right(self.word(s, offset), first as u32), ((1 << count) - 1) * EACH_BYTE)
    }
}

/// Fills the zeroed `lines` of a panel from 16 `stored` rows.
#[inline(always)]
pub(super) fn panel<S: Simd>(s: S, kind: Quantization, stored: &[u8], lines: &mut [Line]) {
    let (layout, row_bytes) = (Layout::of(kind), stored.len() / LANES);
    let (unit_blocks, unit_bytes) = (kind.unit() / BLOCK, kind.bytes(kind.unit()));
    for (group, lines) in lines.chunks_mut(layout.group_lines()).enumerate() {
        let (header, blocks) = lines.split_at_mut(layout.scales.header_lines());
        for (block, lines) in blocks.chunks_mut(layout.bits).enumerate() {
            let unit = (group * GROUP_BLOCKS + block) / unit_blocks;
            let units = Units { bytes: &stored[unit * unit_bytes..], row_bytes };
            set_scales(s, layout.scales, units, block, header);
            for quad in 0..QUADS {
                set_levels(s, layout.bits, lines, quad, levels(s, kind, units, block, quad));
            }
        }
    }
}

/// The levels of one `quad` of a group's `block`.
#[inline(always)]
fn levels<S: Simd>(s: S, kind: Quantization, units: Units, block: usize, quad: usize) -> S::F {
    let at = 4 * quad;
    let (low, high) = match kind {
        Q8_0 => return units.unsigned(s, 2 + at),
        Q4_0 | Q4_1 => {
            let start = if kind == Q4_0 { 2 } else { 4 };
            return units.field(s, start + at % 16, at / 16 * 4, 4);
        }
        Q4_K => return units.field(s, 16 + block / 2 * 32 + at, block % 2 * 4, 4),
        Q5_0 | Q5_1 => {
            // One word has the fifth bits, in input order. Each of a quad's four goes to a byte of its own.
            let start = if kind == Q5_0 { 2 } else { 4 };
            let mut fifth = s.and(s.shift_right(units.word(s, start), at as u32), 15);
            for places in [7, 14] {
                fifth = s.or(fifth, s.shift_left(fifth, places));
            }
            (units.field(s, start + 4 + at % 16, at / 16 * 4, 4), s.and(fifth, EACH_BYTE))
        }
        Q5_K => (
            units.field(s, 48 + block / 2 * 32 + at, block % 2 * 4, 4),
            units.field(s, 16 + at, block, 1),
        ),
        Q6_K => (
            units.field(s, block / 4 * 64 + block % 2 * 32 + at, block % 4 / 2 * 4, 4),
            units.field(s, 128 + block / 4 * 32 + at, block % 4 * 2, 2),
        ),
    };
    s.or(low, s.shift_left(high, 4))
}

#[inline(always)]
fn set_scales<S: Simd>(s: S, scales: Scales, units: Units, block: usize, header: &mut [Line]) {
    match scales {
        Scales::Plain => halves_mut(&mut header[block / 2])[block % 2] = units.halves(0),
        Scales::WithOffsets => *halves_mut(&mut header[block]) = [units.halves(0), units.halves(2)],
        Scales::ByHalves if block == 0 => {
            halves_mut(&mut header[0])[0] = units.halves(208);
            for (pair, line) in header[1..].iter_mut().enumerate() {
                *line = s.line(units.unsigned(s, 192 + 4 * pair));
            }
        }
        Scales::Nested if block == 0 => {
            // A file's offsets are subtracted.
            *halves_mut(&mut header[0]) =
                [units.halves(0), units.halves(2).map(|half| half ^ 0x8000)];
            for which in 0..2 {
                // Six bits each. The last four blocks keep their top two bits above the first four's six.
                let early = units.field(s, 4 + 4 * which, 0, 6);
                let top = s.shift_left(units.field(s, 4 + 4 * which, 6, 2), 4);
                let late = s.or(units.field(s, 12, 4 * which, 4), top);
                for block in 0..GROUP_BLOCKS {
                    let bytes = if block < 4 { early } else { late };
                    let byte = s.and(s.shift_right(bytes, 8 * (block % 4) as u32), 255);
                    let byte = s.shift_left(byte, 8 * (block % 2 * 2 + which) as u32);
                    header[1 + block / 2] = s.line(s.or(s.load(&header[1 + block / 2]), byte));
                }
            }
        }
        Scales::ByHalves | Scales::Nested => {}
    }
}
