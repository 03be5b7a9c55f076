//! A running request's reservation against a limit.

use super::scope::Scope;
use crate::api::clock::now;
use crate::api::error::ApiError;
use crate::server::error;

/// Tokens reserved from a budget or, without a `period`, slots reserved from a concurrency limit.
#[derive(Clone)]
pub struct Claim {
    pub scope: Scope,
    /// A budget period's length in seconds, and its end in Unix time. Periods are aligned to the epoch, so
    /// that replicas agree on them.
    pub period: Option<(u64, u64)>,
    pub limit: u64,
    pub amount: u64,
}

impl Claim {
    /// With `seconds`, a claim on the current budget period of that length.
    pub fn new(scope: Scope, limit: u64, seconds: Option<u64>, amount: u64) -> Self {
        let period = seconds.map(|seconds| (seconds, (now() / seconds + 1) * seconds));
        Self { scope, period, limit, amount }
    }

    /// The Redis key of the counter that this claim draws on.
    pub fn key(&self) -> String {
        match self.period {
            Some((seconds, end)) => format!("{}:tokens:{seconds}:{end}", self.scope.key()),
            None => format!("{}:concurrent", self.scope.key()),
        }
    }

    pub fn seconds_left(&self) -> u64 {
        self.period.map_or(0, |(_, end)| end.saturating_sub(now())).max(1)
    }

    pub fn refusal(&self) -> ApiError {
        let (Self { limit, amount, .. }, wait, who) =
            (self, self.seconds_left(), self.scope.subject());
        let message = match self.period {
            None => format!("{who} may have {limit} requests at once: wait for one to end"),
            Some(_) if amount > limit => format!(
                "the request could use {amount} Tokens, but {who}'s whole budget is {limit}: lower max_tokens or shorten the Prompt"
            ),
            Some(_) => format!(
                "the request could use {amount} Tokens, more than is left of {who}'s budget of {limit}: lower max_tokens, or try again in {wait} s"
            ),
        };
        let code = match self.period {
            Some(_) => "token_budget_exceeded",
            None => "concurrency_limit_exceeded",
        };
        error::over_limit(code, message, wait, amount > limit)
    }
}
