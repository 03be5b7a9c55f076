//! Spelling a reply as a response object, or as the typed events that lead up to that object.

use serde::Serialize;
use serde_json::{Value, json};
use vllm_inferencer::{Event, Result};

use super::answer::{Echo, OutputItem, ReasoningDisplay, ResponseObject, ResponseUsage, Status};
use crate::api::dialect::{Heading, Usage, Writer};
use crate::api::error::ApiError;
use crate::api::frames::Frames;
use crate::api::items::Item;
use crate::api::reply::{ReplyItems, Step};
use crate::api::stored::{Entry, Stem, write_lines};

pub struct ResponseWriter {
    stem: Stem,
    /// In progress and without output, until the reply ends.
    response: ResponseObject,
    display: ReasoningDisplay,
    reply: ReplyItems,
    /// The lines of the conversation before the reply. `None` if the response is not to be stored.
    conversation: Option<Vec<u8>>,
    /// The size of the echoed settings as JSON.
    echo_bytes: usize,
    stream: Sequencer,
}

/// Numbers a stream's events.
#[derive(Default)]
struct Sequencer {
    unsent: Frames,
    count: usize,
}

impl Sequencer {
    fn send(&mut self, name: &str, fields: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Numbered<T> {
            sequence_number: usize,
            #[serde(flatten)]
            fields: T,
        }
        self.count += 1;
        self.unsent.push_named(name, Numbered { sequence_number: self.count - 1, fields })
    }

    fn send_response(&mut self, name: &str, response: &ResponseObject) -> Result<()> {
        #[derive(Serialize)]
        struct Snapshot<'a> {
            response: &'a ResponseObject,
        }
        self.send(name, Snapshot { response })
    }
}

/// The names in the events about one type of item.
struct EventNames {
    /// The events that add the item's part and end it, and the field that has the part's index.
    part: Option<(&'static str, &'static str)>,
    /// The events of the item's text, and the field that has the whole text in the last of them.
    text: (&'static str, &'static str),
}

impl ResponseWriter {
    pub fn new(
        Heading { stamp, model, system_fingerprint }: Heading,
        echo: Echo,
        display: ReasoningDisplay,
        reply: ReplyItems,
        conversation: Option<Vec<u8>>,
    ) -> Result<Self> {
        let (stem, echo_bytes) = (Stem::random(), serde_json::to_vec(&echo)?.len());
        let response = ResponseObject {
            id: stem.response_id(),
            object: "response",
            created_at: stamp.created,
            status: Status::InProgress,
            model,
            system_fingerprint,
            seed: None,
            output: Vec::new(),
            incomplete_details: None,
            error: None,
            usage: None,
            echo,
        };
        Ok(Self {
            stem,
            response,
            display,
            reply,
            conversation,
            echo_bytes,
            stream: Sequencer::default(),
        })
    }

    fn item(&self, index: usize, status: Status) -> OutputItem {
        let item = &self.reply.items[index];
        self.display.item(item, self.stem.item_id(index, item), status)
    }

    fn closed_item(&self, index: usize) -> OutputItem {
        self.item(
            index,
            if self.reply.is_cut(index) { Status::Incomplete } else { Status::Completed },
        )
    }

    /// Fills in the response. Fails until the reply has ended.
    fn conclude(&mut self) -> Result<()> {
        let output = (0..self.reply.items.len()).map(|index| self.closed_item(index)).collect();
        let (ended, response) = (self.reply.response()?, &mut self.response);
        response.output = output;
        response.seed = ended.seed;
        response.status = if ended.is_cut() { Status::Incomplete } else { Status::Completed };
        response.incomplete_details =
            ended.is_cut().then(|| json!({"reason": "max_output_tokens"}));
        let usage = Usage::of(ended, 0);
        response.usage =
            Some(ResponseUsage::new(usage, ended.cached_tokens, self.reply.reasoning_tokens));
        Ok(())
    }

    fn names(&self, item: &Item) -> EventNames {
        let content = Some(("content_part", "content_index"));
        match item {
            Item::Call { .. } => {
                EventNames { part: None, text: ("function_call_arguments", "arguments") }
            }
            Item::Reasoning { .. } if self.display.is_summary => EventNames {
                part: Some(("reasoning_summary_part", "summary_index")),
                text: ("reasoning_summary_text", "text"),
            },
            Item::Reasoning { .. } => {
                EventNames { part: content, text: ("reasoning_text", "text") }
            }
            _ => EventNames { part: content, text: ("output_text", "text") },
        }
    }

