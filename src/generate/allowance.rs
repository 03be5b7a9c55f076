//! Tokens that are granted bit by bit.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use super::wakeup::Wakeup;

/// How many more Tokens some sequences may generate between them. When no Token is left the sequences pause,
/// or, if the allowance is closed, end with [`FinishReason::Length`](crate::FinishReason::Length). Clones
/// share one balance.
#[derive(Clone, Debug, Default)]
pub struct Allowance(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    balance: Mutex<Balance>,
    wanted: Notify,
}

#[derive(Debug, Default)]
struct Balance {
    tokens: usize,
    is_closed: bool,
    /// Wakes the Engine in which a sequence waits for a grant.
    waiting: Option<Wakeup>,
}

impl Allowance {
    fn balance(&self) -> MutexGuard<'_, Balance> {
        self.0.balance.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `tokens` to the balance.
    pub fn grant(&self, tokens: usize) {
        let mut balance = self.balance();
        balance.tokens = balance.tokens.saturating_add(tokens);
        balance.waiting.take().inspect(Wakeup::wake);
    }

    /// Declares that no more grants will come.
    pub fn close(&self) {
        let mut balance = self.balance();
        balance.is_closed = true;
        balance.waiting.take().inspect(Wakeup::wake);
    }

    /// Whether the allowance has been closed.
    pub fn is_closed(&self) -> bool {
        self.balance().is_closed
    }

    /// Waits until a sequence wants a Token and there is none.
    pub async fn exhausted(&self) {
        self.0.wanted.notified().await;
        while self.balance().tokens > 0 {
            self.0.wanted.notified().await;
        }
    }

    /// Takes one Token. `Some(false)` if none is left, and then the next grant rings the `wakeup`. `None` if none
    /// is left and the allowance is closed.
    pub(super) fn take(&self, wakeup: &Wakeup) -> Option<bool> {
        let mut balance = self.balance();
        let Some(left) = balance.tokens.checked_sub(1) else {
            balance.waiting = Some(wakeup.clone());
            self.0.wanted.notify_one();
            return (!balance.is_closed).then_some(false);
        };
        balance.tokens = left;
        Some(true)
    }
}
