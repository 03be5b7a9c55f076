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
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::io::{ReaderStream, StreamReader};
use vllm_inferencer::MemoryBudget;

/// The most that hyper reads ahead, and so the limit on a request's line and headers.
const LARGEST_HEAD: usize = 64 << 10;

/// Smaller than hyper's initial read buffer, so that reading a body never grows that buffer.
const LARGEST_READ: usize = 4 << 10;

/// Memory of an idle connection: our read buffer, hyper's two initial buffers, and the task.
const IDLE_BYTES: usize = 24 << 10;

/// At shutdown, a connection that has sent no request yet gets this long to finish its headers.
const LAST_CALL: Duration = Duration::from_secs(2);

/// State that all connections share.
pub struct Host {
    pub routes: Router,
    /// The longest wait for a request's headers, and for a client to read.
    pub patience: Duration,
    pub memory: Arc<MemoryBudget>,
    /// How many responses were cut off because the client stopped reading.
    pub cut: AtomicUsize,
}

impl Host {
    /// Serves `socket`, or closes it if the memory budget is spent. Once `closing` changes, finishes the
    /// current response and closes the connection.
    pub async fn serve(self: Arc<Self>, mut socket: TcpStream, mut closing: watch::Receiver<()>) {
        let memory = self.memory.hold(None);
        if memory.grow(IDLE_BYTES).is_err() {
            return;
        }
        let (head_bytes, has_request, is_handling) =
            (AtomicUsize::new(0), AtomicBool::new(false), AtomicBool::new(false));
        // Only headers are charged here, since a body is charged to its tenant. They count twice, because
        // hyper's buffer doubles as it fills and never shrinks.
        let count = |piece: Bytes| {
            if !is_handling.load(Relaxed) {
                let earlier = head_bytes.fetch_add(piece.len(), Relaxed);
                memory
                    .resize(|held| held.max(IDLE_BYTES + 2 * earlier))
                    .map_err(io::Error::other)?;
            }
            Ok(piece)
        };
        let routes = TowerToHyperService::new(self.routes.clone());
        let service = service_fn(|request| {
            head_bytes.store(0, Relaxed);
            has_request.store(true, Relaxed);
            is_handling.store(true, Relaxed);
            routes.call(request).inspect(|_| is_handling.store(false, Relaxed))
        });
        let _ = socket.set_nodelay(true);
        let (reader, writer) = socket.split();
        let reader = StreamReader::new(
            ReaderStream::with_capacity(reader, LARGEST_READ).map(|piece| piece.and_then(count)),
        );
        let mut writer = TimeoutWriter::new(writer);
        writer.set_timeout(Some(self.patience));
        let mut http = http1::Builder::new();
        // With `writev`, hyper does not copy a response, so its bytes stay charged until they are written.
        http.timer(TokioTimer::new())
            .header_read_timeout(self.patience)
            .max_buf_size(LARGEST_HEAD)
            .writev(true);
        let mut served = pin!(
            http.serve_connection(TokioIo::new(tokio::io::join(reader, Box::pin(writer))), service)
        );

        let mut is_closing = false;
        let outcome = loop {
            tokio::select! {
                outcome = &mut served => break outcome,
                _ = closing.changed(), if !is_closing => {
                    served.as_mut().graceful_shutdown();
                    is_closing = true;
                }
                () = async { tokio::time::sleep(LAST_CALL).await }, if is_closing && !has_request.load(Relaxed) => {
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
