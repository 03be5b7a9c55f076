//! Accepting connections and closing them gently.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_io_timeout::TimeoutStream;
use vllm_inferencer::{InferenceError, Result};

/// Connections that the kernel holds until they are accepted. Beyond it, clients stall for a second.
const BACKLOG: u32 = 4096;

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
        listen(name, port).await.map(Self).map_err(|error| {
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

    /// `patience` bounds the wait for a request's headers, and for a client to read.
    pub fn serve(self, routes: Router, patience: Duration) -> Connections {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let open = GracefulShutdown::new();
            tokio::select! {
                () = self.accept_all(&routes, &open, patience) => {}
                _ = stopped => {}
            }
            drop(self);
            let _ = tokio::time::timeout(CLOSE_TIME_LIMIT, open.shutdown()).await;
        });
        Connections { stop, task }
    }

    async fn accept_all(&self, routes: &Router, open: &GracefulShutdown, patience: Duration) {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(patience);
        let mut failing = false;
        loop {
            match self.0.accept().await {
                Ok((socket, _)) => {
                    failing = false;
                    let _ = socket.set_nodelay(true);
                    let mut socket = TimeoutStream::new(socket);
                    socket.set_write_timeout(Some(patience));
                    let socket = Box::pin(socket);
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

/// Listens on the first of the host's addresses that allows it.
async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let on = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let none = Err(ErrorKind::AddrNotAvailable.into());
    lookup_host((host, port)).await?.fold(none, |earlier, address| earlier.or_else(|_| on(address)))
}

impl Connections {
    /// Stops accepting, and waits for the responses under way to be written.
    pub async fn close(self) {
        let _ = self.stop.send(());
        let _ = self.task.await;
    }
}
