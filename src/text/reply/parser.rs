//! Splitting a completion into reasoning, content and calls as it arrives.

use std::sync::Arc;

use serde_json::Value;

use super::arguments::ArgumentReader;
use super::format::{Reasoning, ReasoningTags, ReplyFormat};
use crate::text::tools::{Calling, is_in_names};

/// A stretch of a reply. Consecutive parts of one kind concatenate to the same text however the
/// completion was chunked.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[non_exhaustive]
pub enum ReplyPart {
    /// Text between `<think>` and `</think>`, or the Model's own tags for reasoning.
    Reasoning(String),
    /// Text for the user.
    Content(String),
    /// The start of a call to the tool with this name.
    Call(String),
    /// More of the JSON object that is the latest call's arguments.
    Arguments(String),
}

/// Reads one completion. It comes from [`Prepared::reply_parser`](crate::Prepared::reply_parser).
#[derive(Clone, Debug)]
pub struct ReplyParser {
    format: Arc<ReplyFormat>,
    openings: Arc<[String]>,
    stage: Stage,
    /// Text whose meaning depends on what follows.
    held: String,
    calls: usize,
    /// Reads the latest call, whose tool has this index.
    arguments: Option<(ArgumentReader, Option<usize>)>,
    /// The length of the completion so far, in bytes.
    length: usize,
    /// Where in the completion the content starts, once that is certain.
    content_start: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    BeforeReasoning,
    /// Skipping the newlines at the start of the reasoning.
    OpeningReasoning,
    Reasoning,
    AfterReasoning,
    BeforeContent,
    Content,
    /// Up to a call's arguments. From the first call on, the grammar allows nothing but calls
    /// and a few characters after the last.
    Header,
    Arguments,
}

impl ReplyParser {
    pub(crate) fn new(format: Arc<ReplyFormat>) -> Self {
        let stage = match format.reasoning {
            Reasoning::None => Stage::BeforeContent,
            Reasoning::Optional => Stage::BeforeReasoning,
            Reasoning::Begun => Stage::OpeningReasoning,
        };
        let openings = format.openings().into_iter().map(|opening| opening.text).collect();
        Self {
            format,
            openings,
            stage,
            held: String::new(),
            calls: 0,
            arguments: None,
            length: 0,
            content_start: None,
        }
    }

