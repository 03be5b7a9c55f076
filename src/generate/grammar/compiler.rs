//! Compiles grammars in the background, and keeps the latest in an LRU cache.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use lru::LruCache;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::compiled::{BYTES_FOR_SOURCE, CompileTask, Grammar};
use super::source::{GrammarSource, Part};
use super::vocabulary::Vocabulary;
use super::workers::Workers;
use crate::error::{InferenceError, Result};
use crate::model::Model;
use crate::runtime::Tenant;
use crate::text::Tokenizer;

/// The most bytes in all of a request's schemas together, as compact JSON.
const LARGEST_SOURCE: usize = 1 << 20;

/// The most JSON objects in a source. A `$ref` chain this deep still fits a compile thread's stack.
const MOST_OBJECTS: usize = 16_384;

/// The memory limit for compiled grammars and running sequences' parsers together.
const MEMORY_BYTES: usize = 512 << 20;

/// Limits of the cache of compiled grammars.
const MOST_KEPT: usize = 128;
const MOST_KEPT_BYTES: usize = 128 << 20;

/// A hash of the tenant, the cache salt and the source, so timing cannot reveal another tenant's grammars.
type Key = [u8; 32];

pub(crate) struct Compiler {
    tokenizer: Arc<Tokenizer>,
    size: usize,
    end_tokens: Vec<u32>,
    vocabulary: OnceLock<Result<Arc<Vocabulary>>>,
    workers: OnceLock<Result<Arc<Workers>>>,
    cache: Mutex<Cache>,
}

struct Cache {
    /// Compilations that a request still holds, so that equal requests share one.
    in_use: HashMap<Key, Weak<Compilation>>,
    kept: LruCache<Key, Arc<Grammar>>,
}

/// A grammar that is compiled or queued. Compiling stops when the last request drops this.
pub(crate) struct Compilation {
    /// Estimated memory of the source, in all its parsed forms.
    pub bytes: usize,
    outcome: OnceLock<Result<Arc<Grammar>>>,
    done: Notify,
}

impl Compilation {
    /// Blocks until the grammar is compiled.
    pub fn wait(&self) -> Result<Arc<Grammar>> {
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
    pub fn new(model: &Model) -> Arc<Self> {
        Arc::new(Self {
            tokenizer: Arc::clone(model.tokenizer()),
            size: model.limits().vocabulary,
            end_tokens: model.end_tokens.clone(),
            vocabulary: OnceLock::new(),
            workers: OnceLock::new(),
            cache: Mutex::new(Cache { in_use: HashMap::new(), kept: LruCache::unbounded() }),
        })
    }

    #[cfg(test)]
    pub fn with_memory(model: &Model, bytes: usize) -> Arc<Self> {
        let compiler = Self::new(model);
        compiler.workers.get_or_init(|| Workers::start(bytes).map(Arc::new));
        compiler
    }

    /// The Tokens with which a choice's `label` is scored and written.
    pub fn spell_label(&self, label: &str) -> Result<Vec<u32>> {
        Ok(self.vocabulary()?.spell_label(label))
    }

    /// Returns a cached grammar or queues a compile task, without blocking.
    pub fn compile(
        self: &Arc<Self>,
        source: GrammarSource,
        tenant: &Tenant,
        salt: Option<&str>,
    ) -> Result<Arc<Compilation>> {
        let text = serde_json::to_vec(&source)?;
        check_size(&source, &text)?;
        let workers =
            self.workers.get_or_init(|| Workers::start(MEMORY_BYTES).map(Arc::new)).clone()?;
        let scope = format!("{:?}", (tenant.name(), salt));
        let key: Key = Sha256::new_with_prefix(scope).chain_update(&text).finalize().into();

        let Cache { in_use, kept } = &mut *self.cache();
        let known = kept.get(&key).cloned();
        // A failed compilation is retried, since it may only have lacked memory.
        let has_failed = |one: &Arc<Compilation>| matches!(one.outcome.get(), Some(Err(_)));
        if let Some(shared) =
            in_use.get(&key).and_then(Weak::upgrade).filter(|one| !has_failed(one))
        {
            return Ok(shared);
        }
        let compilation = Arc::new(Compilation {
            bytes: BYTES_FOR_SOURCE * text.len(),
            outcome: known.map_or_else(OnceLock::new, |grammar| Ok(grammar).into()),
            done: Notify::new(),
        });
        in_use.retain(|_, other| other.strong_count() > 0);
        in_use.insert(key, Arc::downgrade(&compilation));
        if compilation.outcome.get().is_none() {
            let (compiler, wanted) = (Arc::clone(self), Arc::downgrade(&compilation));
            let task = CompileTask {
                source: Arc::new(source),
                source_bytes: text.len(),
                tenant: tenant.clone(),
                workers: Arc::clone(&workers),
            };
            workers.slow.spawn(tenant, move || compiler.run_compile_task(key, task, &wanted));
        }
        Ok(compilation)
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn vocabulary(&self) -> Result<Arc<Vocabulary>> {
        let build = || Vocabulary::new(&self.tokenizer, self.size, &self.end_tokens).map(Arc::new);
        self.vocabulary.get_or_init(build).clone()
    }

    fn run_compile_task(&self, key: Key, task: CompileTask, wanted: &Weak<Compilation>) {
        let is_wanted = || wanted.strong_count() > 0;
        if !is_wanted() {
            return;
        }
        let compile = || Grammar::compile(task, self.vocabulary()?, &is_wanted).map(Arc::new);
        let crashed =
            |_| Err(InferenceError::GenerationError("compiling the grammar crashed".into()));
        let outcome = catch_unwind(AssertUnwindSafe(compile)).unwrap_or_else(crashed);
        if let Ok(grammar) = &outcome {
            let kept = &mut self.cache().kept;
            kept.put(key, Arc::clone(grammar));
            while kept.len() > MOST_KEPT
                || kept.iter().map(|(_, one)| one.bytes).sum::<usize>() > MOST_KEPT_BYTES
            {
                kept.pop_lru();
            }
        }
        if let Some(compilation) = wanted.upgrade() {
            compilation.outcome.get_or_init(|| outcome);
            compilation.done.notify_waiters();
        }
    }
}

fn check_size(source: &GrammarSource, text: &[u8]) -> Result<()> {
    let objects = text.iter().filter(|&&byte| byte == b'{').count();
    if text.len() <= LARGEST_SOURCE && objects <= MOST_OBJECTS {
        return Ok(());
    }
    let size = |part: &&Part| serde_json::to_vec(part).map_or(0, |text| text.len());
    let largest = source.parts.iter().max_by_key(size).unwrap_or(&source.parts[0]);
    Err(largest.refusal(format_args!(
        "is too large: the grammar has {} bytes and {objects} objects, but may have \
         {LARGEST_SOURCE} and {MOST_OBJECTS}",
        text.len()
    )))
}
