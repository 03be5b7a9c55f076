//! The short convolution and the gated delta net, position by position.
//!
//! Prefill takes the same steps as decoding, so chunking cannot change a sum.

use super::Cpu;
use super::norm::RowNorm;
use super::shared::{Shared, Unwritten};
use super::simd::{LANES, Line, Simd, prefetch, vectorize};
use crate::ops::cache_layout::{Panels, RING_PANEL, STATE_PANEL, StateRegion};
use crate::ops::{DeltaShape, MOST_UNSETTLED, Recurrence, RecurrentKind, SlotMapping, StateSlot};

const RING_LINES: usize = RING_PANEL / LANES;

/// One position of a ring panel.
type RingRow = [Line; RING_LINES];

/// A task reads a narrow piece of each row, which the CPU does not fetch ahead by itself.
const ROWS_AHEAD: usize = 6;

/// One key dimension of a state panel.
type StateRow = [Line; STATE_PANEL / LANES];

/// What a query's or key's squared length is increased by, before it is scaled to length 1.
const LENGTH_EPSILON: f32 = 1e-6;

/// One recurrent layer's part of a pass.
pub(super) struct Recurrent<'a> {
    pub cpu: &'a Cpu,
    pub region: &'a StateRegion,
    pub pool: &'a Shared<'a, Line>,
    pub block_words: usize,
    /// Each sequence, with its first row. No two share a state block.
    pub sequences: &'a [(usize, SlotMapping)],
    pub x: &'a [f32],
}

/// A sequence's rows from its settled position on, in the buffer between the convolution and the delta net.
#[derive(Clone, Copy)]
struct Run<'a> {
    mapping: &'a SlotMapping,
    /// The row of the first new position in the layer's input and output.
    row: usize,
    /// The row of the settled position in the buffer.
    buffered: usize,
}

