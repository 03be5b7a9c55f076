//! The one bound on what clients make the server hold: connections, bodies, Prompts and answers.

use std::sync::Arc;

use axum::body::Bytes;
use prometheus::IntGauge;
use vllm_inferencer::{MemoryBudget, MemoryHold};

/// The budget of `--client-memory-mb`, whose total shows in the `gauge`.
pub fn client_budget(mib: usize, gauge: IntGauge) -> Arc<MemoryBudget> {
    let refusal = format!(
        "requests and unread answers take too much of the {mib} MiB of --client-memory-mb: try \
         again shortly, or split the request"
    );
    MemoryBudget::new(mib << 20, refusal, move |total| gauge.set(total as i64))
}

/// Keeps a piece of an answer in the `hold`, which has `counted` it already, until the piece is written.
pub fn until_written(hold: &Arc<MemoryHold>, counted: Bytes) -> Bytes {
    Bytes::from_owner(Unwritten(counted, Arc::clone(hold)))
}

struct Unwritten(Bytes, Arc<MemoryHold>);

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unwritten {
    fn drop(&mut self) {
        let _ = self.1.resize(|held| held.saturating_sub(self.0.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_counts_until_it_is_written() {
        let gauge = IntGauge::new("a", "b").unwrap();
        let hold = client_budget(1, gauge.clone()).hold(None);
        hold.grow(100).unwrap();
        let answer = until_written(&hold, vec![0; 100].into());
        drop(hold);
        assert_eq!(gauge.get(), 100);
        drop(answer);
        assert_eq!(gauge.get(), 0);
    }
}
