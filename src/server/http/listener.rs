//! The accept loop, and graceful shutdown of its connections.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use vllm_inferencer::{InferenceError, Result};

use super::connection::Host;

/// Connections that the kernel holds until they are accepted. Further clients stall for a second.
const BACKLOG: u32 = 4096;

/// How long to wait after `accept` fails, as it does while file descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A handle to the running accept loop.
pub struct Connections {
    task: JoinHandle<()>,
    host: Arc<Host>,
    /// Each open connection holds a receiver. Sending a value tells all connections to close.
    open: watch::Sender<()>,
}

pub async fn bind(host: &str, port: u16) -> Result<TcpListener> {
    let name = host.trim_start_matches('[').trim_end_matches(']');
    listen(name, port).await.map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::AddrInUse => "stop the program that uses it, or choose another --port",
            ErrorKind::PermissionDenied => "choose a --port above 1023",
            _ => "give --host an address of this machine",
        };
        InferenceError::HttpError(format!("cannot listen on {host}:{port} ({error}): {remedy}"))
    })
}

async fn accept_all(listener: TcpListener, host: Arc<Host>, open: watch::Sender<()>) {
    let mut failing = false;
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                failing = false;
                tokio::spawn(Arc::clone(&host).serve(socket, open.subscribe()));
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("cannot accept connections for now ({error}): check ulimit -n");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Listens on the first of the host's addresses that can be bound.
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
    pub fn accept(listener: TcpListener, host: Host) -> Self {
        let (host, open) = (Arc::new(host), watch::Sender::new(()));
        let task = tokio::spawn(accept_all(listener, Arc::clone(&host), open.clone()));
        Self { task, host, open }
    }

    /// How many answers have been cut off so far, because their clients did not read them.
    pub fn cut_answers(&self) -> usize {
        self.host.cut.load(Relaxed)
    }

    /// Stops accepting, and waits for the responses under way to be written.
    pub async fn close(&mut self) {
        self.task.abort();
        let _ = (&mut self.task).await;
        self.open.send_replace(());
        self.open.closed().await;
    }
}
