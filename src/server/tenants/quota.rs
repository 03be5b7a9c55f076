//! A tenant's limits, enforced.
//!
//! Each replica always counts what it has served itself, and Redis counts for all of them. A request
//! must pass both, so when Redis fails the local counts are already there.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use vllm_inferencer::Allowance;

use super::claim::{Claim, Kind};
use super::file::Tenant;
use super::lease;
use crate::api::error::{ApiError, Failure};
use crate::server::meter::Meter;
use crate::server::redis::RedisClient;

/// A request with no Max Tokens takes its budget in parts of this share, and of at most so many Tokens.
const INSTALMENTS: u64 = 16;
const LARGEST_INSTALMENT: u64 = 256;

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
    redis: Option<RedisClient>,
}

impl Quotas {
    pub fn new(redis: Option<RedisClient>) -> Self {
        Self { local: Arc::default(), redis }
    }

    fn local(&self) -> MutexGuard<'_, Ledger> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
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
        Ok(Some(hold))
    }
}

/// A claim that was granted. Dropping it gives all of it back.
struct Hold {
    quotas: Quotas,
    claim: Claim,
    used: u64,
    release: Option<oneshot::Sender<u64>>,
    shared: Option<JoinHandle<()>>,
}

impl Hold {
    /// Gives back all but what was `used`. The task ends once other replicas can see that.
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

/// What one request holds of its tenant's limits, until it is settled or dropped.
pub struct QuotaGuard {
    pub tenant: Arc<Tenant>,
    quotas: Quotas,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    concurrent: Option<Hold>,
    request: Option<Hold>,
    budget: Vec<Hold>,
    meter: Option<Arc<Meter>>,
}

impl QuotaGuard {
    pub fn new(quotas: Quotas, tenant: Arc<Tenant>) -> Self {
        Self { tenant, quotas, held: Mutex::default() }
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes one of the tenant's concurrent requests, and one of its requests in this minute.
    pub async fn enter(&self) -> Result<(), ApiError> {
        let (tenant, limits) = (&self.tenant, self.tenant.limits);
        let one = |kind, limit: Option<_>, seconds| {
            self.quotas.take(move || Some(Claim::new(tenant, kind, limit?, seconds, 1)))
        };
        self.held().concurrent = one(Kind::Concurrent, limits.concurrent_requests, None).await?;
        self.held().request = one(Kind::Requests, limits.requests_per_minute, Some(60)).await?;
        Ok(())
    }

    /// Sets aside so many more `tokens` before the request can use them, so that no budget is ever overdrawn.
    /// It will be charged what the `meter` counts.
    pub async fn reserve(&self, tokens: u64, meter: &Arc<Meter>) -> Result<(), ApiError> {
        let hold = self.quotas.take(|| {
            let (limit, seconds) = self.tenant.limits.budget?;
            Some(Claim::new(&self.tenant, Kind::Tokens, limit, Some(seconds.get().into()), tokens))
        });
        let hold = hold.await?;
        let mut held = self.held();
        held.budget.extend(hold);
        held.meter = Some(Arc::clone(meter));
        Ok(())
    }

    /// Keeps an `allowance` supplied from the budget, a small part at a time, until that runs out.
    pub async fn supply(&self, allowance: &Allowance, meter: &Arc<Meter>) {
        let limit = self.tenant.limits.budget.map_or(u64::MAX, |(limit, _)| limit.get());
        loop {
            allowance.exhausted().await;
            let mut tokens = (limit / INSTALMENTS).clamp(1, LARGEST_INSTALMENT);
            while self.reserve(tokens, meter).await.is_err() {
                tokens /= 2;
                if tokens == 0 {
                    return allowance.close();
                }
            }
            allowance.grant(tokens as usize);
        }
    }

    /// Gives back what was not used. It comes before the last of the answer, so that a client's
    /// next request finds that free on any replica.
    pub async fn settle(&self, failure: Option<Failure>) {
        let put_off = failure.is_some_and(|failure| matches!(failure.status.as_u16(), 429 | 503));
        futures::future::join_all(self.release(put_off)).await;
    }

    /// A request that was `put_off` does not count towards the minute's.
    fn release(&self, put_off: bool) -> Vec<JoinHandle<()>> {
        let Held { concurrent, request, budget, meter } = std::mem::take(&mut *self.held());
        let mut unpaid = meter.map_or(0, |meter| meter.tokens().iter().sum());
        let charge = |hold: Hold| {
            let used = hold.claim.amount.min(unpaid);
            unpaid -= used;
            hold.settle(used)
        };
        let counts = [(concurrent, 0), (request, u64::from(!put_off))]
            .map(|(hold, used)| hold?.settle(used));
        budget.into_iter().map(charge).chain(counts).flatten().collect()
    }
}

impl Drop for QuotaGuard {
    fn drop(&mut self) {
        self.release(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_renews_and_takes_no_refund_from_the_one_before() {
        let (kind, limit) = (Kind::Tokens, 10);
        let claim = |end, amount| Claim {
            tenant: "a".into(),
            kind,
            window: Some((60, end)),
            limit,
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
