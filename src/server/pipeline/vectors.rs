//! A request's vectors or scores, each from the Encoder or from the response cache.

use std::sync::Arc;

use futures::{StreamExt, stream};
use vllm_inferencer::{EncodeRequest, PreparedTexts};

use super::admission::AdmittedRequest;
use crate::api::error::ApiError;
use crate::api::openai::embeddings::to_bytes;
use crate::server::meter::Meter;
use crate::server::registry::ServedModel;
use crate::server::response_cache::{Key, ResponseCache};

/// One request's questions to Redis at a time.
const IN_FLIGHT: usize = 32;

/// What a text takes beside its vector and its Tokens, each with its segment.
const TEXT_BYTES: usize = 192;

/// A number of a vector, and its text in the answer.
const NUMBER_BYTES: usize = 4 + 14;

pub struct Vectors {
    pub each: Vec<Vec<f32>>,
    pub tokens: usize,
}

fn from_bytes(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

impl Vectors {
    /// Validates what is `asked`, reserves the tenant's Tokens, and computes the texts that are not cached.
    pub async fn of(
        request: &mut AdmittedRequest,
        model: &ServedModel,
        asked: EncodeRequest,
    ) -> Result<Self, ApiError> {
        let (tenant, arrived) = (request.quota.tenant().clone(), request.log.arrived);
        let (engine, fingerprint) =
            (model.encoder()?.for_tenant(&tenant), model.loaded()?.cache_fingerprint);
        let vector_bytes = NUMBER_BYTES * engine.dimensions();
        let validate = move || {
            let prepared = engine.prepare(&asked)?.arrived_at(arrived);
            let key = |text| Some(ResponseCache::vector_key(&fingerprint?, text, tenant.name()));
            let keys: Vec<Key> = prepared.fingerprints().map_while(key).collect();
            Ok((prepared, keys))
        };
        let (mut prepared, keys) = request.encode(validate).await?;
        let AdmittedRequest { state, quota, log, memory, .. } = &*request;
        let meter = Arc::new(Meter::new(Arc::clone(&model.metrics), quota.tenant().name()));
        let tokens = prepared.lengths().sum();
        memory
            .grow(prepared.lengths().map(|tokens| TEXT_BYTES + 5 * tokens + vector_bytes).sum())?;
        quota.reserve(tokens as u64, &meter).await?;
        let _ = log.meter.set(Arc::clone(&meter));

        let mut missed = Vec::new();
        if let Some(cache) = &state.response_cache {
            missed = look_up(cache, &keys, &mut prepared, &meter).await;
            model.metrics.count_lookup(
                log.cache.get_or_init(|| if missed.is_empty() { "hit" } else { "miss" }),
            );
        }
        let each = prepared.on_progress(move |tokens| meter.add([tokens, 0])).start().await?;
        if let Some(cache) = &state.response_cache {
            let put = |index: usize| cache.put(keys[index], to_bytes(&each[index]));
            stream::iter(missed).for_each_concurrent(IN_FLIGHT, put).await;
        }
        quota.settle(None).await;
        Ok(Self { each, tokens })
    }
}

/// Supplies and bills the texts that the `cache` has, and returns the indices of the others.
async fn look_up(
    cache: &ResponseCache,
    keys: &[Key],
    prepared: &mut PreparedTexts,
    meter: &Meter,
) -> Vec<usize> {
    let found = stream::iter(keys.iter().copied()).map(|key| cache.get(key)).buffered(IN_FLIGHT);
    let (found, lengths): (Vec<_>, Vec<_>) = (found.collect().await, prepared.lengths().collect());
    let mut missed = Vec::new();
    for (index, bytes) in found.into_iter().enumerate() {
        match bytes {
            Some(bytes) => {
                prepared.supply(index, from_bytes(&bytes));
                meter.add([lengths[index], 0]);
            }
            None => missed.push(index),
        }
    }
    missed
}
