//! The engine's core, stepped by hand on the tiny checkpoint.

mod determinism;
mod engine;
mod fairness;
mod groups;
mod hybrids;
mod scheduling;
mod speculation;

use std::sync::Mutex;

use futures::FutureExt;
use futures::executor::block_on;

use super::*;
use crate::model::testing::{self, TableCall, tokens};
use crate::ops::BLOCK_SIZE;
use crate::ops::testing::fastest;
use crate::runtime::{Load, stopped};

struct Rig {
    core: EngineCore,
    pool: BlockPool,
    validator: Validator,
    load: Arc<Load>,
    inbox: Inbox,
    progress: Arc<Mutex<Vec<Progress>>>,
    /// The tenant of the next requests.
    tenant: Tenant,
}

impl Rig {
    fn new(blocks: usize, set: impl FnOnce(&mut EngineOptions)) -> Self {
        Self::of(testing::tiny(fastest()), blocks, set)
    }

    fn of(mut model: Model, blocks: usize, set: impl FnOnce(&mut EngineOptions)) -> Self {
        model.end_tokens.clear();
        let mut options = EngineOptions { drafts: Drafts::None, ..Default::default() };
        set(&mut options);
        // `blocks` is the longest sequence, in blocks of table 0.
        let layout = model.cache_layout(!options.kv_cache);
        let longest = blocks * BLOCK_SIZE;
        let blocks = layout.demand.blocks_for(longest, model.profile().prefill_alone);
        let (pool, load) = (BlockPool::new(blocks, layout.demand), options.load(blocks));
        let validator = Validator::new(&model, &options, longest);
        let ((inbox, arrivals), kv_bytes) = (Inbox::new(), blocks * layout.block_bytes());
        let core = EngineCore {
            store: model.kv_store(&layout, blocks).unwrap(),
            arrivals,
            scheduler: Scheduler::new(pool.clone(), 0, &options, model.profile(), load.clone()),
            quantizing: QuantizeQueue::plan(&mut model, &options, kv_bytes),
            seat: model.seat(),
            wakeup: inbox.wakeup.clone(),
            model,
        };
        let (progress, tenant) = Default::default();
        Self { core, load, pool, validator, inbox, progress, tenant }
    }

    fn submit(&mut self, prompt_ids: Vec<u32>, max_tokens: usize, logprobs: bool) -> Generation {
        self.send(Request::new(prompt_ids).max_tokens(max_tokens).logprobs(logprobs))
    }

    fn prepare(&self, request: Request, choices: usize) -> Prepared {
        let (permit, seen) = (self.load.permits.take(&self.tenant), Arc::clone(&self.progress));
        Prepared::new(request, choices, &self.validator, permit.unwrap(), &self.inbox)
            .unwrap()
            .on_progress(move |progress| seen.lock().unwrap().push(progress))
    }

    fn start(&mut self, prepared: Prepared) -> Generation {
        let (group, generation) = prepared.into_group().unwrap();
        self.core.scheduler.enqueue(group);
        generation
    }

    fn send(&mut self, request: Request) -> Generation {
        self.start(self.prepare(request, 1))
    }

    fn count(&self, kind: impl Fn(&Progress) -> bool) -> usize {
        self.progress.lock().unwrap().iter().filter(|progress| kind(progress)).count()
    }

    fn run(&mut self) {
        for _ in 0..10_000 {
            self.core.step();
        }
        assert!(self.core.scheduler.is_idle(), "the scheduler is stuck");
    }

    fn answer(&mut self, prompt_ids: Vec<u32>, max_tokens: usize, logprobs: bool) -> Response {
        let generation = self.submit(prompt_ids, max_tokens, logprobs);
        self.run();
        outcome(generation).unwrap()
    }

    /// Runs a step, and returns the Tokens that each running sequence had in it.
    fn step(&mut self) -> Vec<usize> {
        let scheduled = self.core.scheduler.plan();
        self.core.copy_blocks();
        self.core.execute(&scheduled);
        scheduled.iter().map(|one| one.tokens).collect()
    }
}

fn outcome(generation: Generation) -> Result<Response> {
    block_on(generation.response())
}

/// All that an ended Generation said, without what depends on the load. Equal floats print the same.
fn transcript(generation: Generation) -> Vec<String> {
    let steady = |event: Result<(usize, Event)>| match event.unwrap().1 {
        Event::Done(response) => Event::Done(Response { time_ms: 0, cached_tokens: 0, ..response }),
        event => event,
    };
    generation.map(|event| format!("{:?}", steady(event))).collect()
}

fn is_preemption(progress: &Progress) -> bool {
    matches!(progress, Progress::Preempted {})
}

/// A rig with its draft weights built.
fn speculating(model: Model, drafts: Drafts) -> Rig {
    let mut rig = Rig::of(model, 64, |options| options.drafts = drafts);
    while !rig.core.quantizing.is_empty() {
        rig.core.work();
    }
    rig
}
