//! A checkpoint's own template for decisions, and the two sentinels that it may write.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::chat::Chat;
use super::control::ControlTokens;
use super::marks::{CLOSE, MarkedText, OPEN};
use super::template::Template;
use super::tokenizer::Tokenizer;
use crate::error::Result;

/// Where the Model's logits are read.
const MARK: &str = "<|mark|>";
/// Where the text is cut before it is tokenized.
const SPLIT: &str = "<|split|>";

pub(crate) struct DecisionTemplate {
    template: Template,
    /// The names that stay text when a request has them.
    controls: ControlTokens,
}

/// A rendered template, cut at its sentinels.
pub(crate) struct Sections(Vec<(MarkedText, bool)>);

impl DecisionTemplate {
    /// If the template `escapes_itself`, only the sentinels are kept out of a request's text.
    pub fn new(source: String, escapes_itself: bool, tokenizer: &Tokenizer) -> Result<Self> {
        let template = Template::new(source);
        let names = if escapes_itself { Vec::new() } else { tokenizer.control_names(&template) };
        Ok(Self { controls: ControlTokens::new(names.into_iter().chain([MARK, SPLIT]))?, template })
    }

    /// Whether one Prompt holds all of a request's questions.
    pub fn takes_all_questions(&self) -> bool {
        self.template.reads("questions")
    }

    pub fn render(&self, variables: Map<String, Value>, tokenizer: &Tokenizer) -> Result<Sections> {
        static SENTINEL: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(&format!("{OPEN}?(?:{}|{})", regex::escape(MARK), regex::escape(SPLIT)))
                .expect("a valid pattern")
        });
        let chat = Chat { variables, ..Chat::new().message("user", "") }
            .variable("enable_thinking", false);
        let text = self.template.render(&self.controls.mark(&chat), tokenizer.special_tokens())?;
        let (mut sections, mut done) = (Vec::new(), 0);
        // A leading CLOSE says that a section is not encoded as the start of a text.
        let continues = !restarts_after_special_tokens(tokenizer);
        let section = |start: usize, end| {
            MarkedText(format!(
                "{}{}",
                if start > 0 && continues { CLOSE.into() } else { String::new() },
                &text[start..end]
            ))
        };
        for found in SENTINEL.find_iter(&text).filter(|found| !found.as_str().starts_with(OPEN)) {
            sections.push((section(done, found.start()), found.as_str() == MARK));
            done = found.end();
        }
        sections.push((section(done, text.len()), false));
        Ok(Sections(sections))
    }
}

/// Whether text after a special Token is encoded as if it came first. Some SentencePiece Tokenizers then add a space.
fn restarts_after_special_tokens(tokenizer: &Tokenizer) -> bool {
    let Some(end) = tokenizer.special_tokens().get("eos_token") else { return false };
    match (tokenizer.encode(&format!("{end}a"), false), tokenizer.encode("a", false)) {
        (Ok(after), Ok(alone)) => after.get(1..) == Some(&alone[..]),
        _ => false,
    }
}

impl Sections {
    pub fn text(&self) -> String {
        self.0.iter().map(|(section, _)| section.text()).collect()
    }

    /// The Tokens, and how many of them come before each mark. Without marks, the end is one.
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<usize>)> {
        let (mut ids, mut marks) = (Vec::new(), Vec::new());
        for (section, is_marked) in &self.0 {
            ids.extend(tokenizer.encode_marked(section, false)?);
            marks.extend(is_marked.then_some(ids.len()));
        }
        marks.extend(marks.is_empty().then_some(ids.len()));
        Ok((ids, marks))
    }
}
