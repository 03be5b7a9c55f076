//! A pass's sequences as the recurrent kernels take them, and the launches of a recurrent layer.

use candle_core::Tensor;

use crate::error::Result;
use crate::ops::cache_layout::{STATE_PANEL, StateRegion};
use crate::ops::cuda::gpu::{Fixed, Gpu};
use crate::ops::cuda::launch::{THREADS, Word, bucket, require, words};
use crate::ops::cuda::recorder::Recorder;
use crate::ops::{DeltaShape, MOST_UNSETTLED, RecurrentKind, SlotMapping, StateSlot};

/// The words of a `Run` in `recurrence.cuh`.
const RUN_WORDS: usize = 7;

/// A pass's sequences among its inputs.
#[derive(Clone, Copy)]
pub(in crate::ops::cuda) struct Runs {
    /// Padded to a bucket.
    count: usize,
    runs: Word,
    tables: Word,
}

impl Runs {
    /// Each of the `sequences` must have `blocks` state blocks.
    pub fn new(pass: &mut Recorder, sequences: &[SlotMapping], blocks: usize) -> Result<Self> {
        let (mut runs, mut tables, mut row, mut buffered) = (Vec::new(), Vec::new(), 0, 0);
        for SlotMapping { positions: new, state: StateSlot { blocks: own, from, to }, .. } in
            sequences
        {
            let is_resumable = (*from..=from + MOST_UNSETTLED).contains(&new.start);
            require(own.len() == blocks && is_resumable, "a state")?;
            runs.extend(
                [new.start, new.end, *from, *to, row, buffered, tables.len()].map(|n| n as u32),
            );
            tables.extend(own);
            (row, buffered) = (row + new.len(), buffered + new.end - from);
        }
        let count = bucket(sequences.len());
        Ok(Self {
            count,
            runs: pass.input(&runs, count * RUN_WORDS),
            tables: pass.input(&tables, count * blocks),
        })
    }
}

/// A recurrent layer with its weights on the device.
pub(in crate::ops::cuda) struct Recurrent {
    region: StateRegion,
    taps: Fixed,
    /// The convolution's bias, and then a delta net's rates, their biases and its norm's gains.
    vectors: Fixed,
}

impl Recurrent {
    pub fn load(gpu: &Gpu, region: &StateRegion) -> Result<Self> {
        let layer = &region.layer;
        let vectors = [&layer.bias[..], &layer.rates, &layer.rate_biases, &layer.gains].concat();
        Ok(Self {
            region: region.clone(),
            taps: gpu.vector(layer.taps.clone())?,
            vectors: gpu.vector(vectors)?,
        })
    }

    /// `pool` is the address of the blocks, which have `block_words` each.
    pub fn launch(
        &self,
        pass: &mut Recorder,
        (x, rows): (&Tensor, usize),
        Runs { count, runs, tables }: Runs,
        (pool, block_words): (u64, usize),
    ) -> Result<Tensor> {
        let (StateRegion { layer, ring, state }, taps) = (&self.region, self.taps.address);
        let (shape, bias) = (layer.shape, self.vectors.address);
        let ([inputs, outputs], channels) = (shape.widths(), shape.channels());
        let (x, (y, out)) = (pass.operand(x, [rows, inputs])?, pass.output(rows, outputs)?);
        let convolve = |pass: &mut Recorder, out: u64, is_delta: usize| {
            let words = words![
                out,
                x,
                pool,
                taps,
                bias,
                runs,
                tables,
                block_words,
                ring.first,
                channels,
                inputs,
                shape.taps,
                is_delta
            ];
            pass.kernel("convolve", count * channels.div_ceil(THREADS), words);
        };
        let RecurrentKind::GatedDelta(delta) = shape.kind else {
            convolve(pass, out, 0);
            return Ok(y);
        };
        let DeltaShape { key_heads, value_heads, key_size, value_size, has_tiled_output } = delta;
        require(key_size.max(value_size) <= THREADS, "a head's size")?;
        let buffered = (bucket(rows) + count * MOST_UNSETTLED) * channels;
        let copied = count * value_heads * value_size.div_ceil(STATE_PANEL) * state.words;
        let (_, buffer) = pass.wide_output(1, buffered + copied)?;
        convolve(pass, buffer, 1);
        let (copies, weights) =
            (Word::from(buffer).after(buffered), Word::from(bias).after(channels));
        let is_tiled = usize::from(has_tiled_output);
        let words = words![
            out,
            x,
            buffer,
            copies,
            pool,
            weights,
            runs,
            tables,
            block_words,
            state.first,
            key_heads,
            value_heads,
            key_size,
            value_size,
            is_tiled,
            layer.epsilon
        ];
        pass.kernel("delta_rule", count * value_heads, words);
        Ok(y)
    }
}
