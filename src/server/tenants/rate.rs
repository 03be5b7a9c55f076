//! Requests a minute, as a sliding window: a log of the last 60 seconds' requests, in this process and in Redis.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lru::LruCache;
use redis::Cmd;

use super::scope::Scope;
use crate::api::error::ApiError;
use crate::server::error;
use crate::server::redis::{NoAnswer, RedisClient, script};

const MINUTE: Duration = Duration::from_secs(60);

/// A replica remembers this many of a tenant's users, and forgets those that have been quiet the longest.
const MOST_USERS: usize = 1 << 16;

/// Logs a request and gives 0, or gives the seconds until there is room for the request.
///
/// Key: the log. Arguments: the request's name, and the limit.
const ENTER: &str = "
-- A script whose first write is a removal may run in a Redis that is full.
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 60000)
local over = redis.call('ZCARD', KEYS[1]) - ARGV[2]
if over >= 0 then
  local oldest = redis.call('ZRANGE', KEYS[1], over, over, 'WITHSCORES')[2]
  return math.max(1, math.ceil((oldest + 60000 - now) / 1000))
end
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('PEXPIRE', KEYS[1], 60000)
return 0";

/// This replica's requests by scope. A tenant's users are kept apart from all else, so that they evict only each other.
#[derive(Default)]
struct Logs(HashMap<Option<Scope>, LruCache<Scope, VecDeque<Instant>>>);

impl Logs {
    /// The requests in the minute before `now`, oldest first.
    fn of(&mut self, scope: &Scope, now: Instant) -> &mut VecDeque<Instant> {
        let (group, most) = match scope {
            Scope::User(tenant, _) => (Some(Scope::Tenant(tenant.clone())), MOST_USERS),
            _ => (None, usize::MAX),
        };
        let is_old = |at: &Instant| now.saturating_duration_since(*at) >= MINUTE;
        let logs = self.0.entry(group).or_insert_with(LruCache::unbounded);
        while logs.len() > most
            || logs.peek_lru().is_some_and(|(_, log)| log.back().is_none_or(is_old))
        {
            logs.pop_lru();
        }
        let log = logs.get_or_insert_mut(scope.clone(), VecDeque::new);
        log.drain(..log.partition_point(is_old));
        log
    }

    /// Fails with the seconds until there is room.
    fn enter(&mut self, scope: &Scope, limit: u64, now: Instant) -> Result<Instant, u64> {
        let log = self.of(scope, now);
        if let Some(over) = (log.len() as u64).checked_sub(limit) {
            return Err((log[over as usize] + MINUTE - now).as_secs_f64().ceil() as u64);
        }
        log.push_back(now);
        Ok(now)
    }
}

pub struct Rates {
    local: Mutex<Logs>,
    redis: Option<RedisClient>,
}

/// A request that has been counted.
pub struct Entry {
    scope: Scope,
    at: Instant,
    /// The command that takes the request out of Redis, if the request may be logged there.
    refund: Option<Cmd>,
}

impl Rates {
    pub fn new(redis: Option<RedisClient>) -> Self {
        Self { local: Mutex::default(), redis }
    }

    fn local(&self) -> MutexGuard<'_, Logs> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn enter(&self, scope: Scope, limit: u64) -> Result<Entry, ApiError> {
        let who = scope.subject();
        let refusal = |wait| {
            let message =
                format!("{who} may make {limit} requests a minute: try again in {wait} s");
            error::over_limit("rate_limit_exceeded", message, wait, false)
        };
        let at = self.local().enter(&scope, limit, Instant::now()).map_err(refusal)?;
        let mut entry = Entry { scope, at, refund: None };
        let Some(redis) = &self.redis else { return Ok(entry) };

        let (log, name) = (format!("{}:requests:log", entry.scope.key()), rand::random::<u64>());
        match redis.ask(script(ENTER, &[&log]).arg(name).arg(limit)).await {
            Ok(0) | Err(NoAnswer::Failed) => {
                let leave = "redis.call('ZREM', KEYS[1], ARGV[1])";
                entry.refund = Some(script(leave, &[&log]).arg(name).clone());
            }
            Err(NoAnswer::NotAsked) => {}
            Ok(wait) => {
                self.refund(entry).await;
                return Err(refusal(wait));
            }
        }
        Ok(entry)
    }

    pub async fn refund(&self, Entry { scope, at, refund }: Entry) {
        {
            let mut local = self.local();
            let log = local.of(&scope, Instant::now());
            if let Ok(place) = log.binary_search(&at) {
                log.remove(place);
            }
        }
        if let Some((redis, refund)) = self.redis.as_ref().zip(refund) {
            let _ = redis.ask::<()>(&refund).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::tenants::scope::User;

    #[test]
    fn no_sixty_seconds_have_more_than_the_limit() {
        let (mut logs, start) = (Logs::default(), Instant::now());
        let mut ask =
            |second| logs.enter(&Scope::Global, 2, start + Duration::from_secs(second)).err();
        assert_eq!(
            [50, 59, 61, 109, 110, 118, 119].map(&mut ask),
            [None, None, Some(49), Some(1), None, Some(1), None]
        );
    }

    #[test]
    fn users_are_forgotten_when_they_are_quiet_or_too_many() {
        let (mut logs, start) = (Logs::default(), Instant::now());
        let user =
            |number: usize| Scope::User(Default::default(), User::named(&number.into()).unwrap());
        let known = |logs: &Logs| logs.0.values().map(LruCache::len).sum::<usize>();
        (0..MOST_USERS + 9).for_each(|number| _ = logs.enter(&user(number), 1, start));
        assert_eq!(known(&logs), MOST_USERS + 1);
        logs.enter(&user(0), 1, start + MINUTE).unwrap();
        assert_eq!(known(&logs), 1);
    }
}
