//! The HTTP Server's life: listen, load, serve, drain.

mod body;
mod call;
mod connections;
mod error;
mod generate;
mod health;
pub mod json;
mod openai;
mod origin;
mod routes;
mod sampling;
mod state;
mod stream;
mod tokens;

use std::{sync::Arc, time::Duration};

use axum::http::HeaderValue;
use clap::builder::NonEmptyStringValueParser;
use futures::FutureExt;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
};
use vllm_inferencer::{Engine, EngineOptions, InferenceError, ModelLoader, Result};

use self::{connections::Listener, openai::models::Names, state::State};
pub use self::{
    error::ApiError,
    generate::GenerateBody,
    sampling::{Given, Sampling},
};

/// Threads that parse and encode Prompts. Few, because each may hold megabytes.
const ENCODING_THREADS: usize = 2;

#[derive(clap::Args)]
pub struct ServerOptions {
    /// The address to listen on
    #[arg(long, env = "INFERENCER_HOST", default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 picks a free one
    #[arg(long, env = "INFERENCER_PORT", default_value_t = 3000)]
    port: u16,

    /// The Model's name on the OpenAI routes [default: its id or folder]
    #[arg(long, env = "INFERENCER_SERVED_MODEL_NAME", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Option<String>,

    /// Origins that browsers may call from, such as https://example.com, or * for any
    #[arg(long, env = "INFERENCER_CORS_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    #[arg(value_parser = origin::parse)]
    cors_origin: Vec<HeaderValue>,

    /// How long accepted requests get to finish after SIGTERM or Ctrl-C
    #[arg(long, env = "INFERENCER_DRAIN_TIMEOUT", value_name = "SECONDS", default_value = "60")]
    #[arg(value_parser = seconds)]
    drain_timeout: Duration,

    /// How long a client may take over its headers, over its body, or without reading
    #[arg(long, env = "INFERENCER_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "30")]
    #[arg(value_parser = seconds)]
    client_timeout: Duration,
}

/// Parses a time limit.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to 86400")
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
    let listener = Listener::bind(&options.host, options.port).await?;
    let address = listener.address()?;
    tracing::info!("listening on http://{address}");
    let names = Names::new(loader.name(), options.served_model_name.as_deref());
    let state = Arc::new(State::new(names, options.client_timeout));
    let routes = origin::guard(routes::router(&state), &options.cors_origin, address);
    let connections = listener.serve(routes, options.client_timeout);

    let work = async {
        let (engine, description) = load(loader, engine).await?;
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

async fn load(loader: ModelLoader, options: EngineOptions) -> Result<(Engine, String)> {
    let (report, loaded) = oneshot::channel();
    std::thread::Builder::new().name("loader".into()).spawn(move || {
        let _ = report.send(loader.load().and_then(|model| {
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
