//! The response cache: the events of earlier answers and the vectors of earlier texts, in Redis while
//! Redis is up, and otherwise in this process.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lru::LruCache;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use vllm_inferencer::{Event, Reply};

use super::redis::{RedisClient, script};

/// A longer answer is not kept.
const LARGEST: usize = 1 << 20;

/// Estimated bytes of an entry beyond its events.
const OVERHEAD: usize = 256;

/// Redis keys: a hash of the answers, with their total size as `bytes`, and a sorted set of when each expires.
const KEYS: [&str; 2] = ["{answers}", "{answers}:expiry"];

/// Arguments: key.
const GET: &str = "
if tonumber(redis.call('ZSCORE', KEYS[2], ARGV[1]) or 0) > now then return redis.call('HGET', KEYS[1], ARGV[1]) end";

/// Arguments: key, answer, milliseconds to live, the most bytes, the overhead of an entry.
const PUT: &str = "
local function forget(key)
  local size = redis.call('HSTRLEN', KEYS[1], key)
  if redis.call('HDEL', KEYS[1], key) == 1 then redis.call('HINCRBY', KEYS[1], 'bytes', -size - ARGV[5]) end
  redis.call('ZREM', KEYS[2], key)
end
local function bytes() return tonumber(redis.call('HGET', KEYS[1], 'bytes') or 0) end
local size, most = #ARGV[2] + ARGV[5], tonumber(ARGV[4])
-- If Redis is full, shrink. Only a script's first write finds that out.
if type(redis.pcall('HINCRBY', KEYS[1], 'bytes', 0)) == 'table' then most = math.min(most, bytes() - size) end
-- Redis may have evicted the set of expiry times and kept the answers.
if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('UNLINK', KEYS[1]) end
forget(ARGV[1])
-- Evict a bounded number of answers, since Redis serves nobody else meanwhile.
for _ = 1, 2048 do
  local oldest = redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')
  if not oldest[1] or bytes() + size <= most and tonumber(oldest[2]) > now then break end
  forget(oldest[1])
end
if bytes() + size > most then return end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('HINCRBY', KEYS[1], 'bytes', size)
redis.call('ZADD', KEYS[2], now + ARGV[3], ARGV[1])
for _, key in ipairs(KEYS) do
  redis.call('PEXPIRE', key, math.max(redis.call('PTTL', key), ARGV[3]))
end";

pub type Key = [u8; 32];

/// The key for a Model's fingerprint and the fingerprint of a request or a text.
pub fn cache_key(model: [u8; 32], request: [u8; 32]) -> Key {
    Sha256::new_with_prefix(model).chain_update(request).finalize().into()
}

pub struct ResponseCache {
    life: Duration,
    most_bytes: usize,
    local: Mutex<Local>,
    redis: Option<RedisClient>,
}

/// Entries are never promoted, so the first to go is the first to expire.
struct Local {
    entries: LruCache<Key, (Instant, Vec<u8>)>,
    bytes: usize,
}

impl ResponseCache {
    pub fn new(life: Duration, most_bytes: usize, redis: Option<RedisClient>) -> Self {
        let local = Mutex::new(Local { entries: LruCache::unbounded(), bytes: 0 });
        Self { life, most_bytes, local, redis }
    }

    fn local(&self) -> MutexGuard<'_, Local> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn get(&self, key: Key) -> Option<Vec<u8>> {
        if let Some(redis) = &self.redis
            && let Ok(found) =
                redis.ask::<Option<Vec<u8>>>(script(GET, &KEYS).arg(hex::encode(key))).await
        {
            return found;
        }
        let local = self.local();
        let (_, lines) =
            local.entries.peek(&key).filter(|(since, _)| since.elapsed() < self.life)?;
        Some(lines.clone())
    }

    pub async fn put(&self, key: Key, mut lines: Vec<u8>) {
        if let Some(redis) = &self.redis {
            let mut put = script(PUT, &KEYS);
            put.arg(hex::encode(key))
                .arg(&lines)
                .arg(self.life.as_millis().max(1) as u64)
                .arg(self.most_bytes)
                .arg(OVERHEAD);
            if redis.ask::<()>(&put).await.is_ok() {
                return;
            }
        }
        lines.shrink_to_fit();
        let Local { entries, bytes } = &mut *self.local();
        *bytes += lines.len() + OVERHEAD;
        let mut gone = entries.put(key, (Instant::now(), lines));
        loop {
            *bytes -= gone.map_or(0, |(_, lines)| lines.len() + OVERHEAD);
            match entries.peek_lru() {
                Some((_, (since, _)))
                    if *bytes > self.most_bytes || since.elapsed() >= self.life => {}
                _ => return,
            }
            gone = entries.pop_lru().map(|(_, entry)| entry);
        }
    }
}

/// An answer's events, a line of JSON each.
#[derive(Default)]
pub struct Transcript(pub Vec<u8>);

/// A sequence's index, its event, and the [`Reply`] that a serialised `Response` leaves out.
#[derive(Deserialize, Serialize)]
struct Line<E, R>(usize, E, Option<R>);

impl Transcript {
    /// False once the transcript is too long to keep.
    pub fn push(&mut self, index: usize, event: &Event) -> bool {
        let reply = if let Event::Done(response) = event { Some(&response.reply) } else { None };
        let is_written = serde_json::to_writer(&mut self.0, &Line(index, event, reply)).is_ok();
        self.0.push(b'\n');
        is_written && self.0.len() <= LARGEST
    }

    /// `None` unless the transcript is a whole answer with this number of `sequences`.
    pub fn events(&self, sequences: usize) -> Option<Vec<(usize, Event)>> {
        let restore = |line: serde_json::Result<Line<Event, Reply>>| {
            let Line(index, mut event, reply) = line.ok()?;
            if let Event::Done(response) = &mut event {
                response.reply = reply?;
            }
            Some((index, event))
        };
        let lines = serde_json::Deserializer::from_slice(&self.0).into_iter();
        let events: Vec<_> = lines.map(restore).collect::<Option<_>>()?;
        let ended = events.iter().filter(|(_, event)| matches!(event, Event::Done(_))).count();
        (ended == sequences).then_some(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_go_when_it_is_full_and_all_when_they_expire() {
        let cache = ResponseCache::new(Duration::MAX, 3 * (1000 + OVERHEAD), None);
        for key in [1, 2, 3, 3, 4] {
            cache.put([key; 32], vec![key; 1000]).await;
        }
        assert!(cache.get([1; 32]).await.is_none());
        assert_eq!(cache.get([2; 32]).await.unwrap(), [2; 1000]);
        assert_eq!(cache.local().bytes, cache.most_bytes);

        let brief = ResponseCache::new(Duration::ZERO, usize::MAX, None);
        brief.put([1; 32], vec![1]).await;
        assert!(brief.get([1; 32]).await.is_none());
        assert_eq!(brief.local().bytes, 0);
    }

    #[test]
    fn a_damaged_transcript_is_no_answer() {
        for lines in ["", "[0,", r#"[0,{"Text":{"text":"a"}},null]"#] {
            assert!(Transcript(lines.into()).events(1).is_none(), "{lines}");
        }
    }
}
