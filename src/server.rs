//! The HTTP Server's life: listen, load, serve, drain.

mod blocking;
mod context;
mod error;
mod http;
mod memory;
mod meter;
mod metrics;
mod middleware;
mod options;
mod pipeline;
mod redis;
mod reload;
mod response_cache;
mod response_store;
mod routes;
mod state;
mod store;
mod tenants;
mod traces;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use vllm_inferencer::{InferenceError, Result};

use self::blocking::BLOCKING_THREADS;
use self::http::connection::Host;
use self::http::listener::{self, Connections};
use self::http::tls::Tls;
pub use self::options::ServerOptions;
use self::state::AppState;
use self::tenants::auth::Auth;
use self::traces::Traces;
use crate::service::loading::{Hashing, Loaded, Provenance, load_all};
use crate::service::registry::ModelRegistry;
use crate::service::setup::Setup;

/// When the server fails, the answers that say so get this long to leave.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Serves until a signal arrives. See [`AppState::truncates`].
pub fn serve(mut setups: Vec<Setup>, truncates: bool, options: &ServerOptions) -> Result<()> {
    setups[0].name = options.served_model_name.clone().or(setups[0].name.take());
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let traces = Traces::from_environment();
    let outcome = runtime.block_on(run(setups, truncates, options, traces.clone()));
    runtime.shutdown_background();
    traces.iter().for_each(Traces::flush);
    outcome
}

async fn run(
    setups: Vec<Setup>,
    truncates: bool,
    options: &ServerOptions,
    traces: Option<Traces>,
) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut next_signal = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let state = Arc::new(AppState::new(&setups, truncates, options)?);
    let files = options.tls_cert.as_ref().zip(options.tls_key.as_ref());
    let rejected = state.metrics.tls_files_rejected.clone();
    let tls = files.map(|(certificate, key)| Tls::new(certificate, key, rejected)).transpose()?;
    let listener = listener::bind(&options.host, options.port).await?;
    let address = listener.local_addr()?;
    let (open, loopback) =
        (matches!(state.auth, Auth::Open(_)), address.ip().to_canonical().is_loopback());
    if open && !loopback && !options.no_auth {
        let message = format!(
            "anyone who can reach {address} could use the Model: require a key with --api-key \
             (INFERENCER_API_KEY) or --tenants, or admit everyone with --no-auth (INFERENCER_NO_AUTH=1)"
        );
        return Err(InferenceError::invalid("host", message));
    }
    tracing::info!("listening on {}://{address}", options.scheme());
    let routes = routes::router(&state, options, open && loopback, traces);
    let (patience, memory) = (options.client_timeout, Arc::clone(&state.memory));
    let host = Host { routes, tls, patience, memory, cut: 0.into() };
    let mut connections = Connections::accept(listener, host);

    let work = async {
        let loaded = load(setups, state.response_cache.is_some()).await?;
        if let Some(redis) = &state.redis {
            redis.tried().await;
        }
        state.models.set_ready(loaded);
        for Loaded { provenance, description, .. } in
            state.models.all().flat_map(|model| model.loaded())
        {
            let Provenance { revision, precision, system_fingerprint } = provenance;
            tracing::info!(revision, precision, system_fingerprint, "serving {description}");
        }
        Ok(failure(&state.models).await)
    };
    tokio::select! {
        Ok(error) | Err(error) = work => {
            let _ = tokio::time::timeout(LAST_WORDS, connections.close()).await;
            return Err(error);
        }
        () = next_signal() => {}
    }

    tracing::info!("draining: finishing accepted requests; a second signal exits at once");
    let drain = async {
        let earlier = connections.cut_answers();
        state.drain().await;
        connections.close().await;
        connections.cut_answers() - earlier
    };
    let cause = tokio::select! {
        biased;
        cut = drain => match cut {
            0 => return failure(&state.models).now_or_never().map_or(Ok(()), Err),
            _ => "--client-timeout cut off an answer that was not being read",
        },
        () = next_signal() => "a second signal arrived",
        () = tokio::time::sleep(options.drain_timeout) => "--drain-timeout ran out",
    };
    Err(InferenceError::HttpError(format!(
        "{cause} before all requests had finished and their answers were written"
    )))
}

/// Waits until the thread of a loaded Engine has died.
async fn failure(models: &ModelRegistry) -> InferenceError {
    let each = models.engines().map(|(_, engine)| engine.failure().boxed());
    futures::future::select_all(each.chain([std::future::pending().boxed()])).await.0
}

async fn load(setups: Vec<Setup>, has_cache: bool) -> Result<Vec<Loaded>> {
    let hashing = if has_cache { Hashing::SystemAndCache } else { Hashing::System };
    let (report, loaded) = oneshot::channel();
    let loader = std::thread::Builder::new().name("loader".into());
    loader.spawn(move || _ = report.send(load_all(&setups, hashing)))?;
    loaded
        .await
        .unwrap_or_else(|_| Err(InferenceError::ModelLoadingError("the loader crashed".into())))
}
