//! What several Models in one process share.

use std::sync::Arc;

use super::ledger::Ledger;
use super::turns::Turns;
use crate::ops::Threads;

/// One thread pool and one memory plan, for [`ModelLoader::resources`](crate::ModelLoader::resources).
/// Clones are the same one.
///
/// Busy Models get equal shares of the threads' time. What the weights leave of the memory is split
/// between the language models when their Engines start, so load all of them first.
#[derive(Clone, Default)]
pub struct Resources {
    pub(crate) threads: Arc<Threads>,
    pub(crate) turns: Arc<Turns>,
    pub(crate) ledger: Ledger,
}
