//! The limits of a user, of a tenant and of everybody, enforced.
//!
//! Each replica always counts what it has served itself, and Redis counts for all of them. A request
//! must pass both, so when Redis fails the local counts are already there.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use futures::future::{join, join_all};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use vllm_inferencer::{Allowance, Tenant};

use super::claim::Claim;
use super::file::{Account, Limits};
use super::lease;
use super::ledger::Ledger;
use super::rate::{Entry, Rates};
use super::scope::{Scope, User};
use crate::api::error::ApiError;
use crate::server::redis::RedisClient;

/// A request with no Max Tokens reserves one sixteenth of the budget at a time, and at most 256 Tokens.
const INSTALMENTS: u64 = 16;
const LARGEST_INSTALMENT: u64 = 256;

pub struct Quotas {
    local: Mutex<Ledger>,
    rates: Rates,
    redis: Option<RedisClient>,
}

impl Quotas {
    pub fn new(redis: Option<RedisClient>) -> Self {
        Self { local: Mutex::default(), rates: Rates::new(redis.clone()), redis }
    }

    fn local(&self) -> MutexGuard<'_, Ledger> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn take(self: &Arc<Self>, claim: impl FnOnce() -> Claim) -> Result<Hold, ApiError> {
        let claim = {
            // The clock is read under the lock, so that the ledger never goes back a period.
            let mut local = self.local();
            let claim = claim();
            if !local.take(&claim) {
                return Err(claim.refusal());
            }
            claim
        };
        let mut hold =
            Hold { quotas: Arc::clone(self), claim, used: 0, release: None, shared: None };
        if let Some(redis) = self.redis.clone() {
            let ((verdict, granted), (release, released)) =
                (oneshot::channel(), oneshot::channel());
            // A task of its own, so that a client that leaves halfway strands nothing in Redis.
            hold.shared =
                Some(tokio::spawn(lease::hold(redis, hold.claim.clone(), verdict, released)));
            hold.release = Some(release);
            if granted.await == Ok(false) {
                return Err(hold.claim.refusal());
            }
        }
        Ok(hold)
    }
}

/// A claim that was granted. Dropping it gives all of it back.
struct Hold {
    quotas: Arc<Quotas>,
    claim: Claim,
    used: u64,
    release: Option<oneshot::Sender<u64>>,
    shared: Option<JoinHandle<()>>,
}

impl Hold {
    /// Gives back all but what was `used`. The returned task ends once other replicas can see the refund.
    fn settle(mut self, used: u64) -> Option<JoinHandle<()>> {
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

/// What one request holds of the limits, until the guard is settled.
pub struct QuotaGuard {
    account: Arc<Account>,
    quotas: Arc<Quotas>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    concurrent: Vec<Hold>,
    entries: Vec<Entry>,
    /// One entry for each reservation of Tokens, with a hold on each budget.
    instalments: Vec<Vec<Hold>>,
}

impl QuotaGuard {
    pub fn new(quotas: Arc<Quotas>, account: Arc<Account>) -> Self {
        Self { account, quotas, held: Mutex::default() }
    }

    pub fn tenant(&self) -> &Tenant {
        &self.account.tenant
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The tenant's limits come first, so that a request that they refuse never counts against the global limits.
    fn levels(&self) -> [(Scope, Limits); 2] {
        [
            (Scope::Tenant(self.tenant().clone()), self.account.limits),
            (Scope::Global, self.account.global),
        ]
    }

    pub fn smallest_budget(&self) -> Option<u64> {
        self.levels().into_iter().filter_map(|(_, limits)| Some(limits.budget?.0.get())).min()
    }

    /// Counts the request against the limits on concurrent requests and on requests a minute.
    pub async fn enter(&self) -> Result<(), ApiError> {
        for (scope, limits) in self.levels() {
            if let Some(limit) = limits.concurrent_requests {
                let hold =
                    self.quotas.take(|| Claim::new(scope.clone(), limit.get(), None, 1)).await?;
                self.held().concurrent.push(hold);
            }
            self.count(scope, limits.requests_per_minute).await?;
        }
        Ok(())
    }

    /// Counts the request against the `user`'s requests a minute.
    pub async fn enter_as(&self, user: Option<User>) -> Result<(), ApiError> {
        let Some(user) = user else { return Ok(()) };
        self.count(Scope::User(self.tenant().clone(), user), self.account.user_requests_per_minute)
            .await
    }

    async fn count(&self, scope: Scope, limit: Option<NonZeroU64>) -> Result<(), ApiError> {
        if let Some(limit) = limit {
            let entry = self.quotas.rates.enter(scope, limit.get()).await?;
            self.held().entries.push(entry);
        }
        Ok(())
    }

    /// Sets more `tokens` aside before the request can use them, so that no budget is ever overdrawn.
    pub async fn reserve(&self, tokens: u64) -> Result<(), ApiError> {
        let mut holds: Vec<Hold> = Vec::new();
        for (scope, limits) in self.levels() {
            let Some((limit, seconds)) = limits.budget else { continue };
            let claim = || Claim::new(scope, limit.get(), Some(seconds.get().into()), tokens);
            match self.quotas.take(claim).await {
                Ok(hold) => holds.push(hold),
                Err(refusal) => {
                    join_all(holds.into_iter().filter_map(|hold| hold.settle(0))).await;
                    return Err(refusal);
                }
            }
        }
        self.held().instalments.push(holds);
        Ok(())
    }

    /// Keeps an `allowance` supplied from the budgets, a small part at a time, until a budget runs out.
    pub async fn supply(&self, allowance: &Allowance) {
        let limit = self.smallest_budget().unwrap_or(u64::MAX);
        loop {
            allowance.exhausted().await;
            let mut tokens = (limit / INSTALMENTS).clamp(1, LARGEST_INSTALMENT);
            while self.reserve(tokens).await.is_err() {
                tokens /= 2;
                if tokens == 0 {
                    return allowance.close();
                }
            }
            allowance.grant(tokens as usize);
        }
    }

    /// Gives back all but the `used` Tokens, and waits until other replicas can see that. A request that was
    /// answered with 429 or 503 does not count towards the requests of the minute.
    pub async fn settle(&self, used: usize, status: StatusCode) {
        let mut entries = std::mem::take(&mut self.held().entries);
        entries.retain(|_| matches!(status.as_u16(), 429 | 503));
        let refunds = entries.into_iter().map(|entry| self.quotas.rates.refund(entry));
        join(join_all(self.release(used)), join_all(refunds)).await;
    }

    /// As [`settle`](Self::settle), without the wait and the refund.
    pub fn release(&self, used: usize) -> Vec<JoinHandle<()>> {
        let Held { concurrent, instalments, .. } = std::mem::take(&mut *self.held());
        let mut unpaid = used as u64;
        let charge = |holds: Vec<Hold>| {
            let used = holds.first().map_or(0, |hold| hold.claim.amount.min(unpaid));
            unpaid -= used;
            holds.into_iter().map(move |hold| hold.settle(used))
        };
        let slots = concurrent.into_iter().map(|hold| hold.settle(0));
        instalments.into_iter().flat_map(charge).chain(slots).flatten().collect()
    }
}
