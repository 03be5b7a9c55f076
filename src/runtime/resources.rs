//! What several Models in one process share.

use std::sync::Arc;

use super::ledger::Ledger;
use super::turns::Turns;
use crate::ops::Threads;

/// One thread pool and one memory plan, for [`ModelLoader::resources`](crate::ModelLoader::resources).
/// Clones share both.
///
/// Busy Models get equal shares of the threads' time. The memory that the weights leave is split
/// between the language models when their Engines start, so load every Model first.
#[derive(Clone, Default)]
pub struct Resources {
    pub(crate) threads: Arc<Threads>,
    pub(crate) turns: Arc<Turns>,
    pub(crate) ledger: Ledger,
}
