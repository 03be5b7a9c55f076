//! A response's ids, and the entries that the response store keeps under them.

use axum::http::StatusCode;
use vllm_inferencer::Result;

use super::error::ApiError;
use super::items::Item;

/// More than a reply can have: reasoning, a message and 16 calls.
const MOST_OUTPUT_ITEMS: usize = 32;

/// The part that the ids of a response and of its items share. The part is random, since on a server without keys
/// only the id keeps a response private.
pub struct Stem(String);

impl Stem {
    pub fn random() -> Self {
        Self(format!("{:032x}", rand::random::<u128>()))
    }

    pub fn response_id(&self) -> String {
        format!("resp_{}", self.0)
    }

    /// The id of the `item` at `index` in the output.
    pub fn item_id(&self, index: usize, item: &Item) -> String {
        let prefix = match item {
            Item::Reasoning { .. } => "rs",
            Item::Call { .. } => "fc",
            _ => "msg",
        };
        format!("{prefix}_{}{index:02x}", self.0)
    }
}

/// An entry of the store, by the id that clients know.
pub enum Entry {
    /// The JSON that `GET` gives.
    Response(String),
    /// A response's whole input and output, without its instructions, as lines of [`Item`]s.
    Conversation(String),
    /// One line.
    Item(String),
}

impl Entry {
    /// The name in the store. An item's name leaves out the prefix of its id, so that [`Self::all_of`] need not
    /// know the item's type.
    pub fn name(&self) -> String {
        match self {
            Self::Response(id) => format!("response:{id}"),
            Self::Conversation(id) => format!("conversation:{id}"),
            Self::Item(id) => format!("item:{}", id.split_once('_').unwrap_or_default().1),
        }
    }

    /// Every entry that the response with this `id` may have.
    pub fn all_of(id: &str) -> Vec<Self> {
        let indices = 0..if id.starts_with("resp_") { MOST_OUTPUT_ITEMS } else { 0 };
        let items = indices.map(|index| Self::Item(format!("{id}{index:02x}")));
        items.chain([Self::Response(id.into()), Self::Conversation(id.into())]).collect()
    }

    pub fn not_found(&self) -> ApiError {
        const RESEND: &str =
            "send the whole conversation in input, as clients do with store: false";
        let (code, param, noun, id, remedy) = match self {
            Self::Response(id) => {
                ("response_not_found", None, "response", id, "keep your own copy")
            }
            Self::Conversation(id) => (
                "previous_response_not_found",
                Some("previous_response_id"),
                "response",
                id,
                RESEND,
            ),
            Self::Item(id) => ("item_not_found", Some("input"), "item", id, RESEND),
        };
        let message = format!(
            "the {noun} \"{id:.100}\" is not stored for this API key. It was not finished, had store: false, was \
             deleted, outlived --response-store-ttl, or did not fit in --response-store-mb. Without Redis, it \
             may also be on another replica or lost in a restart: {remedy}"
        );
        ApiError::new(StatusCode::NOT_FOUND, code, message).with_param(param)
    }
}

/// Adds a line to `lines` for each of the `items`.
pub fn write_lines(lines: &mut Vec<u8>, items: &[Item]) -> Result<()> {
    for item in items {
        serde_json::to_writer(&mut *lines, item)?;
        lines.push(b'\n');
    }
    Ok(())
}

pub fn read_lines(lines: &[u8]) -> Result<Vec<Item>> {
    Ok(serde_json::Deserializer::from_slice(lines).into_iter().collect::<Result<_, _>>()?)
}
