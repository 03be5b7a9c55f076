//! The one bound on what clients make the server hold: connections, bodies, Prompts and answers.

use std::sync::Arc;

use axum::body::Bytes;
use prometheus::IntGauge;
use vllm_inferencer::{Event, MemoryBudget, MemoryHold, Prepared, PreparedTexts};

/// Memory that a request holds beyond its body.
pub enum Cost<'a> {
    /// Waiting Prompts, and the part of their answer that no event accounts for.
    Prompts { prepared: &'a Prepared, answer_bytes: usize },
    /// Waiting texts, and their vectors of `dimensions` numbers.
    Texts { prepared: &'a PreparedTexts, dimensions: usize },
    /// What an event adds to an answer, with its JSON.
    Event(&'a Event),
}

/// What a server-sent event takes beside its text, until it is written.
pub const CHUNK_BYTES: usize = 160;

impl Cost<'_> {
    pub fn bytes(&self) -> usize {
        match *self {
            Self::Prompts { prepared, answer_bytes } => prepared.bytes() + answer_bytes,
            // A Token has an id and a segment. A number takes 4 bytes, and 14 as JSON.
            Self::Texts { prepared, dimensions } => {
                prepared.lengths().map(|tokens| 192 + 5 * tokens + (4 + 14) * dimensions).sum()
            }
            Self::Event(Event::Prompt { text, .. } | Event::Text { text, .. }) => 3 * text.len(),
            Self::Event(Event::Logprob(score)) => 128 * (1 + score.alternatives.len()),
            Self::Event(Event::Done(_)) => 512,
            Self::Event(_) => 16,
        }
    }
}

/// The budget of `--client-memory-mb`, whose total shows in the `gauge`.
pub fn client_budget(mib: usize, gauge: IntGauge) -> Arc<MemoryBudget> {
    let refusal = format!(
        "requests and unread answers take too much of the {mib} MiB of --client-memory-mb: try \
         again shortly, or split the request"
    );
    MemoryBudget::new(mib << 20, refusal, move |total| gauge.set(total as i64))
}

/// Keeps a piece of an answer, which the `hold` has already `counted`, in the hold until the piece is written.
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
