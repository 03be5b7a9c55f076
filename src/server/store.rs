//! A store of bytes that is bounded in size and time: in Redis while Redis takes them, and otherwise in this
//! process. When the store is full, the tenant that holds the most loses its oldest entries.

mod local;
mod scripts;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use redis::Cmd;
use sha2::{Digest, Sha256};
use vllm_inferencer::Tenant;

pub use self::local::Key;
use self::local::{Local, OVERHEAD};
use super::redis::{NoAnswer, RedisClient, script};

/// How many commands one request may have at Redis at a time.
pub const IN_FLIGHT: usize = 32;

/// The key of the `tenant`'s entry with this `name`. No other tenant has that key.
pub fn key_of(tenant: &Tenant, name: &[u8]) -> Key {
    let tenant = Sha256::digest(tenant.name());
    let entry = Sha256::new_with_prefix(tenant).chain_update(name).finalize();
    Key { owner: std::array::from_fn(|at| tenant[at]), entry: std::array::from_fn(|at| entry[at]) }
}

pub struct Store {
    /// What the store's keys in Redis start with.
    name: &'static str,
    life: Duration,
    most_bytes: usize,
    local: Mutex<Local>,
    redis: Option<RedisClient>,
}

impl Store {
    pub fn new(name: &'static str, life: Duration, mib: u32, redis: Option<RedisClient>) -> Self {
        let most_bytes = (mib as usize) << 20;
        Self { name, life, most_bytes, local: Mutex::new(Local::new(life, most_bytes)), redis }
    }

    fn local(&self) -> MutexGuard<'_, Local> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn script(&self, body: &str) -> Cmd {
        let keys = scripts::SUFFIXES.map(|suffix| format!("{{{}}}{suffix}", self.name));
        let mut command =
            script(&[scripts::COMMON, body].concat(), &keys.each_ref().map(|key| &**key));
        command.arg(OVERHEAD).arg(self.life.as_millis().max(1) as u64);
        command
    }

    /// Fails if only Redis could have the entry, and Redis gives no answer.
    pub async fn get(&self, key: Key) -> Result<Option<Vec<u8>>, NoAnswer> {
        self.find(key, scripts::GET).await
    }

    /// As [`Self::get`]. The entry then counts as new, for both expiry and eviction.
    pub async fn get_and_renew(&self, key: Key) -> Result<Option<Vec<u8>>, NoAnswer> {
        self.local().renew(key);
        self.find(key, scripts::GET_AND_RENEW).await
    }

    async fn find(&self, key: Key, script: &str) -> Result<Option<Vec<u8>>, NoAnswer> {
        let found = self.local().get(key).map(<[u8]>::to_vec);
        match &self.redis {
            Some(redis) if found.is_none() => {
                redis.ask(self.script(script).arg(key.to_hex())).await
            }
            _ => Ok(found),
        }
    }

    /// An entry that is larger than the whole store is not kept.
    pub async fn put(&self, key: Key, value: Vec<u8>) {
        if value.len() + OVERHEAD > self.most_bytes {
            return;
        }
        if let Some(redis) = &self.redis {
            let mut put = self.script(scripts::PUT);
            put.arg(key.to_hex()).arg(&value).arg(self.most_bytes);
            if redis.ask(&put).await == Ok(true) {
                return;
            }
        }
        self.local().put(key, value);
    }

    /// Whether any of the `keys` had an entry. Fails if Redis gives no answer, since Redis may have some.
    pub async fn remove(&self, keys: &[Key]) -> Result<bool, NoAnswer> {
        let was_shared = match &self.redis {
            Some(redis) => {
                let keys = Vec::from_iter(keys.iter().map(|key| key.to_hex()));
                redis.ask(self.script(scripts::REMOVE).arg(keys)).await?
            }
            None => false,
        };
        let mut local = self.local();
        Ok(keys.iter().fold(was_shared, |was_there, &key| local.remove(key) | was_there))
    }
}
