//! The coordinator: a thread that owns the Model and turns requests into Generations.

mod allowance;
mod deciding;
mod event;
mod grammar;
mod options;
mod output;
mod prepared;
mod request;
mod sampling;
pub(crate) mod scheduler;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;
mod validate;
mod wakeup;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use sha2::{Digest, Sha256};

pub use self::allowance::Allowance;
use self::deciding::Deciders;
pub use self::event::{Event, FinishReason, Generation, Progress, Reply, Response, TokenLogprob};
pub use self::grammar::structured::StructuredOutput;
pub use self::options::{Drafts, EngineOptions};
use self::prepared::Inbox;
pub use self::prepared::Prepared;
pub use self::request::{Prompt, Request};
use self::scheduler::blocks::BlockPool;
use self::scheduler::group::SequenceGroup;
use self::scheduler::{ScheduledSequence, Scheduler};
use self::sequence::Sequence;
use self::speculation::drafter::Drafter;
use self::speculation::policy::SpeculationPolicy;
use self::speculation::warmup::QuantizeQueue;
use self::validate::Validator;
use self::wakeup::Wakeup;
use crate::decision::{Decision, DecisionReader, DecisionRequest};
use crate::error::Remedy::AdapterOption;
use crate::error::{InferenceError, Result};
use crate::model::{DecisionConfig, Model, Output};
use crate::ops::{GpuMemory, KvStore, Weights};
use crate::runtime::{EngineHandle, ModelFacts, Seat, Tenant};

/// How long a new Engine waits for a request before it starts to build the draft weights.
const IDLE_BEFORE_QUANTIZING: Duration = Duration::from_millis(50);

/// When every sequence is paused, the engine sleeps until it is woken. After this long it looks for callers
/// who have gone.
const PAUSE: Duration = Duration::from_millis(20);

/// The Inference Engine: a handle to the thread that runs the Model. Clones share that thread, which
/// ends when the last handle is dropped and the accepted requests are done.
#[derive(Clone)]
#[doc(alias = "LLMEngine")]
pub struct Engine {
    handle: EngineHandle,
    inbox: Inbox,
    validator: Arc<Validator>,
    deciders: Arc<Deciders>,
    drafts: Drafts,
    gpu_memory: Option<GpuMemory>,
    /// The number of the adapter that this handle's requests get.
    adapter: Option<usize>,
    /// Each adapter's name and number.
    adapters: Arc<[(String, usize)]>,
}

impl Deref for Engine {
    type Target = EngineHandle;

    fn deref(&self) -> &EngineHandle {
        &self.handle
    }
}

impl Engine {
    /// Moves `model` to a new thread and returns once that thread is ready.
    pub fn start(mut model: Model, options: EngineOptions) -> Result<Self> {
        options.check()?;
        let layout = model.cache_layout(!options.kv_cache);
        let pool = options.kv_pool(&model, &layout)?;
        let validator = Arc::new(Validator::new(&model, &options, pool.tokens));
        let deciders = Arc::new(Deciders::of(&model));
        let facts = ModelFacts {
            device: model.device(),
            tokenizer: Arc::clone(model.tokenizer()),
            max_sequence_length: validator.context(),
            vocabulary_size: model.limits().vocabulary,
        };
        let kv_bytes = pool.blocks * layout.block_bytes();
        let quantizing = QuantizeQueue::plan(&mut model, &options, kv_bytes);
        let (drafts, gpu_memory) = (quantizing.planned, model.gpu_memory());
        let (adapter, adapters) = model.adapter_numbers();
        let ((inbox, arrivals), load) = (Inbox::new(), options.load(pool.blocks));
        let (wakeup, own_load) = (inbox.wakeup.clone(), Arc::clone(&load));
        let set_up = move || {
            let blocks = BlockPool::new(pool.blocks, layout.demand);
            let scheduler =
                Scheduler::new(blocks, pool.reserve, &options, model.profile(), own_load);
            let (store, seat) = (model.kv_store(&layout, pool.blocks)?, model.seat());
            Ok(EngineCore { model, store, arrivals, scheduler, quantizing, seat, wakeup })
        };
        let handle = EngineHandle::spawn(facts, load, set_up, EngineCore::run)?;
        let adapters = adapters.into();
        Ok(Self { handle, inbox, validator, deciders, drafts, gpu_memory, adapter, adapters })
    }