impl Recurrent<'_> {
    pub fn run(&self) -> Vec<f32> {
        let shape = self.region.layer.shape;
        let (mut runs, mut rows, mut buffered) = (Vec::new(), 0, 0);
        for &(row, ref mapping) in self.sequences {
            runs.push(Run { mapping, row, buffered });
            (rows, buffered) = (
                row + mapping.positions.len(),
                buffered + mapping.positions.end - mapping.state.from,
            );
        }
        let panels = shape.channels().div_ceil(RING_PANEL);
        let convolve = |out: Unwritten| {
            self.cpu.pool.run(runs.len() * panels, |task| {
                vectorize!(self.cpu.isa, |s| self.convolve(
                    s,
                    runs[task / panels],
                    task % panels,
                    &out
                ));
            });
        };
        let RecurrentKind::GatedDelta(delta) = shape.kind else {
            // SAFETY: the tasks cover every channel of every row.
            return unsafe { Unwritten::fill(rows * shape.channels(), convolve) };
        };
        // SAFETY: as above, with the replayed rows.
        let convolved = unsafe { Unwritten::fill(buffered * shape.channels(), convolve) };
        let Recurrence { gains, epsilon, .. } = &*self.region.layer;
        let norm = RowNorm { weight: gains.clone(), bias: None, epsilon: *epsilon };
        let mix = |out: Unwritten| {
            self.cpu.pool.run(runs.len() * delta.value_heads, |task| {
                let (run, head) = (runs[task / delta.value_heads], task % delta.value_heads);
                let head = Head { layer: self, shape: delta, run, head };
                vectorize!(self.cpu.isa, |s| head.run(s, &convolved, &norm, &out));
            });
        };
        // SAFETY: the tasks cover every head of every row.
        unsafe { Unwritten::fill(rows * delta.value_width(), mix) }
    }

    /// # Safety
    /// Only one task may use a sequence's panel.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "each task has panels of its own")]
    unsafe fn panel(&self, state: &StateSlot, panels: Panels, index: usize) -> &mut [Line] {
        let (block, offset) = panels.locate(index);
        let start = state.blocks[block] as usize * self.block_words + offset;
        // SAFETY: the caller's promise.
        unsafe { self.pool.get_mut(start / LANES, panels.words / LANES) }
    }

    /// The convolution's input in a `row` of this pass, for the panel that starts at the channel `first`.
    #[inline(always)]
    fn input<S: Simd>(&self, s: S, row: usize, first: usize) -> RingRow {
        let shape = self.region.layer.shape;
        let (channels, width) = (shape.channels(), shape.widths()[0]);
        let part = |index: usize| {
            let x = &self.x[row * width + index * channels..][first..channels];
            fetch_later(x, RING_PANEL, width);
            ring_row(x)
        };
        let mut input = part(0);
        if let RecurrentKind::ShortConvolution { .. } = shape.kind {
            for (line, other) in input.iter_mut().zip(&part(2)) {
                *line = s.line(s.mul(s.load(line), s.load(other)));
            }
        }
        input
    }

    /// Convolves one panel of channels, and then puts the latest inputs into the ring.
    #[inline(always)]
    fn convolve<S: Simd>(&self, s: S, run: Run, panel: usize, out: &Unwritten) {
        let Recurrence { shape, taps, bias, .. } = &*self.region.layer;
        let (SlotMapping { positions: new, state, .. }, channels) = (run.mapping, shape.channels());
        // SAFETY: this task alone has this sequence and panel.
        let ring: &mut [RingRow] =
            unsafe { self.panel(state, self.region.ring, panel) }.as_chunks_mut().0;
        let (first, is_delta) =
            (panel * RING_PANEL, matches!(shape.kind, RecurrentKind::GatedDelta(_)));
        let start = if is_delta { state.from } else { new.start };
        // The inputs from the first output's oldest tap on. Those before position 0 are zeros.
        let mut inputs = Vec::with_capacity(new.end - start + shape.taps - 1);
        inputs.resize((shape.taps - 1).saturating_sub(start), RingRow::default());
        inputs.extend(
            ((start + 1).saturating_sub(shape.taps)..new.start).map(|at| ring[at % ring.len()]),
        );
        let fresh = inputs.len();
        for row in run.row..run.row + new.len() {
            inputs.push(self.input(s, row, first));
        }
        let (taps, bias) = (
            Vec::from_iter(taps.chunks(channels).map(|tap| ring_row(&tap[first..]))),
            ring_row(&bias[first..]),
        );
        for (row, window) in
            (if is_delta { run.buffered } else { run.row }..).zip(inputs.windows(shape.taps))
        {
            let mut sums = [s.splat(0.0); RING_LINES];
            for line in 0..RING_LINES {
                sums[line] = s.load(&bias[line]);
                out.prefetch((row + ROWS_AHEAD) * channels + first + line * LANES);
            }
            for (tap, input) in taps.iter().zip(window) {
                for line in 0..RING_LINES {
                    sums[line] = s.fma(s.load(&tap[line]), s.load(&input[line]), sums[line]);
                }
            }
            for (channel, mut sum) in (first..channels).step_by(LANES).zip(sums) {
                if !is_delta {
                    sum = s.mul(sum, s.load_or(&self.x[(3 * row + 1) * channels + channel..], 0.0));
                }
                // SAFETY: this task alone has these channels of this sequence's rows.
                unsafe {
                    out.write(row * channels + channel, &s.line(sum), LANES.min(channels - channel))
                };
            }
        }
        let oldest = new.start.max((state.to + 1).saturating_sub(shape.taps));
        for position in oldest..new.end.min(state.to + MOST_UNSETTLED) {
            ring[position % ring.len()] = inputs[fresh + position - new.start];
        }
    }
}

/// The first values of `x`, padded with zeros.
#[inline(always)]
fn ring_row(x: &[f32]) -> RingRow {
    if let Some(whole) = x.first_chunk::<RING_PANEL>() {
        return bytemuck::cast(*whole);
    }
    let mut row = RingRow::default();
    row.as_flattened_mut()[..x.len()].copy_from_slice(x);
    row
}

