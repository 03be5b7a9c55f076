//! A claim's life in Redis: a lease on its whole amount, and then a charge for what was used. So a
//! replica that dies holds nothing for long.

use std::time::Duration;

use tokio::sync::oneshot::{Receiver, Sender};

use super::claim::Claim;
use crate::server::redis::{NoAnswer, RedisClient, script};

const LEASE: Duration = Duration::from_secs(10);

/// Ends a lease, charges an amount, and takes the lease anew if that stays within a limit.
///
/// Keys: a hash of what is `spent` and `held`, and a sorted set of leases by their ends. Arguments: the
/// lease's name, which starts with its amount; the charge; the limit; milliseconds for the lease; and
/// seconds to keep the count.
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
    /// Whether Redis has it, or may yet get it.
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

    /// Gives what is left to charge. Once sent, a charge is not sent again, so none counts twice.
    async fn end(&mut self, used: u64) -> u64 {
        if self.update(used, 0).await == Err(NoAnswer::NotAsked) { used } else { 0 }
    }
}

/// Sends the `verdict` on the claim, which is yes if Redis cannot say, and holds it until it is
/// `released` with the amount that was used.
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
    // Only what was under way when Redis failed waits for it, and no client waits for this.
    if lease.maybe_held {
        tokio::spawn(async move {
            while lease.maybe_held {
                lease.redis.recovered().await;
                unpaid = lease.end(unpaid).await;
            }
        });
    }
}