    /// Takes more of the completion, and gives the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.held.push_str(text);
        self.length += text.len();
        let mut parts = Vec::new();
        while let Some(next) = self.advance(&mut parts) {
            self.stage = next;
            if next == Stage::Content {
                self.content_start = Some(self.decided());
            }
        }
        parts
    }

    /// Gives what was held back, once the completion has ended.
    pub fn finish(&mut self) -> Option<ReplyPart> {
        if matches!(self.stage, Stage::BeforeReasoning | Stage::BeforeContent) {
            self.content_start = Some(self.decided());
        }
        let held = Some(std::mem::take(&mut self.held)).filter(|held| !held.is_empty());
        match self.stage {
            Stage::Reasoning => held.map(ReplyPart::Reasoning),
            Stage::AfterReasoning => None,
            _ => held.filter(|_| self.calls == 0).map(ReplyPart::Content),
        }
    }

    /// Whether the reply may call tools at all.
    pub fn has_tools(&self) -> bool {
        self.format.calling.is_some()
    }

    /// How many calls have begun.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// Whether a reply that ended here would lack a call, or part of one.
    pub fn is_cut(&self) -> bool {
        match self.stage {
            Stage::Arguments => true,
            Stage::Header => self.calls == 0,
            _ => self.format.must_call(),
        }
    }

    /// How many bytes of the completion have been parsed, and are no longer held back.
    pub(crate) fn decided(&self) -> usize {
        self.length - self.held.len()
    }

    pub(crate) fn content_start(&self) -> Option<usize> {
        self.content_start
    }

    /// Whether the next text would be the first of the content, unless that text opens reasoning or a call.
    pub(crate) fn is_before_content(&self) -> bool {
        let is_early = matches!(self.stage, Stage::BeforeReasoning | Stage::BeforeContent);
        is_early && self.held.is_empty() || self.content_start == Some(self.length)
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.stage, Stage::OpeningReasoning | Stage::Reasoning)
    }

    /// Whether a call has been opened.
    pub(crate) fn is_calling(&self) -> bool {
        matches!(self.stage, Stage::Header | Stage::Arguments)
    }

    /// Parses as much of the held text as possible. Gives the next stage, if this one has ended.
    fn advance(&mut self, parts: &mut Vec<ReplyPart>) -> Option<Stage> {
        let mut give =
            |text: String, part: fn(_) -> _| parts.extend((!text.is_empty()).then(|| part(text)));
        let (held, openings) = (&mut self.held, &self.openings[..]);
        let blanks: &[char] = if self.format.is_strict() { &[] } else { &[' ', '\n'] };
        let ReasoningTags { open, close, gap } = self.format.tags;
        match self.stage {
            Stage::BeforeReasoning if opens_with(held, blanks, &[open])? => {
                held.drain(..held.find(open)? + open.len());
                Some(Stage::OpeningReasoning)
            }
            Stage::BeforeReasoning => Some(Stage::BeforeContent),
            Stage::OpeningReasoning => {
                *held = held.trim_start_matches('\n').into();
                (!held.is_empty()).then_some(Stage::Reasoning)
            }
            Stage::Reasoning => {
                let (text, found) = take_until(held, &[close]);
                give(text, ReplyPart::Reasoning);
                found.then(|| held.drain(..close.len())).map(|_| Stage::AfterReasoning)
            }
            Stage::AfterReasoning if gap.is_empty() && self.format.is_strict() => {
                Some(Stage::BeforeContent)
            }
            Stage::AfterReasoning if matches!(held.as_str(), "" | "\n") => None,
            Stage::AfterReasoning => {
                held.drain(..held.bytes().take(2).take_while(|&byte| byte == b'\n').count());
                Some(Stage::BeforeContent)
            }
            Stage::BeforeContent if openings.is_empty() => Some(Stage::Content),
            Stage::BeforeContent => opens_with(held, blanks, openings)
                .map(|call| if call { Stage::Header } else { Stage::Content }),
            Stage::Content if self.format.calls_anywhere() => {
                let (text, found) = take_until(held, openings);
                give(text, ReplyPart::Content);
                found.then_some(Stage::Header)
            }
            Stage::Content => {
                give(std::mem::take(held), ReplyPart::Content);
                None
            }
            Stage::Header => {
                let Calling { format, tools, .. } = self.format.calling.as_ref()?;
                let marks = format
                    .before_name
                    .iter()
                    .filter_map(|mark| Some((held.find(mark)?, mark.len())));
                let named = &held[marks.min().map(|(at, length)| at + length)?..];
                let (name, rest) = named.split_at(named.find(|c| !is_in_names(c))?);
                let rest = rest.split_once(format.before_arguments())?.1.to_owned();
                give(name.into(), ReplyPart::Call);
                self.arguments = Some((
                    ArgumentReader::new(format.syntax),
                    tools.iter().position(|tool| tool.name == name),
                ));
                (*held, self.calls) = (rest, self.calls + 1);
                Some(Stage::Arguments)
            }
            Stage::Arguments => {
                let ((reader, tool), calling) =
                    self.arguments.as_mut().zip(self.format.calling.as_ref())?;
                let schema = tool.map_or(&Value::Null, |at| &calling.tools[at].parameters);
                give(reader.read(held, schema), ReplyPart::Arguments);
                reader.is_done().then_some(Stage::Header)
            }
        }
    }
}

/// Whether `text` starts with one of the `markers`, after any `blanks`. `None` if it is too short to tell.
fn opens_with(text: &str, blanks: &[char], markers: &[impl AsRef<str>]) -> Option<bool> {
    let (text, mut markers) = (text.trim_start_matches(blanks), markers.iter().map(AsRef::as_ref));
    let found = markers.clone().any(|marker| text.starts_with(marker));
    (found || !markers.any(|marker| marker.starts_with(text))).then_some(found)
}

/// Takes the text that is sure to come before the first of the `markers` and the newlines that lead up to
/// that marker. The flag says whether a marker was found, in which case `held` now starts with it.
fn take_until(held: &mut String, markers: &[impl AsRef<str>]) -> (String, bool) {
    let markers = || markers.iter().map(AsRef::as_ref);
    let found = markers().filter_map(|marker| held.find(marker)).min();
    let mut starts = held.char_indices().map(|(at, _)| at);
    let end = found
        .or_else(|| starts.find(|&at| markers().any(|marker| marker.starts_with(&held[at..]))));
    let text = held[..end.unwrap_or(held.len())].trim_end_matches('\n').to_owned();
    held.drain(..found.unwrap_or(text.len()));
    (text, found.is_some())
}