    /// The events of one `step`, each as its name after `response.` and its fields.
    fn events(&self, step: Step) -> Vec<(String, Value)> {
        let (Step::Opened(index) | Step::Grew(index, _) | Step::Closed(index)) = step;
        let item = &self.reply.items[index];
        let EventNames { part, text: (text_event, text_field) } = self.names(item);
        let placed = |field: &str, value: Value| {
            let mut fields =
                json!({"item_id": self.stem.item_id(index, item), "output_index": index});
            part.iter().for_each(|&(_, index_field)| fields[index_field] = 0.into());
            fields[field] = value;
            fields
        };
        let of_item = |stage, item| {
            Some((format!("output_item.{stage}"), json!({"output_index": index, "item": item})))
        };
        let of_part = |stage, text| {
            let fields = placed("part", json!(self.display.part(item, text)));
            part.map(|(event, _)| (format!("{event}.{stage}"), fields))
        };
        let of_text = |stage, field, text: &str| {
            let mut fields = placed(field, text.into());
            match item {
                Item::Message { .. } => fields["logprobs"] = json!([]),
                Item::Call { name, .. } if stage == "done" => fields["name"] = json!(name),
                _ => {}
            }
            Some((format!("{text_event}.{stage}"), fields))
        };
        let events = match step {
            Step::Opened(_) => {
                vec![of_item("added", self.item(index, Status::InProgress)), of_part("added", "")]
            }
            Step::Grew(_, bytes) => vec![of_text("delta", "delta", &item.text()[bytes])],
            Step::Closed(_) => vec![
                of_text("done", text_field, item.text()),
                of_part("done", item.text()),
                of_item("done", self.closed_item(index)),
            ],
        };
        events.into_iter().flatten().collect()
    }
}

impl Writer for ResponseWriter {
    type Whole = ResponseObject;

    fn push(&mut self, _: usize, event: Event) -> bool {
        self.reply.push(event)
    }

    fn chunk(&mut self, _: usize) -> Result<Frames> {
        if self.stream.count == 0 {
            // A reply that ended before its first chunk has been concluded for the store.
            let ResponseObject { status, output, usage, incomplete_details, .. } =
                &mut self.response;
            (*status, *output, *usage, *incomplete_details) =
                (Status::InProgress, Vec::new(), None, None);
            self.stream.send_response("response.created", &self.response)?;
            self.stream.send_response("response.in_progress", &self.response)?;
        }
        for step in self.reply.take_steps() {
            for (name, fields) in self.events(step) {
                self.stream.send(&format!("response.{name}"), fields)?;
            }
        }
        Ok(std::mem::take(&mut self.stream.unsent))
    }

    fn trailer(&mut self) -> Result<Frames> {
        self.conclude()?;
        let name = match self.response.status {
            Status::Completed => "response.completed",
            _ => "response.incomplete",
        };
        self.stream.send_response(name, &self.response)?;
        Ok(std::mem::take(&mut self.stream.unsent))
    }

    fn failure(&mut self, error: &ApiError) -> Result<Frames> {
        // The API's reference has the details in the event itself, but OpenAI's client raises only for an `error`.
        let details = error.details();
        let (code, message, param) = (details.code, &details.message, &details.param);
        self.stream.send(
            "error",
            json!({"code": code, "message": message, "param": param, "error": details}),
        )?;
        // A response's error has a closed set of codes.
        let code = if error.status.is_client_error() { "invalid_prompt" } else { "server_error" };
        self.response.status = Status::Failed;
        self.response.error = Some(json!({"code": code, "message": message}));
        self.stream.send_response("response.failed", &self.response)?;
        Ok(std::mem::take(&mut self.stream.unsent))
    }

    fn stored(&mut self) -> Result<Vec<(Entry, Vec<u8>)>> {
        let Some(mut conversation) = self.conversation.take() else { return Ok(Vec::new()) };
        self.conclude()?;
        write_lines(&mut conversation, &self.reply.items)?;
        let id = &self.response.id;
        let mut entries = vec![
            (Entry::Response(id.clone()), serde_json::to_vec(&self.response)?),
            (Entry::Conversation(id.clone()), conversation),
        ];
        for (index, item) in self.reply.items.iter().enumerate() {
            entries.push((Entry::Item(self.stem.item_id(index, item)), serde_json::to_vec(item)?));
        }
        Ok(entries)
    }

    fn whole(mut self) -> Result<ResponseObject> {
        self.conclude()?;
        Ok(self.response)
    }

    fn extra_bytes(&self) -> usize {
        self.echo_bytes + self.conversation.as_ref().map_or(0, Vec::capacity)
    }
}
