//! Where a panel keeps its blocks' levels and scales.
//!
//! A panel is a series of groups of 8 blocks, of which the last may have fewer. A group has a header with
//! its scales, and then a line for each bit of each block's levels. A lane is an output, and a quad is
//! four consecutive inputs: one byte each in a lane.
//!
//! | Bits | A block's lines |
//! | --- | --- |
//! | 8 | A line for each quad |
//! | 4 | A line for each two quads, with the first quad in the low nibbles |
//! | 5, 6 | The same for the low 4 bits. The higher bits of quad after quad then fill each byte from its lowest bit |

use crate::ops::Quantization;
use crate::ops::cpu::integer::Integers;
use crate::ops::cpu::simd::{Line, Simd};
use crate::ops::cpu::widen::{F16, Widen};

/// Inputs in a block.
pub(super) const BLOCK: usize = 32;
pub(super) const QUADS: usize = BLOCK / 4;
pub(super) const GROUP_BLOCKS: usize = 8;

/// A 1 in each byte of a lane.
pub(super) const EACH_BYTE: u32 = 0x0101_0101;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub bits: usize,
    /// The level that stands for 0.
    pub zero: i32,
    pub scales: Scales,
}

/// What a group's header holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scales {
    /// An F16 scale for each block.
    Plain,
    /// An F16 scale and offset for each block.
    WithOffsets,
    /// A line with an F16 scale and offset for the group. Then each block has a byte that multiplies each.
    Nested,
    /// A line with an F16 scale for the group. Then each half of a block has a byte, and `scale × (byte − 128)`.
    ByHalves,
}

impl Layout {
    pub fn of(kind: Quantization) -> Self {
        let (bits, zero, scales) = match kind {
            Quantization::Q4_0 => (4, 8, Scales::Plain),
            Quantization::Q4_1 => (4, 0, Scales::WithOffsets),
            Quantization::Q4_K => (4, 0, Scales::Nested),
            Quantization::Q5_0 => (5, 16, Scales::Plain),
            Quantization::Q5_1 => (5, 0, Scales::WithOffsets),
            Quantization::Q5_K => (5, 0, Scales::Nested),
            Quantization::Q6_K => (6, 32, Scales::ByHalves),
            Quantization::Q8_0 => (8, 128, Scales::Plain),
        };
        Self { bits, zero, scales }
    }

    #[inline(always)]
    pub fn group_lines(self) -> usize {
        self.scales.header_lines() + GROUP_BLOCKS * self.bits
    }

    #[inline(always)]
    pub fn panel_lines(self, blocks: usize) -> usize {
        blocks.div_ceil(GROUP_BLOCKS) * self.scales.header_lines() + blocks * self.bits
    }
}

impl Scales {
    #[inline(always)]
    pub fn header_lines(self) -> usize {
        match self {
            Self::Plain => GROUP_BLOCKS / 2,
            Self::WithOffsets => GROUP_BLOCKS,
            Self::Nested | Self::ByHalves => 1 + GROUP_BLOCKS / 2,
        }
    }

    #[inline(always)]
    pub fn has_offsets(self) -> bool {
        matches!(self, Self::WithOffsets | Self::Nested)
    }

    /// A block's scale and offset, or the scales of its two halves. Each is exact in FP32.
    #[inline(always)]
    pub fn of_block<S: Simd>(self, s: S, header: &[Line], block: usize) -> [S::F; 2] {
        match self {
            Self::Plain => [F16::widen(s, &header[block / 2], block); 2],
            Self::WithOffsets => {
                [F16::widen(s, &header[block], 0), F16::widen(s, &header[block], 1)]
            }
            Self::Nested | Self::ByHalves => {
                let (n, bytes) = (s.integers(), s.load(&header[1 + block / 2]));
                let mut factors = [bytes; 2];
                for (at, factor) in factors.iter_mut().enumerate() {
                    let byte = s.and(s.shift_right(bytes, 8 * (block % 2 * 2 + at) as u32), 255);
                    let byte = s.load(&n.to_floats(n.load(&s.line(byte))));
                    *factor = match self {
                        Self::Nested => s.mul(byte, F16::widen(s, &header[0], at)),
                        _ => s.mul(s.sub(byte, s.splat(128.0)), F16::widen(s, &header[0], 0)),
                    };
                }
                factors
            }
        }
    }
}

/// The line, and the bit of each byte, at which a `quad` has what its levels have beyond 4 bits.
#[inline(always)]
fn high_place(bits: usize, quad: usize) -> (usize, u32) {
    let start = quad * (bits - 4);
    (4 + start / 8, start as u32 % 8)
}

/// Reads a block's levels two quads at a time, with shifts that are the same for every pair.
#[derive(Clone, Copy)]
pub(super) struct Levels<'a, S: Simd> {
    bits: usize,
    block: &'a [Line],
    /// The higher bits that are still to be read, from the lowest bit of each byte on.
    high: S::F,
}

impl<'a, S: Simd> Levels<'a, S> {
    /// Starts at the even quad `first`. With 6 bits, reading must stay within one half of the block.
    #[inline(always)]
    pub fn new(s: S, bits: usize, block: &'a [Line], first: usize) -> Self {
        let (line, place) = if matches!(bits, 5 | 6) { high_place(bits, first) } else { (0, 0) };
        Self { bits, block, high: s.shift_right(s.load(&block[line]), place) }
    }

    /// The levels of the next two quads, a byte each. `pair` is the number of that pair in the block.
    #[inline(always)]
    pub fn next(&mut self, s: S, pair: usize) -> [S::F; 2] {
        if self.bits == 8 {
            return [s.load(&self.block[2 * pair]), s.load(&self.block[2 * pair + 1])];
        }
        let (both, extra) = (s.load(&self.block[pair]), self.bits as u32 - 4);
        let mut levels =
            [s.and(both, 15 * EACH_BYTE), s.and(s.shift_right(both, 4), 15 * EACH_BYTE)];
        if extra > 0 {
            for (levels, places) in levels.iter_mut().zip([4, 4 - extra]) {
                let high =
                    s.and(s.shift_left(self.high, places), ((1 << self.bits) - 16) * EACH_BYTE);
                *levels = s.or(*levels, high);
            }
            self.high = s.shift_right(self.high, 2 * extra);
        }
        levels
    }
}

/// Puts the `levels` of one `quad` into a `block` whose bits for that quad are still zero.
#[inline(always)]
pub(super) fn set_levels<S: Simd>(
    s: S,
    bits: usize,
    block: &mut [Line],
    quad: usize,
    levels: S::F,
) {
    if bits == 8 {
        return block[quad] = s.line(levels);
    }
    let low = s.shift_left(s.and(levels, 15 * EACH_BYTE), quad as u32 % 2 * 4);
    block[quad / 2] = s.line(s.or(s.load(&block[quad / 2]), low));
    if bits > 4 {
        let (line, place) = high_place(bits, quad);
        let high = s.shift_left(s.and(s.shift_right(levels, 4), 15 * EACH_BYTE), place);
        block[line] = s.line(s.or(s.load(&block[line]), high));
    }
}
