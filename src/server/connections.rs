//! Accepting connections and closing them gently.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::oneshot, task::JoinHandle};
use vllm_inferencer::{InferenceError, Result};

/// How long a connection may take over a request's headers, or sit idle between requests.
const HEADER_TIME_LIMIT: Duration = Duration::from_secs(30);

/// How long to wait after `accept` fails, as it does while file descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How long the last responses get to leave. Connections still open by then have sent no request.
const CLOSE_TIME_LIMIT: Duration = Duration::from_secs(2);

pub struct Listener(TcpListener);

/// The accept loop, running.
pub struct Connections {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Listener {
    pub async fn bind(host: &str, port: u16) -> Result<Self> {
        let name = host.trim_start_matches('[').trim_end_matches(']');
        TcpListener::bind((name, port)).await.map(Self).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse => "stop the program that uses it, or choose another --port",
                ErrorKind::PermissionDenied => "choose a --port above 1023",
                _ => "give --host an address of this machine",
            };
            InferenceError::HttpError(format!("cannot listen on {host}:{port} ({error}): {remedy}"))
        })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }

    pub fn serve(self, routes: Router) -> Connections {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let open = GracefulShutdown::new();
            tokio::select! {
                () = self.accept_all(&routes, &open) => {}
                _ = stopped => {}
            }
            drop(self);
            let _ = tokio::time::timeout(CLOSE_TIME_LIMIT, open.shutdown()).await;
        });
        Connections { stop, task }
    }

    async fn accept_all(&self, routes: &Router, open: &GracefulShutdown) {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME_LIMIT);
        let mut failing = false;
        loop {
            match self.0.accept().await {
                Ok((socket, _)) => {
                    failing = false;
                    let _ = socket.set_nodelay(true);
                    let service = TowerToHyperService::new(routes.clone());
                    tokio::spawn(open.watch(http.serve_connection(TokioIo::new(socket), service)));
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!(
                            "cannot accept connections for now ({error}): check ulimit -n"
                        );
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

impl Connections {
    /// Stops accepting, and waits for the responses under way to be written.
    pub async fn close(self) {
        let _ = self.stop.send(());
        let _ = self.task.await;
    }
}
