//! Compiles a [`GrammarSource`] into a [`Grammar`].

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;

use super::labels::Labels;
use super::parser::{Next, Parser, Stuck};
use super::source::{GrammarSource, Part};
use super::vocabulary::Vocabulary;
use super::workers::Workers;
use crate::error::{InferenceError, Result};
use crate::runtime::{MemoryHold, Tenant};
use crate::text::ReplyParser;

/// Estimated bytes of llguidance's rules and symbols per byte of Lark.
const BYTES_FOR_LARK: usize = 40;

/// Estimated bytes of parsed JSON per byte of its text.
pub(super) const BYTES_FOR_SOURCE: usize = 32;

pub(crate) struct Grammar {
    source: Arc<GrammarSource>,
    /// The parser in its start state. Sequences advance clones of it.
    pub(super) parser: Parser,
    pub(super) first: Next,
    pub labels: Option<Arc<Labels>>,
    pub(super) vocabulary: Arc<Vocabulary>,
    pub(super) workers: Arc<Workers>,
    pub(super) tenant: Tenant,
    pub(super) bytes: usize,
    _hold: Arc<MemoryHold>,
}

/// The input of [`Grammar::compile`].
pub(super) struct CompileTask {
    pub source: Arc<GrammarSource>,
    /// The length of the source as JSON.
    pub source_bytes: usize,
    pub tenant: Tenant,
    pub workers: Arc<Workers>,
}

impl Grammar {
    /// Aborts, with an arbitrary error, once `is_wanted` returns false.
    pub(super) fn compile(
        task: CompileTask,
        vocabulary: Arc<Vocabulary>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let CompileTask { source, source_bytes, tenant, workers } = task;
        let (parser, first, lark_bytes) =
            Builder { source: &source, vocabulary: &vocabulary, is_wanted }.build()?;
        let labels = source
            .labels()
            .map(|texts| Arc::new(Labels::new(texts, |text| vocabulary.spell_label(text))));
        let bytes = parser.bytes()
            + BYTES_FOR_LARK * lark_bytes
            + BYTES_FOR_SOURCE * source_bytes
            + labels.as_ref().map_or(0, |labels| labels.bytes());
        let hold = workers.memory.hold(Some(tenant.clone()));
        hold.grow(bytes)?;
        Ok(Self { source, parser, first, labels, vocabulary, workers, tenant, bytes, _hold: hold })
    }

    /// Blocks this tenant's grammar steps until the returned senders are dropped.
    #[cfg(test)]
    pub fn block_threads(&self) -> Vec<std::sync::mpsc::Sender<()>> {
        let block = |_| {
            let (gate, wait) = std::sync::mpsc::channel();
            self.workers.quick.spawn(&self.tenant, move || _ = wait.recv());
            gate
        };
        (0..64).map(block).collect()
    }

    /// Validates a finished `completion` on another thread, and calls `report` with the outcome. If there
    /// is no schema to meet, `report` is called at once.
    pub fn validate(
        &self,
        parser: ReplyParser,
        completion: String,
        report: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        if !self.source.has_strict_schema() {
            return report(Ok(()));
        }
        // The task keeps its pool alive, since the Engine may end first.
        let (source, workers) = (Arc::clone(&self.source), Arc::clone(&self.workers));
        self.workers.validating.spawn(&self.tenant, move || {
            report(source.validate(parser, &completion));
            drop(workers);
        });
    }
}

struct Builder<'a> {
    source: &'a GrammarSource,
    vocabulary: &'a Vocabulary,
    is_wanted: &'a dyn Fn() -> bool,
}

impl Builder<'_> {
    /// Returns the start parser, the first mask, and the total bytes of Lark.
    ///
    /// A non-strict tool never fails: if its schema is unusable, its arguments may be any object.
    fn build(&self) -> Result<(Parser, Next, usize)> {
        let parts = &self.source.parts;
        let loosen = |part: &Part, error| part.loosened().ok_or(error)?.lark(self.is_wanted);
        let lower = |part: &Part| part.lark(self.is_wanted).or_else(|error| loosen(part, error));
        let mut larks: Vec<String> = parts.iter().map(lower).collect::<Result<_>>()?;
        let whole = |larks: &[String]| {
            let largest = (0..parts.len()).max_by_key(|&at| larks[at].len()).unwrap_or_default();
            let (parser, first) = self.start(self.source.grammar(larks), &parts[largest])?;
            Ok((parser, first, larks.iter().map(String::len).sum()))
        };
        let mut outcome = whole(&larks);
        if outcome.is_err() {
            for (part, lark) in parts.iter().zip(&mut larks) {
                if let Err(error) = self.start(TopLevelGrammar::from_lark(lark.clone()), part) {
                    *lark = loosen(part, error)?;
                }
            }
            outcome = whole(&larks);
        }
        if outcome.is_err() {
            // Each part compiles alone, so the combination is too large: loosen every non-strict tool.
            for (part, lark) in parts.iter().zip(&mut larks) {
                if let Some(loose) = part.loosened() {
                    *lark = loose.lark(self.is_wanted)?;
                }
            }
            outcome = whole(&larks);
        }
        outcome
    }

    /// Creates the parser and its first mask. Errors are attributed to `part`.
    fn start(&self, grammar: TopLevelGrammar, part: &Part) -> Result<(Parser, Next)> {
        if !(self.is_wanted)() {
            return Err(InferenceError::GenerationError("nobody waits for the grammar".into()));
        }
        let too_costly = |cause: &str| match part.is_schema() {
            true => part.refusal(format_args!(
                "is too costly: use fewer properties, options or patterns ({cause:.300})"
            )),
            false => part.refusal(format_args!("is too costly ({cause}): simplify it")),
        };
        let mut parser =
            Parser::new(self.vocabulary, grammar).map_err(|cause| match part.is_schema() {
                true => too_costly(cause.lines().next().unwrap_or_default()),
                false => part.refusal(format_args!("cannot be used: {cause:.600}")),
            })?;
        match parser.advance(&[], self.vocabulary) {
            Ok(first) => Ok((parser, first)),
            Err(Stuck::DeadEnd) => Err(part.refusal("is unsatisfiable: it allows no text")),
            Err(Stuck::TooCostly(cause)) => Err(too_costly(&cause)),
        }
    }
}
