//! The HTTP Server's life: listen, load, serve, drain.

mod blocking;
mod clock;
mod error;
mod http;
mod meter;
mod metrics;
mod middleware;
mod options;
mod pipeline;
mod redis;
mod registry;
mod response_cache;
mod routes;
mod state;
mod tenants;

use std::sync::Arc;

use futures::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use vllm_inferencer::{InferenceError, Result};

use self::blocking::ENCODING_THREADS;
use self::http::connections::Listener;
pub use self::options::ServerOptions;
use self::registry::{Loaded, ModelRegistry, Provenance};
use self::state::AppState;
use self::tenants::auth::Auth;
use crate::setup::Setup;

/// Serves until a signal asks it to stop.
pub fn serve(setup: Setup, options: &ServerOptions) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(ENCODING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(run(setup, options));
    runtime.shutdown_background();
    outcome
}

async fn run(setup: Setup, options: &ServerOptions) -> Result<()> {
    let mut signals = Signals::listen()?;
    let models = ModelRegistry::new(setup.loader.name(), options.served_model_name.as_deref());
    let state = Arc::new(AppState::new(models, options)?);
    let model = state.models.first();
    let listener = Listener::bind(&options.host, options.port).await?;
    let address = listener.address()?;
    tracing::info!("listening on http://{address}");
    let (open, loopback) =
        (matches!(state.auth, Auth::Open(_)), address.ip().to_canonical().is_loopback());
    if open && !loopback {
        tracing::warn!(
            "anyone who can reach {address} may use the Model: set --api-key or --tenants"
        );
    }
    let routes = routes::router(&state, &options.cors_origin, open && loopback);
    let connections = listener.serve(routes, options.client_timeout);

    let work = async {
        let (loaded, description) = load(setup, state.response_cache.is_some()).await?;
        if let Some(redis) = &state.redis {
            redis.tried().await;
        }
        let (engine, Provenance { revision, precision, system_fingerprint }) =
            (loaded.engine.clone(), loaded.provenance.clone());
        model.set_ready(loaded);
        tracing::info!(revision, precision, system_fingerprint, "serving {description}");
        Ok(engine.failure().await)
    };
    tokio::select! {
        Ok(error) | Err(error) = work => {
            connections.close().await;
            return Err(error);
        }
        () = signals.next() => {}
    }

    tracing::info!("draining: finishing accepted requests; a second signal exits at once");
    let drain = async {
        state.drain().await;
        connections.close().await;
    };
    let cause = tokio::select! {
        biased;
        () = drain => return model.engine().ok().and_then(|engine| engine.failure().now_or_never()).map_or(Ok(()), Err),
        () = signals.next() => "a second signal arrived",
        () = tokio::time::sleep(options.drain_timeout) => "--drain-timeout ran out",
    };
    Err(InferenceError::HttpError(format!("{cause} before all requests had finished")))
}

async fn load(setup: Setup, has_cache: bool) -> Result<(Loaded, String)> {
    let (report, loaded) = oneshot::channel();
    std::thread::Builder::new().name("loader".into()).spawn(move || {
        let _ = report.send(setup.loader.load().and_then(|model| {
            let cache_fingerprint = has_cache.then(|| model.fingerprint()).transpose()?;
            let (provenance, description) = (Provenance::of(&model)?, model.to_string());
            Ok((
                Loaded { engine: setup.start_engine(model)?, provenance, cache_fingerprint },
                description,
            ))
        }));
    })?;
    loaded
        .await
        .unwrap_or_else(|_| Err(InferenceError::ModelLoadingError("the loader crashed".into())))
}

/// Ctrl-C and SIGTERM.
struct Signals(Signal, Signal);

impl Signals {
    fn listen() -> Result<Self> {
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
