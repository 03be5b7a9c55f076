//! A claim in Redis: an expiring lease on the full amount, then a charge for the amount used. So the
//! reservations of a replica that dies are soon released.

use std::time::Duration;

use tokio::sync::oneshot::{Receiver, Sender};

use super::claim::Claim;
use crate::server::redis::{NoAnswer, RedisClient, script};

const LEASE: Duration = Duration::from_secs(10);

/// Releases a lease, adds a charge, and takes the lease again if the total stays within the limit.
///
/// Keys: a hash with the totals `spent` and `held`, and a sorted set of leases by expiry. Arguments: the
/// lease's name, which starts with its amount; the charge; the limit; the lease's TTL in milliseconds; and
/// the keys' TTL in seconds.
const UPDATE: &str = "
local function amount(lease) return tonumber(lease:match('^%d+')) end
local held = redis.call('EXISTS', KEYS[2]) * (redis.call('HGET', KEYS[1], 'held') or 0)
local ended = redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)
table.insert(ended, ARGV[1])
-- A script whose first write is a removal may run in a Redis that is full.
for _, lease in ipairs(ended) do
  held = math.max(held - redis.call('ZREM', KEYS[2], lease) * amount(lease), 0)
end
local granted = redis.call('HINCRBY', KEYS[1], 'spent', ARGV[2]) + held + amount(ARGV[1]) <= tonumber(ARGV[3])
if granted then
  held = held + amount(ARGV[1])
  redis.call('ZADD', KEYS[2], now + ARGV[4], ARGV[1])
end
redis.call('HSET', KEYS[1], 'held', string.format('%d', held))
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ARGV[5]) end
return granted and 1 or 0";

struct Lease {
    redis: RedisClient,
    claim: Claim,
    name: String,
    /// Whether Redis holds the lease, or may yet run a command that takes it.
    maybe_held: bool,
}

impl Lease {
    async fn update(&mut self, charge: u64, limit: u64) -> Result<bool, NoAnswer> {
        let key = self.claim.key();
        let mut update = script(UPDATE, &[&key, &format!("{key}:leases")]);
        // A minute more, for replicas whose clocks are behind.
        let keep = self.claim.seconds_left() + 60;
        update.arg(&self.name).arg(charge).arg(limit).arg(LEASE.as_millis() as u64).arg(keep);
        let answer = self.redis.ask(&update).await;
        self.maybe_held = match answer {
            Ok(granted) => granted,
            // A command that timed out may still run.
            Err(NoAnswer::Failed) => true,
            Err(NoAnswer::NotAsked) => self.maybe_held,
        };
        answer
    }

    /// Releases the lease and charges `used`. Returns the amount still to charge, which is 0 once the command
    /// was sent, even if it failed, so that no charge counts twice.
    async fn end(&mut self, used: u64) -> u64 {
        if self.update(used, 0).await == Err(NoAnswer::NotAsked) { used } else { 0 }
    }
}

/// Asks Redis for the claim, and sends whether it was granted to `verdict`. The claim is granted if Redis is
/// unavailable. Then renews the lease until `released` delivers the amount used.
pub async fn hold(
    redis: RedisClient,
    claim: Claim,
    verdict: Sender<bool>,
    mut released: Receiver<u64>,
) {
    let (name, limit) = (format!("{}:{:032x}", claim.amount, rand::random::<u128>()), claim.limit);
    let mut lease = Lease { redis, claim, name, maybe_held: false };
    let granted = lease.update(0, limit).await != Ok(false);
    let _ = verdict.send(granted);
    if !granted {
        return;
    }
    let used = loop {
        match tokio::time::timeout(LEASE / 3, &mut released).await {
            Ok(used) => break used.unwrap_or(0),
            Err(_) => _ = lease.update(0, u64::MAX).await,
        }
    };
    let mut unpaid = lease.end(used).await;
    // A lease that Redis may still hold is settled in the background, once Redis has recovered.
    if lease.maybe_held {
        tokio::spawn(async move {
            while lease.maybe_held {
                lease.redis.recovered().await;
                unpaid = lease.end(unpaid).await;
            }
        });
    }
}