/// Prefetches `count` values like the first of `x`, in a later row. Rows are `width` values apart.
#[inline(always)]
fn fetch_later(x: &[f32], count: usize, width: usize) {
    for at in (0..count).step_by(LANES) {
        prefetch(x.as_ptr().wrapping_add(ROWS_AHEAD * width + at).cast());
    }
}

/// One value head of one sequence.
struct Head<'a> {
    layer: &'a Recurrent<'a>,
    shape: DeltaShape,
    run: Run<'a>,
    head: usize,
}

/// A head's inputs for each position from the settled one on.
struct Steps {
    queries: Vec<f32>,
    keys: Vec<f32>,
    /// Padded to whole panels. Each is replaced by its position's output.
    values: Vec<f32>,
    /// The decay and the strength of the update.
    gates: Vec<[f32; 2]>,
}

impl Head<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, s: S, convolved: &[f32], norm: &RowNorm, out: &Unwritten) {
        let (DeltaShape { key_size, value_size, .. }, region) = (self.shape, self.layer.region);
        let SlotMapping { positions: new, state, .. } = self.run.mapping;
        let (mut steps, panels) = (self.steps(s, convolved), value_size.div_ceil(STATE_PANEL));
        let mut copy: Vec<StateRow> = Vec::new();
        for panel in 0..panels {
            // SAFETY: this task alone has this sequence and head.
            let stored =
                unsafe { self.layer.panel(state, region.state, self.head * panels + panel) };
            let (stored, settled) = (stored.as_chunks_mut().0, state.to - state.from);
            if state.from == 0 {
                stored.fill(StateRow::default());
            }
            // Positions that may be taken back work on a copy.
            for (is_copy, rows) in [(false, 0..settled), (true, settled..steps.gates.len())] {
                if !rows.is_empty() {
                    if is_copy {
                        stored.clone_into(&mut copy);
                    }
                    let state = if is_copy { &mut copy[..] } else { &mut *stored };
                    advance(s, &mut state[..key_size], &mut steps, rows, [panel, panels]);
                }
            }
        }
        let [inputs, outputs] = region.layer.shape.widths();
        let all = steps.values.chunks(panels * STATE_PANEL).skip(new.start - state.from);
        let mut normed = vec![0.0; value_size];
        for (row, mixed) in (self.run.row..).zip(all) {
            norm.row(s, &mixed[..value_size], &mut normed);
            let gates = &self.layer.x[(row + 1) * inputs - outputs + self.head * value_size..];
            let start = row * outputs + self.shape.output_head(self.head) * value_size;
            fetch_later(gates, value_size, inputs);
            for at in (0..value_size).step_by(LANES) {
                out.prefetch(start + ROWS_AHEAD * outputs + at);
                let y = s.mul(s.load_or(&normed[at..], 0.0), s.silu(s.load_or(&gates[at..], 0.0)));
                // SAFETY: this task alone has this head of this sequence's rows.
                unsafe { out.write(start + at, &s.line(y), LANES.min(value_size - at)) };
            }
        }
    }

    #[inline(always)]
    fn steps<S: Simd>(&self, s: S, convolved: &[f32]) -> Steps {
        let (shape @ DeltaShape { key_size, value_size, .. }, head) = (self.shape, self.head);
        let (layer, mapping) = (&*self.layer.region.layer, self.run.mapping);
        let count = mapping.positions.end - mapping.state.from;
        let padded = value_size.next_multiple_of(STATE_PANEL);
        let [mut queries, mut keys, mut values] =
            [key_size, key_size, padded].map(|size| vec![0.0; count * size]);
        let (mut gates, key_head) = (Vec::new(), head / (shape.value_heads / shape.key_heads));
        let rows = convolved.chunks(layer.shape.channels()).skip(self.run.buffered);
        for (step, row) in rows.take(count).enumerate() {
            let scales = [1.0 / (key_size as f32).sqrt(), 1.0];
            for (part, out) in [&mut queries, &mut keys].into_iter().enumerate() {
                let out = &mut out[step * key_size..][..key_size];
                let x = &row[part * shape.key_width() + key_head * key_size..];
                fetch_later(x, key_size, row.len());
                let squares = activate(s, x, out);
                let scale = scales[part] / (squares + LENGTH_EPSILON).sqrt();
                out.iter_mut().for_each(|x| *x *= scale);
            }
            let value = &row[2 * shape.key_width() + head * value_size..];
            fetch_later(value, value_size, row.len());
            activate(s, value, &mut values[step * padded..][..value_size]);
            let own = &row[shape.convolved() + head..];
            fetch_later(own, 2 * shape.value_heads, row.len());
            let time = s.softplus(s.splat(own[shape.value_heads] + layer.rate_biases[head]));
            let decay = s.exp(s.mul(s.splat(layer.rates[head]), time));
            gates.push([s.line(decay)[0], s.line(s.sigmoid(s.splat(own[0])))[0]]);
        }
        Steps { queries, keys, values, gates }
    }
}

