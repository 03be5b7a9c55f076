//! A writer for stderr that never blocks a server.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

/// The queue's capacity, in lines. Further lines are dropped.
const MOST_WAITING: usize = 4096;

/// How long a flush waits for the queued lines to be written.
const LAST_WAIT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
static UNWRITTEN: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Each write must be one whole line.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else {
            return io::stderr().write_all(line).map(|()| line.len());
        };
        UNWRITTEN.fetch_add(1, Relaxed);
        if let Err(TrySendError::Full(_)) = queue.try_send(line.into()) {
            UNWRITTEN.fetch_sub(1, Relaxed);
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    /// Waits for the queue to empty, but gives up after [`LAST_WAIT`].
    fn flush(&mut self) -> io::Result<()> {
        let start = Instant::now();
        while UNWRITTEN.load(Relaxed) > 0 && start.elapsed() < LAST_WAIT {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

/// Hands all later writes to a background thread. tracing-appender's thread would hang at exit on a full pipe.
pub fn stop_waiting() -> io::Result<()> {
    let (queue, lines) = mpsc::sync_channel(MOST_WAITING);
    thread::Builder::new().name("log".into()).spawn(move || write_all(&lines))?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

fn write_all(lines: &Receiver<Vec<u8>>) {
    let mut told = 0;
    for line in lines {
        let _ = io::stderr().write_all(&line);
        let dropped = dropped_lines();
        if dropped > told && UNWRITTEN.load(Relaxed) == 1 {
            tracing::warn!(
                "dropped {} lines of this log, since stderr was read too slowly",
                dropped - told
            );
            told = dropped;
        }
        UNWRITTEN.fetch_sub(1, Relaxed);
    }
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}
