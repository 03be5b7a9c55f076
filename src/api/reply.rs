//! A chat's reply as items that open, grow and close. The Responses and Messages APIs spell those steps.

use std::ops::Range;

use vllm_inferencer::{Chat, Engine, Event, Prepared, ReplyPart, Request, Response, Result};

use super::call_ids::CallIds;
use super::dialect::Stamp;
use super::generate::no_answer;
use super::items::{Item, Role};

/// Each has the index of its item. At most one item is open.
pub enum Step {
    Opened(usize),
    /// These bytes of the item's text are new.
    Grew(usize, Range<usize>),
    Closed(usize),
}

pub struct ReplyItems {
    pub items: Vec<Item>,
    pub prompt_tokens: usize,
    /// The Tokens up to the end of the reasoning's text.
    pub reasoning_tokens: usize,
    tokens: usize,
    call_ids: CallIds,
    unsent: Vec<Step>,
    response: Option<Response>,
}

impl ReplyItems {
    /// Prepares the `request` for one reply to the `chat`.
    pub fn prepare(
        engine: &Engine,
        request: Request,
        chat: Chat,
        stamp: &Stamp,
    ) -> Result<(Prepared, Self)> {
        let prepared = engine.prepare(request.prompt(chat).token_events(true), 1)?;
        let prompt_ids = prepared.prompt_ids().next().unwrap_or_default();
        let reply = Self {
            items: Vec::new(),
            prompt_tokens: prompt_ids.len(),
            reasoning_tokens: 0,
            tokens: 0,
            call_ids: CallIds::new(stamp.call_seed, prompt_ids),
            unsent: Vec::new(),
            response: None,
        };
        Ok((prepared, reply))
    }

    /// True if there are steps to send.
    pub fn push(&mut self, event: Event) -> bool {
        match event {
            Event::Token { .. } => self.tokens += 1,
            Event::Part(part) => self.add(part),
            Event::Done(response) => {
                // Clients look for a last message or call, so a reply that says nothing has an empty message.
                let has_answer =
                    self.items.iter().any(|item| !matches!(item, Item::Reasoning { .. }));
                if self.items.is_empty() || !has_answer && !response.is_cut() {
                    self.open(empty_message());
                }
                self.close();
                self.response = Some(response);
            }
            _ => {}
        }
        !self.unsent.is_empty()
    }

    fn add(&mut self, part: ReplyPart) {
        let more = match (part, self.items.last()) {
            (ReplyPart::Call(name), _) => {
                let id = self.call_ids.issue();
                return self.open(Item::Call { id, name, arguments: String::new() });
            }
            (ReplyPart::Reasoning(text), last) => {
                if !matches!(last, Some(Item::Reasoning { .. })) {
                    self.open(Item::Reasoning { text: String::new() });
                }
                self.reasoning_tokens = self.tokens;
                text
            }
            (ReplyPart::Content(text), last) => {
                if !matches!(last, Some(Item::Message { .. })) {
                    self.open(empty_message());
                }
                text
            }
            (ReplyPart::Arguments(text), _) => text,
            _ => return,
        };
        if let Some((index, item)) = self.items.iter_mut().enumerate().next_back() {
            let start = item.text().len();
            item.text_mut().push_str(&more);
            self.unsent.push(Step::Grew(index, start..start + more.len()));
        }
    }

    fn open(&mut self, item: Item) {
        self.close();
        self.unsent.push(Step::Opened(self.items.len()));
        self.items.push(item);
    }

    fn close(&mut self) {
        self.unsent.extend(self.items.len().checked_sub(1).map(Step::Closed));
    }

    /// The steps since the last call.
    pub fn take_steps(&mut self) -> Vec<Step> {
        std::mem::take(&mut self.unsent)
    }

    /// Fails until the reply has ended.
    pub fn response(&self) -> Result<&Response> {
        self.response.as_ref().ok_or_else(no_answer)
    }

    /// Whether the reply was cut inside the item at `index`. A whole call is not cut by what follows the call.
    pub fn is_cut(&self, index: usize) -> bool {
        let is_call = matches!(self.items[index], Item::Call { .. });
        index + 1 == self.items.len()
            && self.response.as_ref().is_some_and(|response| match is_call {
                true => response.reply.is_call_cut,
                false => response.is_cut(),
            })
    }
}

fn empty_message() -> Item {
    Item::Message { role: Role::Assistant, text: String::new() }
}
