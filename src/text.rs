//! Text: the Tokenizer, chat templates, tool formats, and reading a reply back.

mod chat;
mod control;
mod hermes;
mod marks;
pub(crate) mod reply;
mod template;
mod tojson;
mod tokenizer;
pub(crate) mod tokenizer_class;
mod tools;

pub use self::chat::Chat;
pub use self::reply::parser::{ReplyParser, ReplyPart};
pub use self::tokenizer::Tokenizer;
pub(crate) use self::tools::Calling;
pub use self::tools::ToolChoice;
