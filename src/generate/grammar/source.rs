//! The grammar of a whole reply: reasoning, then content or calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde::Serialize;
use serde_json::{Value, json};

use super::schema::{self, lexeme, one_of, quoted, validator};
use super::structured::StructuredOutput;
use crate::error::{InferenceError, Result};
use crate::text::Calling;
use crate::text::reply::calls::{ID, ID_LENGTH};
use crate::text::reply::format::{Continuation, Reasoning, ReplyFormat};
use crate::text::reply::syntax::{JSON, Syntax};
use crate::text::{ReplyParser, ReplyPart};

/// The most tool calls in one reply. A small Model may otherwise repeat a call until the context is full.
const MOST_CALLS: usize = 16;

/// One user-supplied part of a grammar: the content's form, or a tool's argument schema.
#[derive(Clone, Serialize)]
pub(crate) struct Part {
    /// The part's name in error messages.
    title: String,
    /// The tool whose arguments the part describes. `None` for the content.
    tool: Option<String>,
    form: Form,
    /// How a schema's values are spelled.
    #[serde(serialize_with = "by_its_fields")]
    syntax: &'static Syntax,
}

fn by_its_fields<S: serde::Serializer>(syntax: &Syntax, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{syntax:?}"))
}

#[derive(Clone, Serialize)]
enum Form {
    /// A strict schema is also validated after generation. A non-strict one only guides decoding.
    Schema {
        schema: Value,
        is_strict: bool,
    },
    Choice(Vec<String>),
    Lark(String),
}

#[derive(Serialize)]
pub(crate) struct GrammarSource {
    /// The Lark rules that join the parts. `None` if there is only content.
    frame: Option<String>,
    /// The content's part, if there is one, then each tool's.
    pub parts: Vec<Part>,
}

impl Part {
    fn content(structured: &StructuredOutput) -> Self {
        let strict = |schema| ("the JSON Schema", Form::Schema { schema, is_strict: true });
        let (title, form) = match structured {
            StructuredOutput::JsonObject => strict(json!({"type": "object"})),
            StructuredOutput::JsonSchema(schema) => strict(schema.clone()),
            StructuredOutput::Regex(regex) => {
                ("the regex", Form::Lark(format!("start: /{}/", regex_to_lark(regex, "d"))))
            }
            StructuredOutput::Choice(texts) => ("the choice", Form::Choice(texts.clone())),
            StructuredOutput::Lark(rules) => ("the grammar", Form::Lark(rules.clone())),
        };
        Self { title: title.into(), tool: None, form, syntax: &JSON }
    }

    /// The part as Lark. Lowering a schema aborts once `is_wanted` returns false.
    pub fn lark(&self, is_wanted: &dyn Fn() -> bool) -> Result<String> {
        match &self.form {
            Form::Schema { schema, is_strict } => {
                schema::to_lark(schema, self.syntax, *is_strict, is_wanted).map_err(|refusal| {
                    let (place, problem) = (refusal.place, refusal.problem);
                    self.refusal(format_args!("cannot be used at #{place:.300}: {problem:.600}"))
                })
            }
            Form::Choice(texts) => Ok(format!(
                "start: CHOICE\nCHOICE: {}",
                one_of(texts.iter().map(|text| quoted(text)))
            )),
            Form::Lark(rules) => Ok(rules.clone()),
        }
    }

    /// The any-object fallback for a non-strict tool whose schema is unusable. `None` for other parts.
    pub fn loosened(&self) -> Option<Self> {
        let any_object = Form::Schema { schema: json!({"type": "object"}), is_strict: false };
        matches!(self.form, Form::Schema { is_strict: false, .. })
            .then(|| Self { form: any_object, ..self.clone() })
    }

    pub fn is_schema(&self) -> bool {
        matches!(self.form, Form::Schema { .. })
    }

    fn strict_schema(&self) -> Option<&Value> {
        if let Form::Schema { schema, is_strict: true } = &self.form { Some(schema) } else { None }
    }

    pub fn refusal(&self, problem: impl std::fmt::Display) -> InferenceError {
        let param = if self.tool.is_some() { "tools" } else { "structured_outputs" };
        InferenceError::refused(Some(param), "invalid_grammar", format!("{} {problem}", self.title))
    }
}

impl GrammarSource {
    /// `None` if nothing constrains the reply.
    pub fn of(format: &ReplyFormat, structured: Option<&StructuredOutput>) -> Option<Self> {
        let syntax = format.calling.as_ref().map_or(&JSON, |calling| calling.format.syntax);
        let tools = format.calling.iter().flat_map(|calling| &calling.tools).map(|tool| Part {
            syntax,
            title: format!("the schema of tools[{}] ({})", tool.index, tool.name),
            tool: Some(tool.name.clone()),
            form: Form::Schema { schema: tool.parameters.clone(), is_strict: tool.is_strict },
        });
        let parts = Vec::from_iter(structured.map(Part::content).into_iter().chain(tools));
        let is_framed = format.calling.is_some() || format.reasoning != Reasoning::None;
        (!parts.is_empty()).then(|| Self { frame: is_framed.then(|| frame(format)), parts })
    }

