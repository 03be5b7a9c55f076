//! The core: one thread that owns the Model and turns requests into Generations.

mod allowance;
mod batch;
mod event;
mod grammar;
mod load;
mod options;
mod output;
mod prepared;
mod queue;
mod request;
mod sampling;
pub(crate) mod scheduler;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;
mod validate;
mod wakeup;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tokio::sync::watch;

pub use self::allowance::Allowance;
pub use self::batch::Batch;
use self::event::stopped;
pub use self::event::{Event, FinishReason, Generation, Progress, Response, TokenLogprob};
pub use self::grammar::structured::StructuredOutput;
use self::load::Load;
pub use self::load::Occupancy;
use self::options::PoolSize;
pub use self::options::{Drafts, EngineOptions};
pub use self::prepared::Prepared;
use self::queue::Queue;
use self::request::SamplingParams;
pub use self::request::{Prompt, Request};
use self::scheduler::blocks::BlockPool;
use self::scheduler::{ScheduledSequence, Scheduler};
use self::sequence::{Job, Sequence};
use self::speculation::drafter::Drafter;
use self::speculation::policy::SpeculationPolicy;
use self::speculation::warmup::QuantizeQueue;
use self::validate::Validator;
use self::wakeup::Wakeup;
use crate::error::Remedy::AdapterOption;
use crate::error::{InferenceError, Result};
use crate::model::{Model, Output};
use crate::ops::{BLOCK_SIZE, Device, GpuMemory, KvStore, Weights};
use crate::runtime::Seat;
use crate::runtime::Tenant;
use crate::text::Tokenizer;

/// How long a new Engine waits for a request before it spends the time on building copies.
const IDLE_BEFORE_COPYING: Duration = Duration::from_millis(50);

/// When every sequence is paused, the engine sleeps until it is woken. After so long it looks for callers
/// who have gone.
const PAUSE: Duration = Duration::from_millis(20);

/// The Inference Engine: a handle to the thread that runs the Model. Clones share that thread, which
/// ends when the last handle is dropped and the accepted requests are done.
#[derive(Clone)]
#[doc(alias = "LLMEngine")]
pub struct Engine {
    queue: Queue,
    validator: Arc<Validator>,
    device: Device,
    drafts: Drafts,
    gpu_memory: Option<GpuMemory>,
    /// The number of the adapter that this handle's requests get, and each name's.
    adapter: Option<usize>,
    adapters: Arc<[(String, usize)]>,
    tenant: Tenant,
    /// Closes when the engine thread ends.
    alive: watch::Receiver<()>,
}

