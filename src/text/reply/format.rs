//! How a reply is laid out. Its grammar and its parser both follow this.

use crate::error::Result;
use crate::text::{CallFormat, Calling, Chat, Tokenizer};

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
pub(crate) const NAME: &str = r#""name": ""#;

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
    /// The call's object.
    Object,
    /// The object's members, since the opening had the brace.
    Members,
    /// The arguments of the tool with this index, since the opening had its name.
    Arguments(usize),
}

impl ReplyFormat {
    /// The format of a reply to `chat`, which the template rendered as `prompt`.
    pub fn of(
        chat: &Chat,
        prompt: &str,
        tokenizer: &Tokenizer,
        is_structured: bool,
    ) -> Result<Self> {
        let mut format =
            Self { calling: tokenizer.calling(chat)?, is_structured, ..Self::default() };
        let thinks = tokenizer
            .chat_template()
            .is_some_and(|source| source.contains(THINK) || source.contains(END_THINK));
        format.reasoning = match chat.continued().filter(|text| !text.is_empty()) {
            Some(text) if text.rfind(THINK) > text.rfind(END_THINK) => Reasoning::Begun,
            Some(_) => Reasoning::None,
            None if prompt.trim_end().ends_with(THINK) => Reasoning::Begun,
            None if prompt.trim_end().ends_with(END_THINK) => Reasoning::None,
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
        !self.is_strict()
            && self.calling.as_ref().is_some_and(|calling| calling.format == CallFormat::Hermes)
    }

    /// The texts that can begin a call, the usual one first.
    /// Anything else is content, however much it looks like a call.
    pub fn openings(&self) -> Vec<Opening> {
        let Some(Calling { format, tools, is_required, .. }) = &self.calling else {
            return Vec::new();
        };
        let opening = |text: &str, then| Opening { text: text.into(), then };
        let mut openings = match format {
            CallFormat::Hermes => ["\n", "", " "]
                .map(|gap| opening(&format!("<tool_call>{gap}{{"), Continuation::Members))
                .into(),
            CallFormat::Llama if *is_required => vec![opening("{", Continuation::Members)],
            CallFormat::Llama => vec![opening("<|python_tag|>", Continuation::Object)],
        };
        if self.is_strict() {
            openings.truncate(1);
        } else if *format == CallFormat::Llama {
            for (at, tool) in tools.iter().enumerate() {
                let named = |kind| {
                    opening(&format!("{{{kind}{NAME}{}\"", tool.name), Continuation::Arguments(at))
                };
                openings.extend(["", r#""type": "function", "#].map(named));
            }
        }
        openings
    }

    /// What stands between a call's name and its arguments.
    pub fn before_arguments(&self) -> &'static str {
        match self.calling.as_ref().map(|calling| calling.format) {
            Some(CallFormat::Llama) => r#", "parameters": "#,
            _ => r#", "arguments": "#,
        }
    }
}