/// Fills `out` with the SiLU of the first values of `x`, and returns the sum of their squares.
#[inline(always)]
fn activate<S: Simd>(s: S, x: &[f32], out: &mut [f32]) -> f32 {
    let mut squares = s.splat(0.0);
    for (x, out) in x[..out.len()].chunks(LANES).zip(out.chunks_mut(LANES)) {
        let y = s.silu(s.load_or(x, 0.0));
        squares = s.fma(y, y, squares);
        s.store(y, out);
    }
    s.sum(squares)
}

/// The delta rule on one `panel` of the state: `S ← decay × S + k × strength × (v − decay × kᵀS)`, with the
/// output `qᵀS`. One sweep over the state updates it, reads the output, and reads `kᵀS` for the next step.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    state: &mut [StateRow],
    Steps { queries, keys, values, gates }: &mut Steps,
    steps: std::ops::Range<usize>,
    [panel, panels]: [usize; 2],
) {
    const LINES: usize = STATE_PANEL / LANES;
    let (size, zeros) = (state.len(), [s.splat(0.0); LINES]);
    let mut recalled = zeros;
    for (row, &key) in state.iter().zip(&keys[steps.start * size..]) {
        for line in 0..LINES {
            // The next panel usually follows this one.
            prefetch(row[line].as_ptr().wrapping_add(size * STATE_PANEL).cast());
            recalled[line] = s.fma(s.load(&row[line]), s.splat(key), recalled[line]);
        }
    }
    for step in steps.clone() {
        let [decay, strength] = gates[step];
        let value = &mut values[(step * panels + panel) * STATE_PANEL..].as_chunks_mut().0[..LINES];
        let mut change = zeros;
        for line in 0..LINES {
            let error = s.fma(s.splat(-decay), recalled[line], s.load(&value[line]));
            change[line] = s.mul(error, s.splat(strength));
        }
        let next_keys = &keys[(step + 1).min(steps.end - 1) * size..][..size];
        let inputs = keys[step * size..].iter().zip(&queries[step * size..]).zip(next_keys);
        let mut output = zeros;
        recalled = zeros;
        for (row, ((&key, &query), &next_key)) in state.iter_mut().zip(inputs) {
            for line in 0..LINES {
                let x =
                    s.fma(s.splat(key), change[line], s.mul(s.load(&row[line]), s.splat(decay)));
                row[line] = s.line(x);
                output[line] = s.fma(x, s.splat(query), output[line]);
                recalled[line] = s.fma(x, s.splat(next_key), recalled[line]);
            }
        }
        for line in 0..LINES {
            value[line] = s.line(output[line]);
        }
    }
}
