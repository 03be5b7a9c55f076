//! Catches Ctrl-C, to cancel a wait without ending the program.

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use vllm_inferencer::Result;

/// Once this has been created, Ctrl-C no longer ends the program.
pub struct Interrupts {
    signal: Signal,
    runtime: Runtime,
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().build()?;
        let signal = runtime.block_on(async { signal(SignalKind::interrupt()) })?;
        Ok(Self { signal, runtime })
    }

    /// Waits for the `work`, or returns `None` on Ctrl-C.
    pub fn unless_interrupted<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        self.runtime.block_on(async {
            // This lets the runtime look for signals, even if the work is always ready.
            tokio::task::yield_now().await;
            tokio::select! {
                biased;
                _ = self.signal.recv() => None,
                outcome = work => Some(outcome),
            }
        })
    }
}
