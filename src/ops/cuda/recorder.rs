//! A pass's launches, the buffers that they use, and the graphs of passes that have come before.
//!
//! A graph freezes its addresses and sizes. So activations live in a few buffers that every pass takes
//! in the same order, and what the host supplies goes through one more. A graph is found by the very
//! launches that it holds, so it is never replayed for others.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor, TensorId};

use super::launch::{Driver, Graph, Launch, Word, bucket};
use crate::error::{InferenceError, Result};

/// An activation is overwritten once this many others have been used since.
const SLOTS: usize = 8;

struct Buffer {
    tensor: Tensor,
    address: u64,
}

#[derive(Default)]
struct Slot {
    buffer: Option<Buffer>,
    holds: Option<TensorId>,
    last_used: usize,
}

pub(super) struct Recorder {
    /// `None` for launches that have run once. They are captured when they come again, because cuBLAS
    /// cannot set itself up during a capture.
    graphs: HashMap<Vec<Launch>, Option<Box<dyn Graph>>>,
    driver: Box<dyn Driver>,
    device: Device,
    wants_graphs: bool,
    /// Whether each sequence has one row. Other passes seldom repeat.
    decoding: bool,
    pending: Vec<Launch>,
    /// The launches and words of `pending` that are indices into `inputs`.
    unresolved: Vec<(usize, usize)>,
    inputs: Vec<u32>,
    input_buffer: Option<Buffer>,
    /// The last is for logits, which are far larger than the rest.
    slots: [Slot; SLOTS + 1],
    clock: usize,
    /// Outgrown buffers that pending launches may still use.
    retired: Vec<Buffer>,
    /// The inputs of the last [`shared_input`](Self::shared_input).
    shared: std::ops::Range<usize>,
}

impl Recorder {
    pub fn new(device: Device, driver: Box<dyn Driver>, wants_graphs: bool) -> Self {
        Self {
            graphs: HashMap::new(),
            driver,
            device,
            wants_graphs,
            decoding: false,
            pending: Vec::new(),
            unresolved: Vec::new(),
            inputs: Vec::new(),
            input_buffer: None,
            slots: Default::default(),
            clock: 0,
            retired: Vec::new(),
            shared: 0..0,
        }
    }

    /// Starts afresh, dropping whatever a failed pass left.
    pub fn begin(&mut self, decoding: bool) {
        self.clear();
        (self.decoding, self.clock) = (decoding, 0);
        self.slots.iter_mut().for_each(|slot| (slot.holds, slot.last_used) = (None, 0));
    }

    fn clear(&mut self) {
        self.pending.clear();
        self.unresolved.clear();
        self.inputs.clear();
        self.retired.clear();
        self.shared = 0..0;
    }

    pub fn address_of_fixed(&self, tensor: &Tensor) -> Result<u64> {
        self.driver.address(tensor)
    }

    /// Adds `words` to what the host supplies, padded with zeros to `length`.
    pub fn input(&mut self, words: &[u32], length: usize) -> Word {
        let start = self.inputs.len();
        self.inputs.extend_from_slice(words);
        self.inputs.resize(start + length, 0);
        Word::Input(start)
    }

    /// [`input`](Self::input) for words that each layer gives again.
    pub fn shared_input(&mut self, words: &[u32], length: usize) -> Word {
        if self.shared.len() != length || !self.inputs[self.shared.clone()].starts_with(words) {
            self.shared = self.inputs.len()..self.inputs.len() + length;
            self.input(words, length);
        }
        Word::Input(self.shared.start)
    }

    /// The address of an activation of this pass, which must have `shape`.
    pub fn operand(&mut self, x: &Tensor, shape: [usize; 2]) -> Result<u64> {
        self.clock += 1;
        match self.slots.iter_mut().find(|slot| slot.holds == Some(x.id())) {
            Some(Slot { buffer: Some(buffer), last_used, .. }) if x.dims() == shape => {
                *last_used = self.clock;
                Ok(buffer.address)
            }
            _ => Err(InferenceError::GenerationError(format!(
                "expected a {shape:?} activation that is still on the device, got {:?}",
                x.dims()
            ))),
        }
    }

