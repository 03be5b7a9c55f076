//! Records a pass's launches, owns their buffers, and caches the CUDA graphs of earlier passes.
//!
//! A graph freezes its addresses and sizes. So activations live in a few buffers that every pass takes
//! in the same order, and host inputs go through one more buffer. A graph is keyed by its exact
//! launches, so it is never replayed for different ones.
//!
//! A decoder's launches depend only on the pass's shape: its KV pool and the sizes of its inputs. So
//! they are recorded once per shape, as a [`Script`].

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor, TensorId};

use super::launch::{Driver, Graph, Launch, Word, bucket};
use super::script::{Noted, Script};
use crate::error::{InferenceError, Result};
use crate::ops::HostInput;

/// At this many graphs, the whole cache is dropped.
const MOST_GRAPHS: usize = 512;

/// Activation buffers, reused in LRU order: an activation is overwritten after this many others are used.
const SLOTS: usize = 9;

/// A script's number, and the launches after it.
type GraphKey = (Option<usize>, Noted);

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
    /// `None` for launches that have run only once. They are captured on their second run, because
    /// cuBLAS cannot initialise during a capture.
    graphs: HashMap<GraphKey, Option<Box<dyn Graph>>>,
    scripts: HashMap<Vec<usize>, Arc<Script>>,
    /// The last id given to a script or a KV pool.
    serial: usize,
    pub driver: Box<dyn Driver>,
    device: Device,
    wants_graphs: bool,
    /// Whether this pass's shape is common enough to get a script and a graph.
    repeats: bool,
    shape: Vec<usize>,
    /// The pending work: an optional script, then the launches recorded after it.
    script: Option<Arc<Script>>,
    pub pending: Noted,
    inputs: Vec<u32>,
    /// Each declared input's host address and length, and its offset in `inputs`.
    declared: Vec<((usize, usize), usize)>,
    /// The length of `inputs` after `declare`, to detect later undeclared inputs. `None` if a launch came first.
    declared_length: Option<usize>,
    input_buffer: Option<Buffer>,
    /// The last slot is for logits and scratch, which are far larger than other activations.
    slots: [Slot; SLOTS + 1],
    clock: usize,
    /// Outgrown buffers that pending launches may still use.
    retired: Vec<Buffer>,
}

impl Recorder {
    pub fn new(device: Device, driver: Box<dyn Driver>, wants_graphs: bool) -> Self {
        Self {
            graphs: HashMap::new(),
            scripts: HashMap::new(),
            serial: 0,
            driver,
            device,
            wants_graphs,
            repeats: false,
            shape: Vec::new(),
            script: None,
            pending: Noted::default(),
            inputs: Vec::new(),
            declared: Vec::new(),
            declared_length: None,
            input_buffer: None,
            slots: Default::default(),
            clock: 0,
            retired: Vec::new(),
        }
    }

    pub fn new_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    /// Starts a pass, dropping what a failed one left. `shape` is everything that attention's launches depend on.
    pub fn begin(&mut self, repeats: bool, shape: &[usize]) {
        self.clear();
        (self.repeats, self.shape, self.clock) = (repeats && self.wants_graphs, shape.into(), 0);
        self.slots.iter_mut().for_each(|slot| (slot.holds, slot.last_used) = (None, 0));
    }

    fn clear(&mut self) {
        (self.script, self.pending, self.declared_length) = (None, Noted::default(), None);
        self.inputs.clear();
        self.declared.clear();
        self.retired.clear();
    }

    /// See [`Pass::declare`](crate::ops::Pass::declare).
    pub fn declare(&mut self, inputs: &[HostInput]) {
        for &HostInput { words, rows } in inputs.iter().filter(|input| input.rows > 0) {
            let (start, length) = (self.inputs.len(), bucket(rows) * (words.len() / rows));
            self.input(words, length);
            self.declared.push((identity(words), start));
            self.shape.extend([start, length]);
        }
        self.declared_length = self.pending.is_empty().then_some(self.inputs.len());
    }

    /// See [`Pass::recall`](crate::ops::Pass::recall).
    pub fn recall(&mut self, rows: usize) -> Result<Option<Tensor>> {
        self.script = self.scripts.get(&self.shape).filter(|_| self.repeats).cloned();
        let Some(script) = self.script.clone() else { return Ok(None) };
        for (slot, &last_used) in self.slots.iter_mut().zip(&script.last_used) {
            (slot.last_used, self.clock) = (last_used, self.clock.max(last_used));
        }
        let ((index, width), clock) = (script.hidden, self.clock);
        let (hidden, _) = self.take(index, rows, width)?;
        // Restore the LRU state from when the script was recorded, so that the head picks the same slots.
        (self.slots[index].last_used, self.clock) = (script.last_used[index], clock);
        Ok(Some(hidden))
    }

