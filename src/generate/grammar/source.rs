//! The grammar of a whole reply: reasoning, then content or calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::structured::StructuredOutput;
use crate::error::InferenceError;
use crate::generate::reply::format::{
    Continuation, END_THINK, NAME, Reasoning, ReplyFormat, THINK,
};
use crate::model::{CallFormat, Calling};

/// Calls in one reply. A small Model may otherwise repeat a call until the context is full.
const MOST_CALLS: usize = 16;

/// A part of a grammar that the user wrote.
pub(crate) struct Part {
    /// The field that it came from.
    pub param: &'static str,
    /// What an error calls it.
    pub title: String,
    pub grammar: GrammarWithLexer,
}

pub(crate) struct Source {
    /// The rules that join the parts, unless there is only the content.
    frame: Option<String>,
    pub parts: Vec<Part>,
}

impl Part {
    fn new(
        param: &'static str,
        title: impl Into<String>,
        name: &str,
        grammar: GrammarWithLexer,
    ) -> Self {
        Self {
            param,
            title: title.into(),
            grammar: GrammarWithLexer { name: Some(name.into()), ..grammar },
        }
    }

    fn content(structured: &StructuredOutput) -> Self {
        let (title, grammar) = match structured {
            StructuredOutput::JsonObject => {
                ("the JSON Schema", json_grammar(&json!({"type": "object"})))
            }
            StructuredOutput::JsonSchema(schema) => ("the JSON Schema", json_grammar(schema)),
            StructuredOutput::Regex(regex) => ("the regex", GrammarWithLexer::from_regex(regex)),
            StructuredOutput::Choice(texts) => {
                let rule = format!(
                    "start: CHOICE\nCHOICE: {}",
                    one_of(texts.iter().map(|text| quoted(text)))
                );
                ("the choice", GrammarWithLexer::from_lark(rule))
            }
            StructuredOutput::Lark(rules) => {
                ("the grammar", GrammarWithLexer::from_lark(rules.clone()))
            }
        };
        Self::new("structured_outputs", title, "content", grammar)
    }

    pub fn refusal(&self, problem: impl std::fmt::Display) -> InferenceError {
        InferenceError::refused(
            Some(self.param),
            "invalid_grammar",
            format!("{} {problem}", self.title),
        )
    }
}

/// JSON gets one space after `,` and `:`, and no other. So a Model cannot pad for ever, and all that
/// stands between two values is forced.
fn json_grammar(schema: &Value) -> GrammarWithLexer {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    GrammarWithLexer::from_json_schema(schema)
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn one_of(options: impl Iterator<Item = String>) -> String {
    options.collect::<Vec<_>>().join(" | ")
}

impl Source {
    /// `None` if nothing constrains the reply.
    pub fn of(format: &ReplyFormat, structured: Option<&StructuredOutput>) -> Option<Self> {
        let mut parts = Vec::from_iter(structured.map(Part::content));
        for (at, tool) in format.calling.iter().flat_map(|calling| &calling.tools).enumerate() {
            let title = format!("the schema of tools[{}] ({})", tool.index, tool.name);
            parts.push(Part::new(
                "tools",
                title,
                &format!("arguments{at}"),
                json_grammar(&tool.parameters),
            ));
        }
        let is_framed = format.calling.is_some() || format.reasoning != Reasoning::None;
        (!parts.is_empty()).then(|| Self { frame: is_framed.then(|| frame(format)), parts })
    }

    pub fn grammar(&self) -> TopLevelGrammar {
        let parts = self.parts.iter().map(|part| part.grammar.clone());
        let frame = self.frame.clone().map(GrammarWithLexer::from_lark);
        TopLevelGrammar { grammars: frame.into_iter().chain(parts).collect(), max_tokens: None }
    }
}

/// A `[lazy]` rule ends at its first match, which is where the reply's parser looks too.
fn frame(format: &ReplyFormat) -> String {
    let (blanks, gap) = if format.is_strict() { ("", r#""\n\n""#) } else { ("/[ \\n]*/", "") };
    let start = match format.reasoning {
        Reasoning::None => "body".into(),
        Reasoning::Optional => format!("body | think thought {gap} body"),
        Reasoning::Begun => format!("thought {gap} body"),
    };
    let mut rules = vec![
        format!("start: {start}"),
        "TEXT: /(?s:.*)/".into(),
        format!("think[lazy]: {blanks} {}", quoted(THINK)),
        format!("thought[lazy]: TEXT {}", quoted(END_THINK)),
    ];
    let content = if format.is_structured { "@content" } else { "TEXT" };
    let mut bodies = Vec::from_iter((!format.must_call()).then(|| content.to_owned()));
    if let Some(calling) = &format.calling {
        let before = if format.calls_anywhere() { "TEXT" } else { blanks };
        for (at, opening) in format.openings().iter().enumerate() {
            rules.push(format!("opening{at}[lazy]: {before} {}", quoted(&opening.text)));
            bodies.push(match opening.then {
                Continuation::Object => format!(r#"opening{at} "{{" members more"#),
                Continuation::Members => format!("opening{at} members more"),
                Continuation::Arguments(tool) => format!("opening{at} arguments{tool} more"),
            });
        }
        rules.extend(call_rules(format, calling));
    }
    rules.push(format!("body: {}", bodies.join(" | ")));
    rules.join("\n")
}

fn call_rules(format: &ReplyFormat, calling: &Calling) -> Vec<String> {
    let closing =
        quoted(if calling.format == CallFormat::Hermes { "}\n</tool_call>" } else { "}" });
    let tools = || calling.tools.iter().enumerate();
    let named =
        tools().map(|(at, tool)| format!("{} arguments{at}", quoted(&format!("{}\"", tool.name))));
    // A small Model seldom ends after its calls. If it writes anything but another, that ends the reply
    // soon, and is dropped. Held to calls, it would make up more of them.
    let more = format!(r#"(next "\n{{" members){{0,{}}} /(?s:.{{0,16}})/"#, MOST_CALLS - 1);
    let next = r"next[lazy]: /\n{0,2}<tool_call>/".to_owned();
    let key = quoted(format.before_arguments());
    let arguments = tools().map(|(at, _)| format!("arguments{at}: {key} @arguments{at} {closing}"));
    let more = format!("more: {}", if calling.is_parallel { &more } else { r#""""# });
    arguments
        .chain([format!("members: {} ({})", quoted(NAME), one_of(named)), next, more])
        .collect()
}
