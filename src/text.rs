//! Text: the Tokenizer, chat templates, tool formats, and reading a reply back.

mod chat;
mod control;
mod decision_template;
mod hermes;
mod marks;
pub(crate) mod reply;
mod template;
pub(crate) mod tojson;
mod tokenizer;
pub(crate) mod tokenizer_class;
mod tools;

pub use self::chat::Chat;
pub(crate) use self::decision_template::DecisionTemplate;
pub use self::reply::parser::{ReplyParser, ReplyPart};
pub use self::tokenizer::Tokenizer;
pub(crate) use self::tools::Calling;
pub use self::tools::ToolChoice;
