//! A claim's life in Redis.

use std::time::Duration;

use tokio::sync::oneshot::{Receiver, Sender};

use super::{Claim, Kind};
use crate::server::store::{Store, script};

/// How long a killed replica's requests go on counting as concurrent.
const LEASE: Duration = Duration::from_secs(10);

/// Adds an amount, unless that passes the limit. Arguments: amount, limit, seconds to keep the count.
const ADD: &str = "
local amount = tonumber(ARGV[1])
local used = math.max((redis.call('GET', KEYS[1]) or 0) + amount, 0)
if amount > 0 and used > tonumber(ARGV[2]) then return 0 end
redis.call('SET', KEYS[1], string.format('%d', used), 'EX', ARGV[3])
return 1";

/// Takes or renews a lease, unless there are as many as the limit. Arguments: id, limit, milliseconds.
const TAKE_LEASE: &str = "
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
redis.call('ZADD', KEYS[1], now + ARGV[3], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
return 1";

const END_LEASE: &str = "redis.call('ZREM', KEYS[1], ARGV[1])";

/// Sends the `verdict` on the claim, which is yes if Redis cannot say, and holds it until it is
/// `released` with the amount that was not used.
pub async fn hold(store: Store, claim: Claim, verdict: Sender<bool>, released: Receiver<u64>) {
    let name = match claim.kind {
        Kind::Concurrent => "concurrent",
        Kind::Requests => "requests",
        Kind::Tokens => "tokens",
    };
    let key = format!("tenant:{}:{name}", claim.tenant);
    match claim.window {
        Some((seconds, end)) => {
            count(store, &format!("{key}:{seconds}:{end}"), claim, verdict, released).await
        }
        None => lease(store, &key, claim, verdict, released).await,
    }
}

async fn count(
    store: Store,
    key: &str,
    claim: Claim,
    verdict: Sender<bool>,
    released: Receiver<u64>,
) {
    // A minute more, for replicas whose clocks are behind.
    let add = async |amount: i64| {
        store
            .ask(script(ADD, &[key]).arg(amount).arg(claim.limit).arg(claim.seconds_left() + 60))
            .await
    };
    let granted: Option<bool> = add(claim.amount.cast_signed()).await;
    let _ = verdict.send(granted != Some(false));
    if granted == Some(true)
        && let Ok(unused @ 1..) = released.await
    {
        add(-unused.cast_signed()).await;
    }
}

async fn lease(
    store: Store,
    key: &str,
    claim: Claim,
    verdict: Sender<bool>,
    mut released: Receiver<u64>,
) {
    let id = format!("{:032x}", rand::random::<u128>());
    let take = async |limit: u64| {
        store
            .ask(script(TAKE_LEASE, &[key]).arg(&id).arg(limit).arg(LEASE.as_millis() as u64))
            .await
    };
    let granted = take(claim.limit).await != Some(false);
    let _ = verdict.send(granted);
    if granted {
        while tokio::time::timeout(LEASE / 3, &mut released).await.is_err() {
            take(u64::MAX).await;
        }
        store.ask::<()>(script(END_LEASE, &[key]).arg(&id)).await;
    }
}
