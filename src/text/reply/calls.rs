//! The formats of tool calls, as data for one grammar builder and one parser.
//!
//! A reply's calls are: an opening, `lead`, the name, `middle`, the arguments, `closing`; then for each
//! further call `between` and the same from `lead` on; and last `ending`.

use serde_json::Value;

use super::syntax::{GEMMA, JSON, KEYWORDS, PARAMETERS, RAW_KEYWORDS, Syntax, UNORDERED_JSON};

/// In `middle` or `closing`, this stands for a call's id.
pub(crate) const ID: &str = "{id}";

/// Mistral's templates insist on ids of this many letters and digits.
pub(crate) const ID_LENGTH: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CallFormat {
    /// The texts that begin the first call, the usual one first. Anything else is content.
    pub openings: &'static [&'static str],
    /// Whether a call may follow content.
    pub is_anywhere: bool,
    pub lead: &'static str,
    /// The name follows the first of these in the text from an opening, or from the last call's arguments, on.
    pub before_name: &'static [&'static str],
    pub middle: &'static str,
    pub syntax: &'static Syntax,
    pub closing: &'static str,
    /// `None` if a reply has only one call. A leading newline stands for up to two, or none.
    pub between: Option<&'static str>,
    pub ending: &'static str,
    /// Whether a little other text may follow the calls. A small Model that was not trained on tools seldom
    /// stops after its calls, and would invent more if only calls were allowed.
    pub has_trailer: bool,
}

const NAME: &str = r#""name": ""#;

/// `<tool_call>`, an object with `name` and `arguments`, and `</tool_call>`. Qwen3 and Granite 4 use it too.
pub(crate) const HERMES: CallFormat = CallFormat {
    openings: &["<tool_call>\n{", "<tool_call>{", "<tool_call> {"],
    is_anywhere: true,
    lead: NAME,
    before_name: &[NAME],
    middle: r#"", "arguments": "#,
    syntax: &JSON,
    closing: "}\n</tool_call>",
    between: Some("\n<tool_call>\n{"),
    ending: "",
    has_trailer: true,
};

/// The whole reply is an object with `name` and `parameters`. It has more openings: see [`ReplyFormat`](super::format::ReplyFormat).
pub(crate) const LLAMA: CallFormat = CallFormat {
    openings: &["{"],
    is_anywhere: false,
    middle: r#"", "parameters": "#,
    closing: "}",
    between: None,
    has_trailer: false,
    ..HERMES
};

/// Qwen3.5's, Qwen3-Coder's and LFM3's.
const FUNCTION_TAGS: CallFormat = CallFormat {
    openings: &["<tool_call>"],
    lead: "\n<function=",
    before_name: &["<function="],
    middle: ">\n",
    syntax: &PARAMETERS,
    closing: "\n</tool_call>",
    between: Some("\n<tool_call>"),
    has_trailer: false,
    ..HERMES
};

const GEMMA_4: CallFormat = CallFormat {
    openings: &["<|tool_call>"],
    lead: "call:",
    before_name: &["call:"],
    middle: "",
    syntax: &GEMMA,
    closing: "<tool_call|>",
    between: Some("<|tool_call>"),
    ..FUNCTION_TAGS
};

/// LFM2's list of Python calls.
const PYTHON: CallFormat = CallFormat {
    openings: &["<|tool_call_start|>["],
    lead: "",
    before_name: &["[", ", "],
    middle: "",
    syntax: &KEYWORDS,
    closing: "",
    between: Some(", "),
    ending: "]<|tool_call_end|>",
    ..FUNCTION_TAGS
};

pub(crate) const RAW_PYTHON: CallFormat = CallFormat { syntax: &RAW_KEYWORDS, ..PYTHON };

/// Granite 3's list of objects.
const GRANITE_3: CallFormat = CallFormat {
    openings: &["<|tool_call|>["],
    lead: r#"{"name": ""#,
    syntax: &UNORDERED_JSON,
    closing: "}",
    between: Some(", "),
    ending: "]",
    has_trailer: false,
    ..HERMES
};

const MISTRAL_LIST: CallFormat =
    CallFormat { openings: &["[TOOL_CALLS]["], closing: r#", "id": "{id}"}"#, ..GRANITE_3 };

const MISTRAL: CallFormat = CallFormat {
    openings: &["[TOOL_CALLS]"],
    lead: "",
    before_name: &["[TOOL_CALLS]"],
    middle: "[ARGS]",
    closing: "",
    between: Some("[TOOL_CALLS]"),
    ending: "",
    ..GRANITE_3
};

/// The formats that are known by how a template writes a call.
pub(crate) const WRITTEN: [CallFormat; 8] = [
    FUNCTION_TAGS,
    GEMMA_4,
    PYTHON,
    GRANITE_3,
    MISTRAL,
    CallFormat { middle: "[CALL_ID]{id}[ARGS]", ..MISTRAL },
    MISTRAL_LIST,
    CallFormat { openings: &["[TOOL_CALLS] ["], ..MISTRAL_LIST },
];

/// The formats of templates that list tools but write no calls, each with words that come with the list.
pub(crate) const ANNOUNCED: [(&str, CallFormat); 2] =
    [("List of tools: ", PYTHON), ("<|tool_call|>", GRANITE_3)];

impl CallFormat {
    pub fn has_ids(&self) -> bool {
        self.middle.contains(ID) || self.closing.contains(ID)
    }

    /// What comes right before the arguments.
    pub fn before_arguments(&self) -> &'static str {
        self.middle.rsplit(ID).next().unwrap_or_default()
    }

    /// How a call of the tool `name` begins, up to its arguments.
    pub fn header(&self, name: &str, id: &str) -> String {
        format!("{}{}{name}{}", self.openings[0], self.lead, self.middle.replace(ID, id))
    }

    /// The text of `calls`, each with its name and its arguments.
    pub fn write(&self, calls: &[(&str, &Value)]) -> String {
        let call = |(name, arguments): &(&str, &Value)| {
            let [middle, closing] =
                [self.middle, self.closing].map(|text| text.replace(ID, &"0".repeat(ID_LENGTH)));
            // A name from a chat's history may have any characters.
            let name = Value::from(*name).to_string();
            let name = &name[1..name.len() - 1];
            format!("{}{name}{middle}{}{closing}", self.lead, self.syntax.write(arguments))
        };
        let between = self.between.unwrap_or_default();
        format!(
            "{}{}{}",
            self.openings[0],
            Vec::from_iter(calls.iter().map(call)).join(between),
            self.ending
        )
    }
}
