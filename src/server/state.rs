//! What the routes share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::watch;
use vllm_inferencer::{InferenceError, MemoryBudget, Result, Turns};

use super::blocking::ENCODING_THREADS;
use super::error;
use super::memory::client_budget;
use super::metrics::Metrics;
use super::options::ServerOptions;
use super::redis::RedisClient;
use super::response_store::ResponseStore;
use super::store::Store;
use super::tenants::auth::Auth;
use super::tenants::quota::Quotas;
use crate::api::clock::now;
use crate::api::error::ApiError;
use crate::service::registry::ModelRegistry;
use crate::service::setup::Setup;

pub type Shared = axum::extract::State<Arc<AppState>>;

pub struct AppState {
    pub models: ModelRegistry,
    /// When the server started, in seconds since 1970.
    pub started: u64,
    pub metrics: Arc<Metrics>,
    pub client_timeout: Duration,
    pub queue_timeout: Option<Duration>,
    /// Whether texts that are too long for an encoder are cut, unless their request says otherwise.
    pub truncates: bool,
    pub auth: Auth,
    /// See [`Auth::for_metrics`].
    pub metrics_auth: Option<Auth>,
    pub quotas: Arc<Quotas>,
    pub response_cache: Option<Store>,
    pub response_store: ResponseStore,
    pub redis: Option<RedisClient>,
    /// Turns at parsing and encoding.
    pub encoding: Arc<Turns>,
    pub memory: Arc<MemoryBudget>,
    draining: AtomicBool,
    /// Carries nothing. Each receiver is an accepted request.
    accepted: watch::Sender<()>,
}

/// Keeps the server from exiting until this guard is dropped.
pub type Accepted = watch::Receiver<()>;

impl AppState {
    pub fn new(setups: &[Setup], truncates: bool, options: &ServerOptions) -> Result<Self> {
        let models = ModelRegistry::new(setups)?;
        let metrics = Metrics::new(&Vec::from_iter(models.all().map(|model| &*model.name)));
        let metrics =
            Arc::new(metrics.map_err(|error| InferenceError::HttpError(error.to_string()))?);
        let auth = Auth::new(options, &metrics)?;
        let open = |url| RedisClient::open(url, metrics.redis_down.clone());
        let redis = options.redis_url.as_deref().map(open).transpose()?;
        let cache = |life| Store::new("cache", life, options.response_cache_mb, redis.clone());
        Ok(Self {
            models,
            started: now(),
            memory: client_budget(options.client_memory_mb as usize, metrics.client_memory.clone()),
            metrics,
            queue_timeout: setups[0].options.queue_timeout,
            client_timeout: options.client_timeout,
            truncates,
            auth,
            metrics_auth: Auth::for_metrics(options)?,
            quotas: Arc::new(Quotas::new(redis.clone())),
            response_cache: options.response_cache_ttl.map(cache),
            response_store: ResponseStore::new(options, redis.clone()),
            redis,
            encoding: Turns::new(ENCODING_THREADS),
            draining: AtomicBool::new(false),
            accepted: watch::Sender::new(()),
        })
    }

    /// Fails with the status for `/health` while the server takes no new requests.
    pub fn readiness(&self) -> Result<(), &'static str> {
        match self.draining.load(SeqCst) {
            true => Err("draining"),
            false if self.models.all().any(|model| model.loaded().is_err()) => Err("loading"),
            false => Ok(()),
        }
    }

    pub fn accept(&self) -> Result<Accepted, ApiError> {
        // Counted before the check, so that `drain` cannot miss it.
        let accepted = self.accepted.subscribe();
        self.readiness().map(|()| accepted).map_err(error::not_ready)
    }

    /// Turns new requests away and waits for the accepted ones.
    pub async fn drain(&self) {
        self.draining.store(true, SeqCst);
        self.accepted.closed().await;
    }
}