    /// A handle to the same Engine whose requests get the [`Adapter`](crate::Adapter) of this `name`. Requests
    /// with different adapters share passes.
    pub fn with_adapter(&self, name: &str) -> Result<Self> {
        let Some((_, number)) = self.adapters.iter().find(|(known, _)| known == name) else {
            let message =
                format!("there is no adapter \"{name:.200}\": add it with {AdapterOption}");
            return Err(InferenceError::invalid("model", message));
        };
        Ok(Self { adapter: Some(*number), ..self.clone() })
    }

    /// A handle to the same Engine whose requests are this `tenant`'s. Tenants share the queue, the batch, the
    /// passes and the KV pool by their weights, and never share cached Prompts. When the queue is full, the
    /// tenant with the most places loses a waiting request, which fails with [`InferenceError::Overloaded`].
    pub fn for_tenant(&self, tenant: &Tenant) -> Self {
        Self { handle: self.handle.for_tenant(tenant), ..self.clone() }
    }

    /// The sources among [`EngineOptions::drafts`] that the kernels, the precision and the memory allow.
    pub fn drafts(&self) -> Drafts {
        self.drafts
    }

    /// The bytes in use on the Engine's GPU, by any process. `None` on the CPU.
    pub fn gpu_memory_used(&self) -> Option<u64> {
        self.gpu_memory.as_ref()?.used()
    }

    /// `request` with the temperature, filters and repetition penalty that the checkpoint's
    /// `generation_config.json` recommends, as far as it has any.
    pub fn with_recommended_sampling(&self, mut request: Request) -> Request {
        request.params.sampling.adopt(&self.validator.recommended);
        request
    }

    /// Whether the checkpoint recommends any sampling setting.
    pub fn recommends_sampling(&self) -> bool {
        self.validator.recommended != Default::default()
    }

    /// The Tokens with which a label of a [`StructuredOutput::Choice`] is scored and written.
    pub fn label_tokens(&self, label: &str) -> Result<Vec<u32>> {
        self.validator.compiler.spell_label(label)
    }

    /// Checks and encodes `request`, for `choices` continuations of each of its Prompts. Choice `c` of Prompt
    /// `p` has the index `p × choices + c`. There may be 2,048 sequences, and they need only one free place.
    ///
    /// Fails with [`InferenceError::Overloaded`] at once if the queue is full. Encoding a long Prompt takes
    /// milliseconds, so asynchronous callers should call this on a blocking thread.
    pub fn prepare(&self, mut request: Request, choices: usize) -> Result<Prepared> {
        request.check_count(choices)?;
        request.check_without_model(&self.validator.options)?;
        request.params.adapter = self.adapter;
        Prepared::new(request, choices, &self.validator, self.admit()?, &self.inbox)
    }

    /// As [`prepare`](Self::prepare), with a sequence for each question. The reader takes their [`Event::Labels`].
    pub fn prepare_decisions(
        &self,
        request: DecisionRequest,
    ) -> Result<(Prepared, DecisionReader)> {
        let (request, reader) = self.deciders.request(request, self.adapter, &self.validator)?;
        Ok((self.prepare(request, 1)?, reader))
    }

    /// Answers each question of the `request`, in order. The state is computed once, if the prefix cache is on.
    pub fn decide(&self, request: DecisionRequest) -> Result<Vec<Decision>> {
        let (prepared, reader) = self.prepare_decisions(request)?;
        let mut decisions = BTreeMap::new();
        for next in prepared.start()? {
            if let (index, Event::Labels { logits }) = next? {
                decisions.insert(index, reader.read(index, &logits)?);
            }
        }
        Ok(decisions.into_values().collect())
    }

    /// A hash of the checkpoint's `decision.json` and decision template, which its fingerprint does not cover.
    pub fn decision_fingerprint(&self) -> Result<String> {
        let config = &self.deciders.prompter(self.adapter, &self.validator)?.config;
        let DecisionConfig {
            labels,
            temperature,
            template,
            is_false_first,
            escapes_itself,
            adapter: _,
        } = config;
        let settings =
            serde_json::json!([labels, temperature, template, is_false_first, escapes_itself]);
        Ok(hex::encode(&Sha256::digest(settings.to_string())[..8]))
    }

    /// Runs `request` and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Response> {
        futures::executor::block_on(self.prepare(request, 1)?.start()?.response())
    }
}

/// The state of the engine thread.
struct EngineCore {
    model: Model,
    /// The keys and values in the scheduler's blocks.
    store: Box<dyn KvStore>,
    arrivals: mpsc::Receiver<SequenceGroup>,
    scheduler: Scheduler,
    quantizing: QuantizeQueue,
    seat: Seat,
    wakeup: Wakeup,
}

