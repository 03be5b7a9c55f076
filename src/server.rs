//! The HTTP Server's life: listen, load, serve, drain.

mod access;
mod answers;
mod body;
mod call;
mod connections;
mod error;
mod generate;
mod health;
pub mod json;
mod meter;
mod metrics;
mod openai;
mod options;
mod origin;
mod quota;
mod routes;
mod run;
mod sampling;
mod state;
mod store;
mod stream;
mod tenants;
mod tokens;
mod visit;

use std::{sync::Arc, time::SystemTime};

use futures::FutureExt;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
};
use vllm_inferencer::{Engine, EngineOptions, InferenceError, ModelLoader, Result};

use self::{
    access::Access, answers::Answers, connections::Listener, openai::models::Names, state::State,
};
pub use self::{
    error::ApiError,
    generate::GenerateBody,
    options::{ServerOptions, seconds},
    sampling::{Given, Sampling},
    visit::REQUEST_LOG,
};

/// Threads that parse and encode Prompts. Few, because each may hold megabytes.
const ENCODING_THREADS: usize = 2;

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Serves until a signal asks it to stop.
pub fn serve(loader: ModelLoader, engine: EngineOptions, options: &ServerOptions) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(ENCODING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(run(loader, engine, options));
    runtime.shutdown_background();
    outcome
}

async fn run(loader: ModelLoader, engine: EngineOptions, options: &ServerOptions) -> Result<()> {
    let mut signals = Signals::listen()?;
    let names = Names::new(loader.name(), options.served_model_name.as_deref());
    metrics::name_model(&names.served);
    let state = Arc::new(State::new(names, options)?);
    let listener = Listener::bind(&options.host, options.port).await?;
    let address = listener.address()?;
    tracing::info!("listening on http://{address}");
    let (open, loopback) =
        (matches!(state.access, Access::Open(_)), address.ip().to_canonical().is_loopback());
    if open && !loopback {
        tracing::warn!(
            "anyone who can reach {address} may use the Model: set --api-key or --tenants"
        );
    }
    let routes = origin::guard(routes::router(&state), &options.cors_origin, open && loopback)
        .layer(axum::middleware::from_fn(visit::track));
    let connections = listener.serve(routes, options.client_timeout);

    let work = async {
        let (engine, description) = load(loader, engine, state.answers.clone()).await?;
        if let Some(store) = &state.store {
            store.tried().await;
        }
        state.set_ready(engine.clone());
        tracing::info!("serving {description}");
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
        () = drain => return state.engine().and_then(|engine| engine.failure().now_or_never()).map_or(Ok(()), Err),
        () = signals.next() => "a second signal arrived",
        () = tokio::time::sleep(options.drain_timeout) => "--drain-timeout ran out",
    };
    Err(InferenceError::HttpError(format!("{cause} before all requests had finished")))
}

async fn load(
    loader: ModelLoader,
    options: EngineOptions,
    answers: Option<Arc<Answers>>,
) -> Result<(Engine, String)> {
    let (report, loaded) = oneshot::channel();
    std::thread::Builder::new().name("loader".into()).spawn(move || {
        let _ = report.send(loader.load().and_then(|model| {
            if let Some(answers) = answers {
                answers.set_model(model.fingerprint()?);
            }
            let description = model.to_string();
            Ok((crate::start_engine(model, options)?, description))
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