impl Engine {
    /// Moves `model` to a new thread and returns once that is ready.
    pub fn start(model: Model, options: EngineOptions) -> Result<Self> {
        options.check()?;
        let PoolSize { blocks, reserve } = options.kv_pool(&model)?;
        let (jobs, inbox) = mpsc::channel();
        let (life, alive) = watch::channel(());
        let queue = Queue { jobs, load: Load::new(&options, blocks) };
        let validator = Arc::new(Validator::new(&model, &options, blocks * BLOCK_SIZE));
        let (device, gpu_memory, load) = (model.device(), model.gpu_memory(), queue.load.clone());
        let (adapter, adapters) = model.adapter_numbers();
        let (report, ready) = mpsc::channel();
        thread::Builder::new().name("engine".into()).spawn(move || {
            let _life = life;
            match EngineCore::new(model, BlockPool::new(blocks), reserve, inbox, &options, load) {
                Ok(core) => {
                    let _ = report.send(Ok(core.copies.planned));
                    core.run();
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        let drafts = ready.recv().unwrap_or_else(|_| Err(stopped()))?;
        Ok(Self {
            queue,
            validator,
            device,
            drafts,
            gpu_memory,
            adapter,
            adapters: adapters.into(),
            tenant: Tenant::default(),
            alive,
        })
    }

    /// A handle to the same Engine whose requests get the [`Adapter`](crate::Adapter) of this `name`. They
    /// share passes with all the others.
    pub fn with_adapter(&self, name: &str) -> Result<Self> {
        let Some((_, number)) = self.adapters.iter().find(|(known, _)| known == name) else {
            let message =
                format!("there is no adapter \"{name:.200}\": add it with {AdapterOption}");
            return Err(InferenceError::invalid("model", message));
        };
        Ok(Self { adapter: Some(*number), ..self.clone() })
    }

    /// A handle to the same Engine whose requests are this `tenant`'s. Tenants share the queue, the batch, the
    /// passes and the KV pool by their weights. When the queue is full, a waiting request of the one that holds
    /// the most fails with [`InferenceError::Overloaded`], and the newcomer gets its place.
    pub fn for_tenant(&self, tenant: &Tenant) -> Self {
        Self { tenant: tenant.clone(), ..self.clone() }
    }

    /// Where the Model runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Those of [`EngineOptions::drafts`] that the kernels, the precision and the memory allow.
    pub fn drafts(&self) -> Drafts {
        self.drafts
    }

    /// How busy it is. This never waits.
    pub fn occupancy(&self) -> Occupancy {
        self.queue.load.occupancy()
    }

    /// The bytes in use on its GPU, by any process. `None` on the CPU.
    pub fn gpu_memory_used(&self) -> Option<u64> {
        self.gpu_memory.as_ref()?.used()
    }

    /// The Model's Tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.validator.tokenizer
    }

    /// The longest Sequence Length that the Model and the KV pool both allow.
    pub fn max_sequence_length(&self) -> usize {
        self.validator.context()
    }

    /// The Model's Token ids lie below this.
    pub fn vocabulary_size(&self) -> usize {
        self.validator.limits.vocabulary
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

    /// Waits until the engine thread has died, which only a bug causes. All requests fail from then
    /// on, so a server should exit.
    pub async fn failure(&self) -> InferenceError {
        let _ = self.alive.clone().changed().await;
        stopped()
    }

    /// Checks and encodes `request`, and queues it. Fails with [`InferenceError::Overloaded`] at
    /// once if the queue is full. Encoding a long Prompt or compiling a grammar takes milliseconds, so
    /// asynchronous callers should do this on a blocking thread.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        request.check_without_model(&self.validator.options)?;
        let permit = Arc::new(self.queue.load.places.take(&self.tenant)?);
        let params = SamplingParams { adapter: self.adapter, ..request.params };
        let mut validated = self.validator.check(vec![request.prompt], params, &self.tenant)?;
        self.queue.push(validated.remove(0), permit)
    }

    /// Runs `request` and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Response> {
        futures::executor::block_on(self.submit(request)?.response())
    }

    /// Asks for `choices` continuations of each of the `prompts`, with the settings of `like`, whose
    /// own Prompt is not used. Choice `c` of Prompt `p` has the index `p × choices + c`.
    ///
    /// All are checked before any starts, as in [`submit`](Self::submit). There may be 2,048, and they
    /// need only one free place.
    pub fn submit_batch(
        &self,
        prompts: Vec<Prompt>,
        choices: usize,
        like: Request,
    ) -> Result<Batch> {
        self.prepare_batch(prompts, choices, like)?.start()
    }

    /// [`submit_batch`](Self::submit_batch), up to where it would start.
    pub fn prepare_batch(
        &self,
        prompts: Vec<Prompt>,
        choices: usize,
        like: Request,
    ) -> Result<Prepared> {
        let params = SamplingParams { adapter: self.adapter, ..like.params };
        Prepared::new(&self.validator, &self.queue, &self.tenant, prompts, choices, params)
    }

    /// [`prepare_batch`](Self::prepare_batch) for `choices` continuations of the request's own Prompt.
    pub fn prepare(&self, mut request: Request, choices: usize) -> Result<Prepared> {
        let prompt = std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new()));
        self.prepare_batch(vec![prompt], choices, request)
    }
}

struct EngineCore {
    model: Model,
    /// The keys and values in the scheduler's blocks.
    store: Box<dyn KvStore>,
    inbox: mpsc::Receiver<Job>,
    scheduler: Scheduler,
    copies: QuantizeQueue,
    seat: Seat,
    wakeup: Wakeup,
}

