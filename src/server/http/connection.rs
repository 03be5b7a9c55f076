//! Serving one connection, with time-outs and a memory bound.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use futures::{FutureExt, StreamExt};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::io::{ReaderStream, StreamReader};
use vllm_inferencer::MemoryBudget;

use super::body;
use super::tls::{HANDSHAKE, TLS_BYTES, Tls};
use crate::server::error;

/// The most that hyper reads ahead, and so the limit on a request's line and headers.
const LARGEST_HEAD: usize = 64 << 10;

/// Smaller than hyper's initial read buffer, so that reading a body never grows that buffer.
const LARGEST_READ: usize = 4 << 10;

/// Memory of an idle connection: our read buffer, hyper's two initial buffers, and the task.
const IDLE_BYTES: usize = 24 << 10;

/// At shutdown, a connection that has sent no request yet gets this long to finish its handshake and headers.
const LAST_CALL: Duration = Duration::from_secs(2);

/// State that all connections share.
pub struct Host {
    pub routes: Router,
    pub tls: Option<Tls>,
    /// The longest wait for a handshake, for a request's headers, and for a client to read.
    pub patience: Duration,
    pub memory: Arc<MemoryBudget>,
    /// How many responses were cut off because the client stopped reading.
    pub cut: AtomicUsize,
}

/// A socket, with or without TLS.
trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

impl Host {
    /// The `socket` after any handshake, and the routes that answer there.
    async fn open(&self, socket: TcpStream) -> io::Result<(Box<dyn Transport>, Router)> {
        let (patience, mut first) = (self.patience, [0]);
        let _ = socket.set_nodelay(true);
        if self.tls.is_some() {
            socket.peek(&mut first).await?;
        }
        // The time limit lies below TLS, so that any bytes which the client reads are progress.
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(patience));
        let socket = Box::pin(socket);
        Ok(match (&self.tls, first) {
            (None, _) => (Box::new(socket), self.routes.clone()),
            (Some(tls), [HANDSHAKE]) => (Box::new(tls.accept(socket).await?), self.routes.clone()),
            (Some(_), _) => {
                let refuse = move |body| body::refuse(body, patience, error::not_https());
                (Box::new(socket), Router::new().fallback(refuse))
            }
        })
    }

    /// Serves `socket`, or closes it if the memory budget is spent. Once `closing` changes, finishes the
    /// current response and closes the connection.
    pub async fn serve(self: Arc<Self>, socket: TcpStream, mut closing: watch::Receiver<()>) {
        let memory = self.memory.hold(None);
        let idle_bytes = IDLE_BYTES + if self.tls.is_some() { TLS_BYTES } else { 0 };
        if memory.grow(idle_bytes).is_err() {
            return;
        }
        let mut shutdown = closing.clone();
        let last_call = async {
            let _ = shutdown.changed().await;
            tokio::time::sleep(LAST_CALL).await;
        };
        let mut last_call = pin!(last_call);
        let (transport, routes) = tokio::select! {
            // Boxed, so that an open connection does not keep the handshake's memory.
            opened = Box::pin(tokio::time::timeout(self.patience, self.open(socket))) => match opened {
                Ok(Ok(opened)) => opened,
                _ => return,
            },
            () = &mut last_call => return,
        };
        let (head_bytes, has_request, is_handling) =
            (AtomicUsize::new(0), AtomicBool::new(false), AtomicBool::new(false));
        // Only headers are charged here, since a body is charged to its tenant. They count twice, because
        // hyper's buffer doubles as it fills and never shrinks.
        let count = |piece: Bytes| {
            if !is_handling.load(Relaxed) {
                let earlier = head_bytes.fetch_add(piece.len(), Relaxed);
                memory
                    .resize(|held| held.max(idle_bytes + 2 * earlier))
                    .map_err(io::Error::other)?;
            }
            Ok(piece)
        };
        let routes = TowerToHyperService::new(routes);
        let service = service_fn(|request| {
            head_bytes.store(0, Relaxed);
            has_request.store(true, Relaxed);
            is_handling.store(true, Relaxed);
            routes.call(request).inspect(|_| is_handling.store(false, Relaxed))
        });
        let (reader, writer) = tokio::io::split(transport);
        let reader = StreamReader::new(
            ReaderStream::with_capacity(reader, LARGEST_READ).map(|piece| piece.and_then(count)),
        );
        let mut http = http1::Builder::new();
        // With `writev`, hyper does not copy a response, so its bytes stay charged until they are written.
        http.timer(TokioTimer::new())
            .header_read_timeout(self.patience)
            .max_buf_size(LARGEST_HEAD)
            .writev(true);
        let mut served =
            pin!(http.serve_connection(TokioIo::new(tokio::io::join(reader, writer)), service));

        let mut is_closing = false;
        let outcome = loop {
            tokio::select! {
                outcome = &mut served => break outcome,
                _ = closing.changed(), if !is_closing => {
                    served.as_mut().graceful_shutdown();
                    is_closing = true;
                }
                () = &mut last_call, if !has_request.load(Relaxed) => {
                    if !has_request.load(Relaxed) {
                        return;
                    }
                }
            }
        };
        let cause =
            outcome.as_ref().err().and_then(|error| error.source()?.downcast_ref::<io::Error>());
        if cause.is_some_and(|cause| cause.kind() == ErrorKind::TimedOut) {
            self.cut.fetch_add(1, Relaxed);
        }
    }
}
