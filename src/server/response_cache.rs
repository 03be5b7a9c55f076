//! What the response cache keeps in its store: the events of earlier answers, and the vectors of earlier texts.

use serde::{Deserialize, Serialize};
use vllm_inferencer::{Event, Reply, Tenant};

use super::store::{Key, key_of};

/// A longer answer is not kept.
const LARGEST: usize = 1 << 20;

/// The key for a Model's fingerprint and the fingerprint of the `tenant`'s request or text.
pub fn cache_key(tenant: &Tenant, model: [u8; 32], request: [u8; 32]) -> Key {
    key_of(tenant, [model, request].as_flattened())
}

/// An answer's events, a line of JSON each.
#[derive(Default)]
pub struct Transcript(pub Vec<u8>);

/// A sequence's index, its event, and the [`Reply`] that a serialised `Response` leaves out.
#[derive(Deserialize, Serialize)]
struct Line<E, R>(usize, E, Option<R>);

impl Transcript {
    /// False once the transcript is too long to keep.
    pub fn push(&mut self, index: usize, event: &Event) -> bool {
        let reply = if let Event::Done(response) = event { Some(&response.reply) } else { None };
        let is_written = serde_json::to_writer(&mut self.0, &Line(index, event, reply)).is_ok();
        self.0.push(b'\n');
        is_written && self.0.len() <= LARGEST
    }

    /// `None` unless the transcript is a whole answer with this number of `sequences`.
    pub fn events(&self, sequences: usize) -> Option<Vec<(usize, Event)>> {
        let restore = |line: serde_json::Result<Line<Event, Reply>>| {
            let Line(index, mut event, reply) = line.ok()?;
            if let Event::Done(response) = &mut event {
                response.reply = reply?;
            }
            Some((index, event))
        };
        let lines = serde_json::Deserializer::from_slice(&self.0).into_iter();
        let events: Vec<_> = lines.map(restore).collect::<Option<_>>()?;
        let ended = events.iter().filter(|(_, event)| matches!(event, Event::Done(_))).count();
        (ended == sequences).then_some(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_transcript_is_no_answer() {
        for lines in ["", "[0,", r#"[0,{"Text":{"text":"a"}},null]"#] {
            assert!(Transcript(lines.into()).events(1).is_none(), "{lines}");
        }
    }
}