impl EngineCore {
    fn new(
        mut model: Model,
        pool: BlockPool,
        reserve: usize,
        inbox: mpsc::Receiver<Job>,
        options: &EngineOptions,
        load: Arc<Load>,
    ) -> Result<Self> {
        let kv_bytes = pool.free() * model.block_bytes();
        Ok(Self {
            store: model.kv_store(pool.free())?,
            wakeup: load.wakeup.clone(),
            copies: QuantizeQueue::plan(&mut model, options, kv_bytes),
            scheduler: Scheduler::new(pool, reserve, options, model.profile(), load),
            seat: model.seat(),
            model,
            inbox,
        })
    }

    fn run(mut self) {
        let mut patience = IDLE_BEFORE_COPYING;
        loop {
            if self.scheduler.is_idle() {
                self.seat.rest();
                let next = match self.copies.is_empty() {
                    true => self.inbox.recv().map_err(RecvTimeoutError::from),
                    false => self.inbox.recv_timeout(patience),
                };
                patience = if next.is_ok() { IDLE_BEFORE_COPYING } else { Duration::ZERO };
                match next {
                    Ok(job) => self.scheduler.enqueue(job),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
            self.seat.take_turn();
            self.inbox.try_iter().for_each(|job| self.scheduler.enqueue(job));
            self.work();
        }
    }

    /// One step towards the copies if it is time for that, otherwise one pass.
    fn work(&mut self) {
        if !self.copies.build_next(&mut self.model, || self.scheduler.demand()) {
            self.step();
        }
    }

    /// Draft, schedule, forward, commit.
    fn step(&mut self) {
        self.draft();
        let scheduled = self.scheduler.plan();
        if !scheduled.is_empty() {
            self.execute(&scheduled);
        } else if self.scheduler.running.iter().any(|sequence| sequence.is_paused) {
            self.seat.rest();
            self.wakeup.wait(PAUSE);
        }
    }

    /// A request that arrives meanwhile cuts it short, and so joins the pass that verifies the drafts.
    fn draft(&mut self) {
        let (model, store, sources) = (&self.model, &mut *self.store, self.copies.drafts());
        let Some(policy) = SpeculationPolicy::of(model).filter(|_| sources != Drafts::None) else {
            return;
        };
        if !self.scheduler.prepare_drafts() {
            return;
        }
        let all: Vec<_> = self.scheduler.running.iter().filter_map(Sequence::decoding).collect();
        let (mut arrived, has_room) = (Vec::new(), self.scheduler.has_room());
        let mut interrupted = || {
            arrived.extend(self.inbox.try_iter());
            has_room && !arrived.is_empty()
        };
        let drafts = Drafter { sources, policy, model, store }.propose(&all, &mut interrupted);
        interrupted();
        let drafted = self.scheduler.running.iter_mut().filter(|one| one.decoding().is_some());
        drafted.zip(drafts).for_each(|(one, draft)| one.draft = draft);
        arrived.into_iter().for_each(|job| self.scheduler.enqueue(job));
    }

    fn execute(&mut self, scheduled: &[ScheduledSequence]) {
        let input = |one: &ScheduledSequence| self.scheduler.running[one.index].input(one.tokens);
        let inputs: Vec<_> = scheduled.iter().map(input).collect();
        match (self.model.run(&mut *self.store, &inputs, Weights::Exact), scheduled) {
            (Ok(outputs), _) => {
                scheduled.iter().zip(outputs).for_each(|(one, outputs)| self.commit(one, outputs));
            }
            (Err(error), [one]) => self.scheduler.running[one.index].fail(error),
            // Nothing was committed, so each can try alone, and only those at fault fail.
            (Err(_), _) => scheduled.chunks(1).for_each(|one| self.execute(one)),
        }
    }

    fn commit(&mut self, scheduled: &ScheduledSequence, outputs: Vec<Output>) {
        let sequence = &mut self.scheduler.running[scheduled.index];
        let probed = sequence.probe().len();
        match sequence.accept(outputs, &self.model) {
            Ok(accepted) => {
                let length = sequence.cache.len() + scheduled.tokens - probed + accepted;
                self.scheduler.commit(scheduled.index, length, probed);
            }
            Err(error) => sequence.fail(error),
        }
    }
}
