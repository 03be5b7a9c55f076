//! The text of server-sent events.

use serde::Serialize;
use vllm_inferencer::Result;

/// Server-sent events that leave together.
#[derive(Default)]
pub struct Frames(String);

impl Frames {
    /// One event without a name.
    pub fn of(data: &impl Serialize) -> Result<Self> {
        Ok(Self(format!("data: {}\n\n", serde_json::to_string(data)?)))
    }

    /// Adds an event whose data is not JSON.
    pub fn then(mut self, words: &str) -> Self {
        self.0 += &format!("data: {words}\n\n");
        self
    }

    /// Adds an event with this `name`. Its data is an object of the `fields`, with the name as its `type`.
    pub fn push_named(&mut self, name: &str, fields: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Data<'a, T> {
            r#type: &'a str,
            #[serde(flatten)]
            fields: T,
        }
        let data = serde_json::to_string(&Data { r#type: name, fields })?;
        self.0 += &format!("event: {name}\ndata: {data}\n\n");
        Ok(())
    }

    /// Has no spare capacity, so its length is its memory.
    pub fn into_text(self) -> Box<str> {
        self.0.into()
    }
}