    /// The whole grammar, given the Lark of each part.
    pub fn grammar(&self, larks: &[String]) -> TopLevelGrammar {
        let first_tool = usize::from(self.parts[0].tool.is_none());
        let named = |(at, lark): (usize, &String)| GrammarWithLexer {
            name: Some(
                at.checked_sub(first_tool).map_or("content".into(), |at| format!("arguments{at}")),
            ),
            ..GrammarWithLexer::from_lark(lark.clone())
        };
        let frame = self.frame.clone().map(GrammarWithLexer::from_lark);
        let grammars = frame.into_iter().chain(larks.iter().enumerate().map(named)).collect();
        TopLevelGrammar { grammars, max_tokens: None }
    }

    /// The labels, if the content is a choice.
    pub fn labels(&self) -> Option<&[String]> {
        if let Form::Choice(labels) = &self.parts[0].form { Some(labels) } else { None }
    }

    pub fn has_strict_schema(&self) -> bool {
        self.parts.iter().any(|part| part.strict_schema().is_some())
    }

    /// Fails with `schema_not_met` if the content or a call in a finished `completion` breaks its
    /// schema. A truncated call is not checked, since the reply then ends with `length`.
    pub fn validate(&self, mut parser: ReplyParser, completion: &str) -> Result<()> {
        let mut answers = vec![(None, String::new())];
        for part in parser.push(completion).into_iter().chain(parser.finish()) {
            match (part, answers.last_mut()) {
                (ReplyPart::Call(tool), _) => answers.push((Some(tool), String::new())),
                (ReplyPart::Content(text) | ReplyPart::Arguments(text), Some((_, json))) => {
                    *json += &text
                }
                _ => {}
            }
        }
        for (tool, json) in answers.iter().skip(parser.calls().min(1)).filter(|_| !parser.is_cut())
        {
            if let Some(part) = self.parts.iter().find(|part| part.tool == *tool)
                && let Some(cause) =
                    part.strict_schema().and_then(|schema| validator::violation(schema, json))
            {
                let message = format!(
                    "the answer does not meet {}: {cause}. Ask for that in the Prompt, or sample another answer",
                    part.title
                );
                return Err(InferenceError::refused(None, "schema_not_met", message));
            }
        }
        Ok(())
    }
}

/// The Lark that joins the parts. A `[lazy]` rule ends at its first match, as the [`ReplyParser`] does.
fn frame(format: &ReplyFormat) -> String {
    let (blanks, gap) = if format.is_strict() {
        ("", lexemes(format.tags.gap))
    } else {
        ("/[ \\n]*/", String::new())
    };
    let start = match format.reasoning {
        Reasoning::None => "body".into(),
        Reasoning::Optional => format!("body | think thought {gap} body"),
        Reasoning::Begun => format!("thought {gap} body"),
    };
    let mut rules = vec![
        format!("start: {start}"),
        "TEXT: /(?s:.*)/".into(),
        format!("think[lazy]: {blanks} {}", quoted(format.tags.open)),
        format!("thought[lazy]: TEXT {}", quoted(format.tags.close)),
    ];
    let content = if format.is_structured { "@content" } else { "TEXT" };
    let mut bodies = Vec::from_iter((!format.must_call()).then(|| content.to_owned()));
    if let Some(calling) = &format.calling {
        let before = if format.calls_anywhere() { "TEXT" } else { blanks };
        for (at, opening) in format.openings().iter().enumerate() {
            rules.push(format!("opening{at}[lazy]: {before} {}", quoted(&opening.text)));
            bodies.push(match opening.then {
                Continuation::Opening => {
                    format!("opening{at} {} call more", quoted(calling.format.openings[0]))
                }
                Continuation::Lead => format!("opening{at} call more"),
                Continuation::Quote(tool) => {
                    format!(
                        "opening{at} {} arguments{tool} more",
                        quoted(&calling.format.middle[1..])
                    )
                }
            });
        }
        rules.extend(call_rules(calling));
    }
    rules.push(format!("body: {}", bodies.join(" | ")));
    rules.join("\n")
}

/// Fixed text that may hold a call's [`ID`], as Lark.
fn lexemes(text: &str) -> String {
    Vec::from_iter(text.split(ID).map(lexeme)).join(&format!(" /[a-zA-Z0-9]{{{ID_LENGTH}}}/ "))
}

fn call_rules(Calling { format, tools, is_parallel, .. }: &Calling) -> Vec<String> {
    let (lead, middle) = (lexemes(format.lead), lexemes(format.middle));
    let named = tools
        .iter()
        .enumerate()
        .map(|(at, tool)| format!("{} {middle} arguments{at}", quoted(&tool.name)));
    let arguments = (0..tools.len())
        .map(|at| format!("arguments{at}: @arguments{at} {}", lexemes(format.closing)));
    let mut rules = Vec::from_iter(arguments.chain([format!("call: {lead} ({})", one_of(named))]));
    let mut more = lexemes(format.ending);
    if let Some(between) = format.between.filter(|_| *is_parallel) {
        let (has_newlines, between) = (between.starts_with('\n'), between.trim_start_matches('\n'));
        // The tag alone commits the Model to another call.
        let (tag, rest) = between.split_at(between.find('>').map_or(between.len(), |at| at + 1));
        rules.push(format!(
            "next[lazy]: {} {}",
            if has_newlines { r"/\n{0,2}/" } else { "" },
            quoted(tag)
        ));
        // A trailer ends the reply, and is dropped.
        let trailer = if format.has_trailer { "/(?s:.{0,16})/" } else { "" };
        more = format!("(next {} call){{0,{}}} {more} {trailer}", lexeme(rest), MOST_CALLS - 1);
    }
    rules.push(format!("more: {}", if more.is_empty() { r#""""# } else { &more }));
    rules
}