impl EngineCore {
    fn run(mut self) {
        let mut patience = IDLE_BEFORE_QUANTIZING;
        loop {
            if self.scheduler.is_idle() {
                self.seat.rest();
                let next = match self.quantizing.is_empty() {
                    true => self.arrivals.recv().map_err(RecvTimeoutError::from),
                    false => self.arrivals.recv_timeout(patience),
                };
                patience = if next.is_ok() { IDLE_BEFORE_QUANTIZING } else { Duration::ZERO };
                match next {
                    Ok(group) => self.scheduler.enqueue(group),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
            self.seat.take_turn();
            self.arrivals.try_iter().for_each(|group| self.scheduler.enqueue(group));
            self.work();
        }
    }

    /// Builds a piece of the low-precision weights if one is due, and otherwise runs one pass.
    fn work(&mut self) {
        if !self.quantizing.build_next(&mut self.model, || self.scheduler.demand()) {
            self.step();
        }
    }

    /// Draft, schedule, forward, commit.
    fn step(&mut self) {
        self.copy_blocks();
        self.draft();
        let scheduled = self.scheduler.plan();
        self.copy_blocks();
        if !scheduled.is_empty() && !self.scheduler.running.is_empty() {
            self.execute(&scheduled);
        } else if self.scheduler.running.iter().any(|sequence| sequence.is_paused) {
            self.seat.rest();
            self.wakeup.wait(PAUSE);
        }
    }

    /// Makes the copies that the scheduler's snapshots need.
    fn copy_blocks(&mut self) {
        let copies = std::mem::take(&mut self.scheduler.copies);
        if let Err(error) =
            copies.into_iter().try_for_each(|[from, to]| self.store.copy(from.id(), to.id()))
        {
            self.scheduler.running.drain(..).for_each(|mut sequence| sequence.fail(error.clone()));
            self.scheduler.evict_all();
        }
    }

    /// A request that arrives meanwhile cuts the drafting short, and so joins the pass that verifies the drafts.
    fn draft(&mut self) {
        let (model, store, sources) = (&self.model, &mut *self.store, self.quantizing.drafts());
        let Some(policy) = SpeculationPolicy::of(model).filter(|_| sources != Drafts::None) else {
            return;
        };
        if !self.scheduler.prepare_drafts() {
            return;
        }
        let all: Vec<_> = self.scheduler.running.iter().filter_map(Sequence::decoding).collect();
        let (mut arrived, has_room) = (Vec::new(), self.scheduler.has_room());
        let mut interrupted = || {
            arrived.extend(self.arrivals.try_iter());
            has_room && !arrived.is_empty()
        };
        let drafts = Drafter { sources, policy, model, store }.propose(&all, &mut interrupted);
        interrupted();
        let has_states = self.scheduler.has_states();
        let drafted = self.scheduler.running.iter_mut().filter(|one| one.decoding().is_some());
        match drafts {
            Ok(drafts) => drafted.zip(drafts).for_each(|(one, draft)| one.draft = draft),
            // A failed draft pass only loses drafts, unless it may have left a state half moved.
            Err(error) => drafted.filter(|_| has_states).for_each(|one| one.fail(error.clone())),
        }
        arrived.into_iter().for_each(|group| self.scheduler.enqueue(group));
    }

    fn execute(&mut self, scheduled: &[ScheduledSequence]) {
        let input = |one: &ScheduledSequence| self.scheduler.running[one.index].input(one.tokens);
        let inputs: Vec<_> = scheduled.iter().map(input).collect();
        match (self.model.run(&mut *self.store, &inputs, Weights::Exact), scheduled) {
            (Ok(outputs), _) => {
                scheduled.iter().zip(outputs).for_each(|(one, outputs)| self.commit(one, outputs));
            }
            // A failed pass may have left the recurrent states half moved.
            (Err(error), _) if scheduled.len() == 1 || self.scheduler.has_states() => {
                scheduled
                    .iter()
                    .for_each(|one| self.scheduler.running[one.index].fail(error.clone()));
            }
            // Nothing was committed, so each sequence is tried alone, and only those at fault fail.
            (Err(_), _) => scheduled.chunks(1).for_each(|one| self.execute(one)),
        }
    }

    fn commit(&mut self, scheduled: &ScheduledSequence, outputs: Vec<Output>) {
        let sequence = &mut self.scheduler.running[scheduled.index];
        let (probed, settled) = (sequence.probe().len(), sequence.settles_at(scheduled.tokens));
        match sequence.accept(outputs, &self.model) {
            Ok(accepted) => {
                let length = sequence.cache.len() + scheduled.tokens - probed + accepted;
                self.scheduler.commit(scheduled.index, length, probed, settled);
            }
            Err(error) => sequence.fail(error),
        }
    }
}