    /// A new activation and its address, with room for the whole bucket. Ask for operands first.
    pub fn output(&mut self, rows: usize, width: usize) -> Result<(Tensor, u64)> {
        let oldest = (0..SLOTS).min_by_key(|&index| self.slots[index].last_used).unwrap_or(0);
        self.take(oldest, rows, width)
    }

    /// [`output`](Self::output) for logits.
    pub fn wide_output(&mut self, rows: usize, width: usize) -> Result<(Tensor, u64)> {
        self.take(SLOTS, rows, width)
    }

    fn take(&mut self, index: usize, rows: usize, width: usize) -> Result<(Tensor, u64)> {
        let (slot, words) = (&mut self.slots[index], bucket(rows) * width);
        // One that is too small, and that this pass has not used, is freed before its successor is made.
        let in_use = slot.holds.is_some();
        let old = slot.buffer.take().filter(|old| in_use || old.tensor.elem_count() >= words);
        let buffer = self.at_least(old, words)?;
        let (view, address) =
            (buffer.tensor.narrow(0, 0, rows * width)?.reshape((rows, width))?, buffer.address);
        self.clock += 1;
        self.slots[index] =
            Slot { buffer: Some(buffer), holds: Some(view.id()), last_used: self.clock };
        Ok((view, address))
    }

    fn at_least(&mut self, old: Option<Buffer>, words: usize) -> Result<Buffer> {
        match old {
            Some(buffer) if buffer.tensor.elem_count() >= words => return Ok(buffer),
            old => self.retired.extend(old),
        }
        // None of them would be found again.
        self.graphs.clear();
        let tensor = Tensor::zeros(words, DType::F32, &self.device)?;
        Ok(Buffer { address: self.driver.address(&tensor)?, tensor })
    }

    pub fn kernel(&mut self, name: &'static str, blocks: usize, words: &[Word]) {
        let word = |(at, word): (usize, &Word)| match *word {
            Word::Plain(word) => word,
            Word::Input(index) => {
                self.unresolved.push((self.pending.len(), at));
                (index * size_of::<u32>()) as u64
            }
        };
        let words = words.iter().enumerate().map(word).collect();
        self.pending.push(Launch::Kernel { name, blocks, words });
    }

    pub fn product(
        &mut self,
        [out, x, weights]: [u64; 3],
        rows: usize,
        [inputs, outputs]: [usize; 2],
    ) {
        self.pending.push(Launch::Product { out, x, weights, rows, inputs, outputs });
    }

    /// Runs what is pending.
    pub fn flush(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let old = self.input_buffer.take();
        let buffer = self.at_least(old, self.inputs.len().next_power_of_two())?;
        let buffer = self.input_buffer.insert(buffer);
        if !self.inputs.is_empty() {
            self.driver.write(&buffer.tensor, &self.inputs)?;
        }
        let mut launches = std::mem::take(&mut self.pending);
        for &(launch, at) in &self.unresolved {
            if let Launch::Kernel { words, .. } = &mut launches[launch] {
                words[at] += buffer.address;
            }
        }
        let outcome = self.run(launches);
        self.clear();
        outcome
    }

    fn run(&mut self, launches: Vec<Launch>) -> Result<()> {
        if let Some(seen) = self.graphs.get_mut(&launches) {
            match seen.take().map_or_else(|| self.driver.capture(&launches), Ok) {
                // SAFETY: it holds exactly `launches`, for which see below.
                Ok(graph) => return unsafe { seen.insert(graph).replay() },
                Err(error) => {
                    tracing::warn!("going on without CUDA graphs, which is slower: {error}");
                    self.wants_graphs = false;
                    self.graphs.clear();
                }
            }
        }
        // SAFETY: each address is a layer's, whose sizes and indices `layers.rs` checked, or is of a
        // buffer here that was made large enough. None of them is freed before the launches are.
        unsafe { self.driver.run(&launches)? };
        if self.wants_graphs && self.decoding && self.retired.is_empty() {
            self.graphs.insert(launches, None);
        }
        Ok(())
    }

    /// Runs what is pending, and brings an activation's bits to the host.
    pub fn read(&mut self, x: &Tensor) -> Result<Vec<u32>> {
        self.flush()?;
        self.driver.read(x, x.elem_count())
    }
}
