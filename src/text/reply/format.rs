//! How a reply is laid out. Its grammar and its parser both follow this.

use super::calls::LLAMA;
use crate::error::Result;
use crate::text::{Calling, Chat, Tokenizer};

/// What stands around reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What a template puts between the reasoning and the content.
    pub gap: &'static str,
}

impl Default for ReasoningTags {
    fn default() -> Self {
        Self { open: "<think>", close: "</think>", gap: "\n\n" }
    }
}

/// Other tags, each with the words by which its template is known: Gemma 4's, Mistral's and LFM3's.
const OTHER_TAGS: [(&str, ReasoningTags); 3] = [
    ("<channel|>", ReasoningTags { open: "<|channel>thought", close: "<channel|>", gap: "" }),
    ("[THINK]", ReasoningTags { open: "[THINK]", close: "[/THINK]", gap: "" }),
    (
        "\"<think></think>\" + content",
        ReasoningTags { open: "<think>", close: "</think>", gap: "" },
    ),
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Reasoning {
    #[default]
    None,
    /// The reply may open with reasoning.
    Optional,
    /// The Prompt has already opened the reasoning.
    Begun,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ReplyFormat {
    pub reasoning: Reasoning,
    pub tags: ReasoningTags,
    pub calling: Option<Calling>,
    /// Whether the content has a [`StructuredOutput`](crate::StructuredOutput).
    pub is_structured: bool,
}

/// Text that begins a call.
pub(crate) struct Opening {
    pub text: String,
    pub then: Continuation,
}

/// What follows an [`Opening`].
pub(crate) enum Continuation {
    /// The format's usual opening.
    Opening,
    /// The call from its `lead` on.
    Lead,
    /// The call of the tool with this index, after its name and the quote that closes the name.
    Quote(usize),
}

impl ReplyFormat {
    /// The format of a reply to `chat`, which the template rendered as `prompt`.
    pub fn of(
        chat: &Chat,
        prompt: &str,
        tokenizer: &Tokenizer,
        is_structured: bool,
    ) -> Result<Self> {
        let source = tokenizer.chat_template().unwrap_or_default();
        let tags = OTHER_TAGS.iter().find(|(sign, _)| source.contains(sign)).map(|&(_, tags)| tags);
        let tags @ ReasoningTags { open, close, .. } = tags.unwrap_or_default();
        let mut format =
            Self { calling: tokenizer.calling(chat)?, is_structured, tags, ..Self::default() };
        let thinks = source.contains(open) || source.contains(close);
        format.reasoning = match chat.continued().filter(|text| !text.is_empty()) {
            Some(text) if text.rfind(open) > text.rfind(close) => Reasoning::Begun,
            Some(_) => Reasoning::None,
            None if prompt.trim_end().ends_with(open) => Reasoning::Begun,
            None if prompt.trim_end().ends_with(close) => Reasoning::None,
            // A Model that never learnt to reason must not escape its grammar by writing `<think>`.
            None if format.is_strict() && !thinks => Reasoning::None,
            None => Reasoning::Optional,
        };
        Ok(format)
    }

    pub fn must_call(&self) -> bool {
        self.calling.as_ref().is_some_and(|calling| calling.is_required)
    }

    /// Whether there is no free text after the reasoning.
    pub fn is_strict(&self) -> bool {
        self.is_structured || self.must_call()
    }

    /// Whether a call may follow content.
    pub fn calls_anywhere(&self) -> bool {
        !self.is_strict() && self.calling.as_ref().is_some_and(|calling| calling.format.is_anywhere)
    }

    /// The texts that can begin a call, the usual one first.
    /// Anything else is content, however much it looks like a call.
    pub fn openings(&self) -> Vec<Opening> {
        let Some(Calling { format, tools, is_required, .. }) = &self.calling else {
            return Vec::new();
        };
        let opening = |text: &str, then| Opening { text: text.into(), then };
        let mut openings =
            Vec::from_iter(format.openings.iter().map(|text| opening(text, Continuation::Lead)));
        // Llama's brace alone would make any JSON a call.
        if *format == LLAMA && !is_required {
            openings = vec![opening("<|python_tag|>", Continuation::Opening)];
            for (at, tool) in tools.iter().enumerate() {
                let named = |kind| {
                    opening(
                        &format!("{{{kind}{}{}\"", format.lead, tool.name),
                        Continuation::Quote(at),
                    )
                };
                openings.extend(["", r#""type": "function", "#].map(named));
            }
        }
        if self.is_strict() {
            openings.truncate(1);
        }
        openings
    }
}
