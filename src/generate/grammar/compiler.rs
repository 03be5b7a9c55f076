//! Compiling grammars, on threads that do nothing else, and keeping the latest.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use futures::executor::ThreadPool;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::{Matcher, ParserFactory, panic_utils};
use lru::LruCache;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::locate;
use super::source::{Part, Source};
use super::state::{DEAD_END, PATIENCE, State};
use super::vocabulary::Vocabulary;
use crate::error::{InferenceError, Result};
use crate::fair::{FairShares, Tenant};
use crate::model::Model;

/// Of all the schemas of a request together, as compact JSON.
const LARGEST_SOURCE: usize = 1 << 20;

/// llguidance recurses through references and nesting, at a few KB a level. So many objects fit the stack,
/// whose pages are touched only as they are needed.
const MOST_OBJECTS: usize = 16_384;
const STACK_BYTES: usize = 256 << 20;

const KEPT: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// Two, so that one slow grammar holds up no other.
const THREADS: usize = 2;

/// How long to look for the place of a fault.
const LONGEST_SEARCH: Duration = Duration::from_secs(1);

pub(crate) struct Compiler {
    workshop: Arc<Workshop>,
    threads: OnceLock<Result<ThreadPool>>,
}

type Cache = LruCache<[u8; 32], Arc<Compilation>>;

struct Workshop {
    vocabulary: Vocabulary,
    factory: OnceLock<Result<ParserFactory>>,
    cache: Mutex<Cache>,
    orders: Mutex<Orders>,
}

/// The grammars that wait for a thread, and the milliseconds that each tenant's have taken.
struct Orders {
    waiting: Vec<(Tenant, [u8; 32], Weak<Compilation>)>,
    shares: FairShares,
}

/// A grammar that is compiled, or will be.
pub(crate) struct Compilation {
    source: Source,
    /// About how much its source takes, in all its parsed forms.
    pub bytes: usize,
    outcome: OnceLock<Result<Arc<State>>>,
    done: Notify,
}

impl Compilation {
    /// Blocks until there is its first state.
    pub fn wait(&self) -> Result<Arc<State>> {
        self.outcome.wait().clone()
    }

    pub async fn finished(&self) -> Result<()> {
        let done = self.done.notified();
        if self.outcome.get().is_none() {
            done.await;
        }
        self.wait().map(drop)
    }
}

impl Compiler {
    pub fn new(model: &Model) -> Self {
        let (tokenizer, end_tokens) = (Arc::clone(model.tokenizer()), model.end_tokens.clone());
        let vocabulary = Vocabulary { tokenizer, size: model.limits().vocabulary, end_tokens };
        let (factory, cache) = (OnceLock::new(), Mutex::new(LruCache::new(KEPT)));
        let orders = Mutex::new(Orders { waiting: Vec::new(), shares: FairShares::new(100) });
        Self {
            workshop: Arc::new(Workshop { vocabulary, factory, cache, orders }),
            threads: OnceLock::new(),
        }
    }

    /// Returns at once.
    pub fn compile(&self, source: Source, tenant: &Tenant) -> Result<Arc<Compilation>> {
        let text = serde_json::to_vec(&source.grammar())?;
        let objects = text.iter().filter(|&&byte| byte == b'{').count();
        if text.len() > LARGEST_SOURCE || objects > MOST_OBJECTS {
            let size =
                |part: &&Part| serde_json::to_vec(&part.grammar).map_or(0, |text| text.len());
            let largest = source.parts.iter().max_by_key(size).unwrap_or(&source.parts[0]);
            return Err(largest.refusal(format_args!(
                "is too large: the grammar has {} bytes and {objects} objects, but may have \
                 {LARGEST_SOURCE} and {MOST_OBJECTS}",
                text.len()
            )));
        }
        let start = || {
            ThreadPool::builder()
                .pool_size(THREADS)
                .stack_size(STACK_BYTES)
                .name_prefix("compiler")
                .create()
        };
        let threads = self.threads.get_or_init(|| Ok(start()?)).as_ref().map_err(Clone::clone)?;

        let (key, mut cache) = (Sha256::digest(&text).into(), self.workshop.cache());
        // A failure may have been a matter of time, so it is tried again.
        if let Some(known) =
            cache.get(&key).filter(|known| !matches!(known.outcome.get(), Some(Err(_))))
        {
            return Ok(Arc::clone(known));
        }
        let compilation = Arc::new(Compilation {
            source,
            bytes: 32 * text.len(),
            outcome: OnceLock::new(),
            done: Notify::new(),
        });
        cache.put(key, Arc::clone(&compilation));
        let workshop = Arc::clone(&self.workshop);
        workshop.orders().waiting.push((tenant.clone(), key, Arc::downgrade(&compilation)));
        threads.spawn_ok(async move { _ = workshop.take_order() });
        Ok(compilation)
    }
}

