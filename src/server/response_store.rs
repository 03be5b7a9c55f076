//! The response store: what `/v1/responses` keeps for later requests of the same tenant.

use axum::http::StatusCode;
use futures::{StreamExt, stream};
use vllm_inferencer::{InferenceError, MemoryHold, Tenant};

use super::options::ServerOptions;
use super::redis::{NoAnswer, RedisClient};
use super::store::{IN_FLIGHT, Key, Store, key_of};
use crate::api::error::ApiError;
use crate::api::stored::Entry;

/// The most entries that one request refers to.
const MOST_REFERENCES: usize = 4096;

/// The most bytes that one request's references add to its conversation.
const LARGEST_HISTORY: usize = 4 << 20;

/// `None` if the server keeps no responses.
pub struct ResponseStore(Option<Store>);

/// Items are small, and some clients need every item of a conversation at every turn. So items have a share of their
/// own, which loses entries only when it is the store's largest.
fn key(tenant: &Tenant, entry: &Entry) -> Key {
    let key = key_of(tenant, entry.name().as_bytes());
    if matches!(entry, Entry::Item(_)) { key.in_second_share() } else { key }
}

/// Not a 404, since the entry may be there when Redis is back.
fn unreachable(_: NoAnswer) -> ApiError {
    let message = "stored responses are in Redis, which is down or slow: try again shortly";
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", message)
}

impl ResponseStore {
    pub fn new(options: &ServerOptions, redis: Option<RedisClient>) -> Self {
        let (life, mib) = (options.response_store_ttl, options.response_store_mb);
        Self((mib > 0).then(|| Store::new("responses", life, mib, redis)))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub async fn put(&self, tenant: &Tenant, entries: Vec<(Entry, Vec<u8>)>) {
        let Some(store) = &self.0 else { return };
        let put = |(entry, value)| store.put(key(tenant, &entry), value);
        stream::iter(entries).for_each_concurrent(IN_FLIGHT, put).await;
    }

    /// An item is renewed, so that a conversation keeps its first items for as long as it goes on.
    pub async fn get(&self, tenant: &Tenant, entry: Entry) -> Result<Vec<u8>, ApiError> {
        let Some(store) = &self.0 else { return Err(entry.not_found()) };
        let found = match entry {
            Entry::Item(_) => store.get_and_renew(key(tenant, &entry)).await,
            _ => store.get(key(tenant, &entry)).await,
        };
        found.map_err(unreachable)?.ok_or_else(|| entry.not_found())
    }

    /// The entries that a request refers to, which are charged to its `memory`.
    pub async fn get_all(
        &self,
        tenant: &Tenant,
        entries: Vec<Entry>,
        memory: &MemoryHold,
    ) -> Result<Vec<Vec<u8>>, ApiError> {
        let too_long = |problem| {
            let message = format!(
                "input and previous_response_id refer to {problem}: shorten the conversation"
            );
            ApiError::from(InferenceError::refused(
                Some("input"),
                "context_length_exceeded",
                message,
            ))
        };
        if entries.len() > MOST_REFERENCES {
            return Err(too_long(format!("over {MOST_REFERENCES} stored items")));
        }
        let mut fetched =
            stream::iter(entries).map(|entry| self.get(tenant, entry)).buffered(IN_FLIGHT);
        let (mut values, mut bytes) = (Vec::new(), 0);
        while let Some(value) = fetched.next().await.transpose()? {
            bytes += value.len();
            if bytes > LARGEST_HISTORY {
                return Err(too_long(format!(
                    "over {} MiB of stored items",
                    LARGEST_HISTORY >> 20
                )));
            }
            memory.grow(value.len())?;
            values.push(value);
        }
        Ok(values)
    }

    /// Removes the response with this `id`, its conversation and its items.
    pub async fn remove(&self, tenant: &Tenant, id: &str) -> Result<(), ApiError> {
        let keys = Vec::from_iter(Entry::all_of(id).iter().map(|entry| key(tenant, entry)));
        match &self.0 {
            Some(store) if store.remove(&keys).await.map_err(unreachable)? => Ok(()),
            _ => Err(Entry::Response(id.into()).not_found()),
        }
    }
}
