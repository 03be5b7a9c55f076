//! A request's vectors or scores, each from the Encoder or from the response cache.

use futures::{StreamExt, stream};
use vllm_inferencer::EncodeRequest;

use super::admission::AdmittedRequest;
use crate::api::dialect::Usage;
use crate::api::error::ApiError;
use crate::api::openai::embeddings::to_bytes;
use crate::server::memory::Cost;
use crate::server::response_cache::cache_key;
use crate::server::store::{IN_FLIGHT, Key};
use crate::service::registry::ServedModel;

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
        let engine = model.encoder()?.for_tenant(request.tenant());
        let (dimensions, arrived) = (engine.dimensions(), request.context.arrived);
        let (tenant, fingerprint) = (request.tenant().clone(), model.loaded()?.cache_fingerprint);
        let work = move || {
            let prepared = engine.prepare(&asked)?.arrived_at(arrived);
            let key = |text| Some(cache_key(&tenant, fingerprint?, text));
            let keys: Vec<Key> = prepared.fingerprints().map_while(key).collect();
            Ok((prepared, keys))
        };
        let (mut prepared, keys) = request.encode(work).await?;
        request.charge(Cost::Texts { prepared: &prepared, dimensions })?;
        let lengths = Vec::from_iter(prepared.lengths());
        let tokens = lengths.iter().sum();
        let meter = request.reserve(tokens).await?;
        let bill = move |input| meter.add(Usage { input, output: 0 });

        let (cache, mut missed) = (request.state.response_cache.as_ref(), Vec::new());
        if let Some(cache) = cache {
            let found = stream::iter(keys.clone()).map(|key| cache.get(key)).buffered(IN_FLIGHT);
            for (index, bytes) in found.collect::<Vec<_>>().await.into_iter().enumerate() {
                match bytes.ok().flatten() {
                    Some(bytes) => {
                        prepared.supply(index, from_bytes(&bytes));
                        bill(lengths[index]);
                    }
                    None => missed.push(index),
                }
            }
            request.note_lookup(missed.is_empty());
        }
        let each = prepared.on_progress(bill).start().await?;
        if let Some(cache) = cache {
            let put = |index: usize| cache.put(keys[index], to_bytes(&each[index]));
            stream::iter(missed).for_each_concurrent(IN_FLIGHT, put).await;
        }
        Ok(Self { each, tokens })
    }
}