impl Workshop {
    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn orders(&self) -> MutexGuard<'_, Orders> {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Compiles the oldest grammar of the tenant that has had the least time.
    fn take_order(&self) -> Option<()> {
        let (tenant, key, wanted) = {
            let Orders { waiting, shares } = &mut *self.orders();
            waiting.remove((0..waiting.len()).min_by_key(|&at| shares.served(&waiting[at].0))?)
        };
        let (compilation, start) = (self.if_wanted(key, &wanted)?, Instant::now());
        let outcome = catch_unwind(AssertUnwindSafe(|| self.build(&compilation.source)));
        let crashed =
            |_| Err(InferenceError::GenerationError("compiling the grammar crashed".into()));
        compilation.outcome.get_or_init(|| outcome.unwrap_or_else(crashed));
        compilation.done.notify_waiters();
        self.orders().shares.charge(&tenant, 1 + start.elapsed().as_millis() as usize);
        Some(())
    }

    /// The `job`, unless every request for it has gone.
    fn if_wanted(&self, key: [u8; 32], job: &Weak<Compilation>) -> Option<Arc<Compilation>> {
        let mut cache = self.cache();
        if job.strong_count() == 1
            && cache.peek(&key).is_some_and(|kept| Arc::as_ptr(kept) == job.as_ptr())
        {
            cache.pop(&key);
        }
        job.upgrade()
    }

    fn build(&self, source: &Source) -> Result<Arc<State>> {
        let factory = self
            .factory
            .get_or_init(|| self.vocabulary.factory())
            .as_ref()
            .map_err(Clone::clone)?;
        let matcher =
            parse(factory, source.grammar()).map_err(|cause| blame(factory, source, &cause))?;
        let mut step = State::first(matcher, self.vocabulary.size);
        let state = loop {
            if let Some(outcome) = step.wait(Instant::now() + PATIENCE) {
                break outcome;
            }
        };
        state.map(Arc::new).map_err(|cause| match cause.as_str() {
            DEAD_END => source.parts[0].refusal("is unsatisfiable: it allows no text"),
            _ => source.parts[0].refusal(format_args!("is too costly ({cause:.300}): simplify it")),
        })
    }
}

/// A warning means that something would be ignored, so it is an error too.
fn parse(factory: &ParserFactory, grammar: TopLevelGrammar) -> Result<Matcher, Causes> {
    let parser = panic_utils::catch_unwind(AssertUnwindSafe(|| factory.create_parser(grammar)));
    let parser =
        parser.map_err(|error| Causes(error.chain().map(ToString::to_string).collect()))?;
    let mut matcher = Matcher::new(Ok(parser));
    match matcher.grammar_warnings() {
        warnings if warnings.is_empty() => Ok(matcher),
        warnings => Err(Causes(warnings)),
    }
}

/// From the outermost to the root.
struct Causes(Vec<String>);

impl Causes {
    fn root(&self) -> &str {
        self.0.last().map_or("", |cause| cause.split("\n<backtrace>").next().unwrap_or_default())
    }
}

/// The error, with the part and the place that it comes from.
fn blame(factory: &ParserFactory, source: &Source, cause: &Causes) -> InferenceError {
    let deadline = Instant::now() + LONGEST_SEARCH;
    let is_at_fault = |part: &&Part| {
        parse(factory, TopLevelGrammar::from_grammar(part.grammar.clone()))
            .is_err_and(|own| own.root() == cause.root())
    };
    let part = match &source.parts[..] {
        [only] => only,
        parts => parts
            .iter()
            .take_while(|_| Instant::now() < deadline)
            .find(is_at_fault)
            .unwrap_or(&parts[0]),
    };
    // Without a lexer, each try takes a small part of the time.
    let is_refused_alike = |alone| {
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(alone));
        let outcome = panic_utils::catch_unwind(AssertUnwindSafe(|| {
            grammar.to_internal(None, factory.limits().clone())
        }));
        outcome.is_err_and(|error| error.root_cause().to_string() == cause.root())
    };
    let place = part.grammar.json_schema.as_ref().map(|schema| {
        let found = locate::place(schema, deadline, &is_refused_alike);
        format!(" at {:.300}", found.as_deref().unwrap_or("#"))
    });
    // Its advice is about options that are not ours.
    let advice = ". Enable 'coerce_one_of' option to approximate oneOf with anyOf";
    let cause = cause.root().replace(advice, " unless their options exclude each other: use anyOf");
    let cause = cause.replace(
        "Default retriever does not fetch resources",
        "it refers outside itself: put that schema in $defs",
    );
    part.refusal(format_args!("cannot be used{}: {cause:.600}", place.unwrap_or_default()))
}
