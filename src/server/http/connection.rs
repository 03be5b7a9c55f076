//! One connection's life, within the bounds on time and memory.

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

/// Less than hyper's first buffer, so that no body makes that grow.
const LARGEST_READ: usize = 4 << 10;

/// Our buffer, hyper's first two, and the task.
const IDLE_BYTES: usize = 24 << 10;

/// When the server closes, a new connection gets this long to finish its headers.
const LAST_CALL: Duration = Duration::from_secs(2);

/// What the connections share.
pub struct Host {
    pub routes: Router,
    pub patience: Duration,
    pub memory: Arc<MemoryBudget>,
    /// Answers whose clients stopped reading.
    pub cut: AtomicUsize,
}

impl Host {
    /// Closes it if there is no memory for it, and once `closing` has changed and its answer is written.
    pub async fn serve(self: Arc<Self>, mut socket: TcpStream, mut closing: watch::Receiver<()>) {
        let memory = self.memory.hold(None);
        if memory.grow(IDLE_BYTES).is_err() {
            return;
        }
        let (head_bytes, has_request, is_handling) =
            (AtomicUsize::new(0), AtomicBool::new(false), AtomicBool::new(false));
        // A body counts as its tenant's. For a head, hyper's buffer doubles as it fills, and stays that large.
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
        // With `writev`, an answer is not copied, and so it counts until it is written.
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
        self.cut.fetch_add(
            cause.is_some_and(|cause| cause.kind() == ErrorKind::TimedOut).into(),
            Relaxed,
        );
    }
}
