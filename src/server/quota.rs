//! A tenant's limits, enforced.
//!
//! Each replica always counts what it has served itself, and Redis counts for all of them. A request
//! must pass both, so when Redis fails the local counts are already there.

mod shared;

use std::{
    collections::HashMap,
    num::NonZeroU64,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::{sync::oneshot, task::JoinHandle};

use super::{error::ApiError, now, store::Store, tenants::Tenant};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Concurrent,
    Requests,
    Tokens,
}

/// An amount of one of a tenant's limits.
#[derive(Clone)]
struct Claim {
    tenant: Arc<str>,
    kind: Kind,
    /// The length of the window that it counts in, and its end, in seconds since 1970. Windows follow
    /// the clock, so that replicas agree on them. Concurrency has none.
    window: Option<(u64, u64)>,
    limit: u64,
    amount: u64,
}

impl Claim {
    fn new(
        tenant: &Tenant,
        kind: Kind,
        limit: NonZeroU64,
        seconds: Option<u64>,
        amount: u64,
    ) -> Self {
        let window = seconds.map(|seconds| (seconds, (now() / seconds + 1) * seconds));
        Self { tenant: Arc::clone(&tenant.name), kind, window, limit: limit.get(), amount }
    }

    fn seconds_left(&self) -> u64 {
        self.window.map_or(0, |(_, end)| end.saturating_sub(now())).max(1)
    }

    fn refusal(&self) -> ApiError {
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
        ApiError::over_limit(code, message, wait, amount > limit)
    }
}

#[derive(Default)]
struct Count {
    window: Option<(u64, u64)>,
    used: u64,
}

/// What this replica has served.
#[derive(Default)]
struct Ledger(HashMap<(Arc<str>, Kind), Count>);

impl Ledger {
    fn take(&mut self, claim: &Claim) -> bool {
        let count = self.0.entry((Arc::clone(&claim.tenant), claim.kind)).or_default();
        if count.window != claim.window {
            *count = Count { window: claim.window, used: 0 };
        }
        let fits = count.used + claim.amount <= claim.limit;
        count.used += if fits { claim.amount } else { 0 };
        fits
    }

    fn give_back(&mut self, claim: &Claim, amount: u64) {
        let count = self.0.get_mut(&(Arc::clone(&claim.tenant), claim.kind));
        if let Some(count) = count.filter(|count| count.window == claim.window) {
            count.used = count.used.saturating_sub(amount);
        }
    }
}

#[derive(Clone)]
pub struct Quotas {
    local: Arc<Mutex<Ledger>>,
    store: Option<Store>,
}

impl Quotas {
    pub fn new(store: Option<Store>) -> Self {
        Self { local: Arc::default(), store }
    }

    fn local(&self) -> MutexGuard<'_, Ledger> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes one of the tenant's concurrent requests.
    pub async fn enter(&self, tenant: &Tenant) -> Result<Option<Hold>, ApiError> {
        let limit = tenant.limits.concurrent_requests;
        self.take(|| Some(Claim::new(tenant, Kind::Concurrent, limit?, None, 1))).await
    }

    /// Takes one of its requests in this minute.
    pub async fn count(&self, tenant: &Tenant) -> Result<Option<Hold>, ApiError> {
        let limit = tenant.limits.requests_per_minute;
        self.take(|| Some(Claim::new(tenant, Kind::Requests, limit?, Some(60), 1))).await
    }

    /// Sets aside the most `tokens` that a request can use, so that no budget is ever overdrawn.
    pub async fn reserve(&self, tenant: &Tenant, tokens: usize) -> Result<Option<Hold>, ApiError> {
        self.take(|| {
            let (limit, seconds) = tenant.limits.budget?;
            Some(Claim::new(tenant, Kind::Tokens, limit, Some(seconds.get().into()), tokens as u64))
        })
        .await
    }

    async fn take(&self, claim: impl FnOnce() -> Option<Claim>) -> Result<Option<Hold>, ApiError> {
        let claim = {
            // The clock is read under the lock, so that the ledger never goes back a window.
            let mut local = self.local();
            match claim() {
                Some(claim) if local.take(&claim) => claim,
                Some(claim) => return Err(claim.refusal()),
                None => return Ok(None),
            }
        };
        let mut hold = Hold { quotas: self.clone(), claim, used: 0, release: None, shared: None };
        if let Some(store) = self.store.clone() {
            let ((verdict, granted), (release, released)) =
                (oneshot::channel(), oneshot::channel());
            // A task of its own, so that a client that leaves halfway strands nothing in Redis.
            hold.shared =
                Some(tokio::spawn(shared::hold(store, hold.claim.clone(), verdict, released)));
            hold.release = Some(release);
            if granted.await == Ok(false) {
                return Err(hold.claim.refusal());
            }
        }
        Ok(Some(hold))
    }
}

/// A claim that was granted. Dropping it gives all of it back.
pub struct Hold {
    quotas: Quotas,
    claim: Claim,
    used: u64,
    release: Option<oneshot::Sender<u64>>,
    shared: Option<JoinHandle<()>>,
}

impl Hold {
    /// Gives back all but what was `used`. The task ends once other replicas can see that.
    pub fn settle(mut self, used: u64) -> Option<JoinHandle<()>> {
        self.used = used;
        self.shared.take()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let amount = self.claim.amount.saturating_sub(self.used);
        self.quotas.local().give_back(&self.claim, amount);
        if let Some(release) = self.release.take() {
            let _ = release.send(self.used);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_renews_and_takes_no_refund_from_the_one_before() {
        let claim = |end, amount| Claim {
            tenant: "a".into(),
            kind: Kind::Tokens,
            window: Some((60, end)),
            limit: 10,
            amount,
        };
        let mut ledger = Ledger::default();
        assert!(ledger.take(&claim(60, 8)) && !ledger.take(&claim(60, 3)));
        ledger.give_back(&claim(60, 8), 1);
        assert!(ledger.take(&claim(60, 3)) && ledger.take(&claim(120, 10)));
        ledger.give_back(&claim(60, 3), 3);
        assert!(!ledger.take(&claim(120, 1)));
        assert!(ledger.take(&Claim { tenant: "b".into(), ..claim(120, 10) }));
    }
}