    /// See [`Pass::remember`](crate::ops::Pass::remember).
    pub fn remember(&mut self, hidden: &Tensor) -> Result<()> {
        let is_whole = self.declared_length == Some(self.inputs.len()) && self.retired.is_empty();
        let slot = self.slots.iter().position(|slot| slot.holds == Some(hidden.id()));
        if let Some(slot) = slot.filter(|_| self.repeats && is_whole) {
            let script = Arc::new(Script {
                number: self.new_serial(),
                noted: std::mem::take(&mut self.pending),
                last_used: self.slots.iter().map(|slot| slot.last_used).collect(),
                hidden: (slot, hidden.dim(1)?),
            });
            self.scripts.insert(self.shape.clone(), Arc::clone(&script));
            self.script = Some(script);
        }
        Ok(())
    }

    pub fn address_of_fixed(&self, tensor: &Tensor) -> Result<u64> {
        self.driver.address(tensor)
    }

    /// Appends `words` to the host inputs, zero-padded to `length`, unless this same slice was declared.
    pub fn input(&mut self, words: &[u32], length: usize) -> Word {
        if let Some(&(_, start)) = self.declared.iter().find(|(known, _)| *known == identity(words))
        {
            return Word::Input(start);
        }
        let start = self.inputs.len();
        self.inputs.extend_from_slice(words);
        self.inputs.resize(start + length, 0);
        Word::Input(start)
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

    /// A new activation and its address, with room for the whole bucket. Get operands first, or it may evict one.
    pub fn output(&mut self, rows: usize, width: usize) -> Result<(Tensor, u64)> {
        let oldest = (0..SLOTS).min_by_key(|&index| self.slots[index].last_used).unwrap_or(0);
        self.take(oldest, rows, width)
    }

    /// [`output`](Self::output) for logits and scratch.
    pub fn wide_output(&mut self, rows: usize, width: usize) -> Result<(Tensor, u64)> {
        self.take(SLOTS, rows, width)
    }

    fn take(&mut self, index: usize, rows: usize, width: usize) -> Result<(Tensor, u64)> {
        let (slot, words) = (&mut self.slots[index], bucket(rows) * width);
        // Free an undersized buffer before allocating its replacement, unless this pass has used it.
        let in_use = slot.last_used > 0;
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
        // The new buffer changes addresses, so no cached graph or script would match again.
        self.forget();
        let tensor = Tensor::zeros(words, DType::F32, &self.device)?;
        Ok(Buffer { address: self.driver.address(&tensor)?, tensor })
    }

    fn forget(&mut self) {
        self.graphs.clear();
        self.scripts.clear();
    }

    pub fn kernel(&mut self, name: &'static str, blocks: usize, words: &[Word]) {
        #[cfg(test)]
        super::host::NOTED.with(|count| count.update(|count| count + 1));
        self.pending.kernel(name, blocks, words);
    }

    /// Runs what is pending.
    pub fn flush(&mut self) -> Result<()> {
        if self.pending.is_empty() && self.script.is_none() {
            return Ok(());
        }
        let old = self.input_buffer.take();
        let buffer = self.at_least(old, self.inputs.len().next_power_of_two())?;
        let Buffer { tensor, address } = self.input_buffer.insert(buffer);
        if !self.inputs.is_empty() {
            self.driver.write(tensor, &self.inputs)?;
        }
        let inputs = *address;
        let outcome = self.run(inputs);
        self.clear();
        outcome
    }

    fn run(&mut self, inputs: u64) -> Result<()> {
        let script = self.script.take();
        let key = (script.as_ref().map(|script| script.number), std::mem::take(&mut self.pending));
        let launches = || -> Vec<Launch> {
            let parts = script.iter().map(|script| &script.noted).chain([&key.1]);
            parts.flat_map(|noted| noted.resolve(inputs)).collect()
        };
        if let Some(seen) = self.graphs.get_mut(&key) {
            match seen.take().map_or_else(|| self.driver.capture(&launches()), Ok) {
                // SAFETY: the graph holds exactly these launches, which are safe for the reason below.
                Ok(graph) => return unsafe { seen.insert(graph).replay() },
                Err(error) => {
                    tracing::warn!("going on without CUDA graphs, which is slower: {error}");
                    (self.wants_graphs, self.repeats) = (false, false);
                    self.forget();
                }
            }
        }
        // SAFETY: each address belongs to a layer, whose sizes and indices were checked, or to a buffer
        // here that was made large enough. All of them outlive the launches.
        unsafe { self.driver.run(&launches())? };
        if self.graphs.len() >= MOST_GRAPHS {
            self.forget();
        } else if self.repeats && self.retired.is_empty() {
            self.graphs.insert(key, None);
        }
        Ok(())
    }

    /// Runs what is pending, and brings an activation's bits to the host.
    pub fn read(&mut self, x: &Tensor) -> Result<Vec<u32>> {
        self.flush()?;
        self.driver.read(x, x.elem_count())
    }
}

/// Identifies an input by address and length, since different inputs can be equal (a Token and its position).
fn identity(words: &[u32]) -> (usize, usize) {
    (words.as_ptr().addr(), words.len())
}
