//! What the routes share: the Engine once it is loaded, keys, quotas, and the count of accepted requests.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::sync::watch;
use vllm_inferencer::{Engine, Result};

use super::{
    ServerOptions, access::Access, answers::Answers, error::ApiError, openai::models::Names,
    quota::Quotas, store::Store,
};

pub type Shared = axum::extract::State<Arc<State>>;

pub struct State {
    pub names: Names,
    pub client_timeout: Duration,
    pub access: Access,
    pub quotas: Quotas,
    pub answers: Option<Arc<Answers>>,
    pub store: Option<Store>,
    engine: OnceLock<Engine>,
    draining: AtomicBool,
    /// Carries nothing. Each receiver is an accepted request.
    accepted: watch::Sender<()>,
}

/// Keeps the server from exiting while it lives.
pub struct Accepted {
    _token: watch::Receiver<()>,
}

impl State {
    pub fn new(names: Names, options: &ServerOptions) -> Result<Self> {
        let access = Access::new(options.api_key.as_deref(), options.tenants.as_deref())?;
        let store = options.redis_url.as_deref().map(Store::open).transpose()?;
        let bytes = (options.response_cache_mb as usize) << 20;
        Ok(Self {
            names,
            client_timeout: options.client_timeout,
            access,
            quotas: Quotas::new(store.clone()),
            answers: options
                .response_cache_ttl
                .map(|life| Answers::new(life, bytes, store.clone())),
            store,
            engine: OnceLock::new(),
            draining: AtomicBool::new(false),
            accepted: watch::Sender::new(()),
        })
    }

    pub fn set_ready(&self, engine: Engine) {
        self.engine.get_or_init(|| engine);
    }

    pub fn engine(&self) -> Option<&Engine> {
        self.engine.get()
    }

    /// The Engine if new requests are welcome, otherwise the status that `/health` gives.
    pub fn readiness(&self) -> Result<&Engine, &'static str> {
        if self.draining.load(SeqCst) { Err("draining") } else { self.engine().ok_or("loading") }
    }

    pub fn ready(&self) -> Result<&Engine, ApiError> {
        self.readiness().map_err(ApiError::not_ready)
    }

    pub fn accept(&self) -> Result<(Engine, Accepted), ApiError> {
        // Counted before the check, so that `drain` cannot miss it.
        let accepted = Accepted { _token: self.accepted.subscribe() };
        Ok((self.ready()?.clone(), accepted))
    }

    /// Turns new requests away and waits for the accepted ones.
    pub async fn drain(&self) {
        self.draining.store(true, SeqCst);
        self.accepted.closed().await;
    }
}
