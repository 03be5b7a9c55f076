//! What a request takes of a limit.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::file::Tenant;
use crate::api::clock::now;
use crate::api::error::ApiError;
use crate::server::error;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Concurrent,
    Requests,
    Tokens,
}

/// An amount of one of a tenant's limits.
#[derive(Clone)]
pub struct Claim {
    pub tenant: Arc<str>,
    pub kind: Kind,
    /// The length of the window that it counts in, and its end, in seconds since 1970. Windows follow
    /// the clock, so that replicas agree on them. Concurrency has none.
    pub window: Option<(u64, u64)>,
    pub limit: u64,
    pub amount: u64,
}

impl Claim {
    pub fn new(
        tenant: &Tenant,
        kind: Kind,
        limit: NonZeroU64,
        seconds: Option<u64>,
        amount: u64,
    ) -> Self {
        let window = seconds.map(|seconds| (seconds, (now() / seconds + 1) * seconds));
        Self { tenant: Arc::clone(&tenant.name), kind, window, limit: limit.get(), amount }
    }

    pub fn seconds_left(&self) -> u64 {
        self.window.map_or(0, |(_, end)| end.saturating_sub(now())).max(1)
    }

    pub fn refusal(&self) -> ApiError {
        let (Self { limit, amount, .. }, wait) = (self, self.seconds_left());
        let (code, message) = match self.kind {
            Kind::Concurrent => (
                "concurrency_limit_exceeded",
                format!("this key may have {limit} requests at once: wait for one to end"),
            ),
            Kind::Requests => (
                "rate_limit_exceeded",
                format!("this key may make {limit} requests a minute: try again in {wait} s"),
            ),
            Kind::Tokens if amount > limit => (
                "token_budget_exceeded",
                format!(
                    "the request could use {amount} Tokens, but this key's whole budget is {limit}: lower max_tokens or shorten the Prompt"
                ),
            ),
            Kind::Tokens => (
                "token_budget_exceeded",
                format!(
                    "the request could use {amount} Tokens, more than is left of this key's budget of {limit}: lower max_tokens, or try again in {wait} s"
                ),
            ),
        };
        error::over_limit(code, message, wait, amount > limit)
    }
}
