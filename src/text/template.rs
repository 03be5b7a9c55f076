//! The checkpoint's Jinja template, which renders a conversation as a Prompt.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::chat::{Chat, Message, is_from};
use super::hermes;
use super::reply::calls::{ANNOUNCED, CallFormat, HERMES, ID_LENGTH, LLAMA, RAW_PYTHON, WRITTEN};
use super::tojson;
use super::tojson::LONGEST_OUTPUT;
use super::tools;
use super::tools::{Calling, ToolChoice};
use crate::error::Remedy::PlainPrompt;
use crate::error::{InferenceError, Result};
use crate::hub::config::Config;
use crate::hub::files::{TokenizerFiles, read_text};

const NAME: &str = "chat_template";

/// Instructions that one rendering may take: a second or so, and far more than real templates need.
const FUEL: u64 = 20_000_000;

/// Marks the end of a message that is to be continued. The space shows whether the template trims.
const CONTINUATION: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// The text of each special Token, by its name.
pub(crate) type SpecialTokens = BTreeMap<String, String>;

pub(crate) struct Template {
    pub source: String,
    /// A template that does not compile disables chat, but the Model still loads.
    compiled: Result<Environment<'static>, String>,
    /// The template to use instead when there are tools.
    for_tools: Option<Box<Self>>,
    capabilities: OnceLock<Capabilities>,
}

/// What a template does with tools, found by rendering probe conversations.
#[derive(Clone, Copy)]
struct Capabilities {
    lists_tools: bool,
    writes_calls: bool,
    takes_system_message: bool,
    /// `None` for a format that is not supported.
    format: Option<CallFormat>,
}

impl Template {
    /// From the template files, else from the `settings` in `tokenizer_config.json`.
    pub fn find(files: &TokenizerFiles, settings: &Config) -> Result<Option<Self>> {
        // Python reads the files in text mode.
        let read = |path: &PathBuf| read_text(path).map(|text| text.replace("\r\n", "\n"));
        let default = files.default_template.as_ref().or(files.chat_template.as_ref());
        let mut default = default.map(read).transpose()?;
        let mut for_tools = files.tool_use_template.as_ref().map(read).transpose()?;
        if default.is_none() {
            let found: Value = settings.get(NAME)?.unwrap_or_default();
            // Either the template, or several with their names.
            let named = |name: &str| {
                let one = found.as_array()?.iter().find(|one| one["name"] == name)?;
                one["template"].as_str()
            };
            default = found.as_str().or(named("default")).map(str::to_owned);
            for_tools = for_tools.or(named("tool_use").map(str::to_owned));
        }
        Ok(Self::of(default, for_tools))
    }

    /// From the source of the `default` template, and of the one `for_tools`.
    pub fn of(default: Option<String>, for_tools: Option<String>) -> Option<Self> {
        let for_tools = for_tools.map(Self::new).map(Box::new);
        default.map(|source| Self { for_tools, ..Self::new(source) })
    }

    /// Sets Jinja up as transformers does.
    pub fn new(source: String) -> Self {
        let compile = || {
            let mut jinja = Environment::new();
            jinja
                .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            jinja.set_fuel(Some(FUEL));
            jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
            jinja.add_test("iterable", |value: minijinja::Value| {
                !value.is_none() && value.try_iter().is_ok()
            });
            jinja.add_function("raise_exception", |message: String| -> Result<(), Error> {
                Err(Error::new(ErrorKind::InvalidOperation, message))
            });
            jinja.add_function("strftime_now", |format: &str| {
                jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
                    .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
            });
            jinja.add_filter("tojson", tojson::filter);
            jinja.add_template_owned(NAME, without_training_tags(&source))?;
            Ok::<_, Error>(jinja)
        };
        let compiled = compile().map_err(|error| error.to_string());
        if let Err(error) = &compiled {
            tracing::warn!("the chat template does not compile, so there is no chat: {error}");
        }
        Self { source, compiled, for_tools: None, capabilities: OnceLock::new() }
    }

    /// Whether the template, or its variant for tools, has `text` in it.
    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
            || self.for_tools.as_ref().is_some_and(|other| other.mentions(text))
    }

    /// Whether the template uses this `variable` without setting it.
    pub fn reads(&self, variable: &str) -> bool {
        let template = self.compiled.as_ref().ok().and_then(|jinja| jinja.get_template(NAME).ok());
        template.is_some_and(|template| template.undeclared_variables(false).contains(variable))
    }

    fn variant(&self, chat: &Chat) -> &Self {
        self.for_tools.as_deref().filter(|_| !chat.tools.is_empty()).unwrap_or(self)
    }

    fn capabilities(&self, special: &SpecialTokens) -> Capabilities {
        *self.capabilities.get_or_init(|| {
            let question = Chat::new().message("user", "a").tools([tools::probe()]);
            let function = json!({"name": "probe_tool", "arguments": {"x": "probe_value\n"}});
            let calls = json!([{"id": "a23456789", "type": "function", "function": function}]);
            let mut answered = question.clone().message("assistant", "");
            answered.messages[1].insert("tool_calls".into(), calls);
            let [listed, called] =
                [question, answered].map(|chat| self.run(&chat, special).unwrap_or_default());
            let (lists_tools, writes_calls) =
                (listed.contains("probe_tool"), called.contains("probe_value"));
            let shown = if writes_calls { &called } else { &listed };
            let is_written =
                |format: &CallFormat| called.contains(&format.header("probe_tool", "a23456789"));
            let announced = ANNOUNCED
                .into_iter()
                .find(|(sign, _)| !writes_calls && lists_tools && listed.contains(sign));
            let format = if shown.contains(r#""parameters": {"x": "probe_value"#) {
                Some(LLAMA)
            } else if is_written(&RAW_PYTHON) && called.contains("'probe_value\n'") {
                Some(RAW_PYTHON)
            } else if let Some(format) =
                WRITTEN.into_iter().find(is_written).or(announced.map(|(_, format)| format))
            {
                Some(format)
            } else {
                let is_hermes = shown.contains("<tool_call>") && shown.contains(r#""arguments""#);
                (is_hermes || !lists_tools && !writes_calls).then_some(HERMES)
            };
            let instructed = Chat::new().message("system", "probe_value").message("user", "a");
            let takes_system_message =
                self.run(&instructed, special).is_ok_and(|text| text.contains("probe_value"));
            Capabilities { lists_tools, writes_calls, takes_system_message, format }
        })
    }

    /// The calls that a reply to `chat` may make.
    pub fn calling(&self, chat: &Chat, special: &SpecialTokens) -> Result<Option<Calling>> {
        let tools = tools::callable(&chat.tools, &chat.tool_choice)?;
        if tools.is_empty() {
            return Ok(None);
        }
        let format = self.variant(chat).capabilities(special).format.ok_or_else(|| {
            let message = "tools cannot be called, since this Model's template has a format of calls \
                           that is not supported: leave them out, or set tool_choice to none";
            InferenceError::refused(Some("tools"), "unsupported_parameter", message)
        })?;
        let one_call = chat.one_call || matches!(chat.tool_choice, ToolChoice::Named(_));
        let is_parallel = !one_call && format.between.is_some();
        Ok(Some(Calling {
            format,
            tools,
            is_required: !matches!(
                chat.tool_choice,
                ToolChoice::Auto | ToolChoice::Allowed { is_required: false, .. }
            ),
            is_parallel,
        }))
    }

    pub fn render(&self, chat: &Chat, special: &SpecialTokens) -> Result<String> {
        let (template, mut adapted) = (self.variant(chat), chat.clone());
        let capabilities = || template.capabilities(special);
        let involves_tools =
            |message: &Message| is_from(message, "tool") || message.contains_key("tool_calls");
        if chat.messages.iter().any(involves_tools) {
            match (capabilities().writes_calls, capabilities().format) {
                (true, Some(format)) if format.has_ids() => {
                    adapted.messages.iter_mut().for_each(shorten_ids)
                }
                (true, _) => {}
                (false, Some(format)) if format != HERMES => {
                    adapted
                        .messages
                        .iter_mut()
                        .for_each(|message| hermes::write_calls(message, &format));
                }
                (false, _) => adapted.messages = hermes::spell_out(chat),
            }
        }
        if !chat.tools.is_empty()
            && chat.tool_choice != ToolChoice::None
            && !capabilities().lists_tools
        {
            let role = if capabilities().takes_system_message { "system" } else { "user" };
            hermes::describe(&chat.tools, role, &mut adapted.messages);
        }
        if !chat.continues {
            return template.run(&adapted, special);
        }
        let refusal = |problem| {
            InferenceError::invalid(
                "continue_final_message",
                format!("continue_final_message {problem}"),
            )
        };
        if chat.generation_prompt == Some(true) {
            return Err(refusal("and add_generation_prompt are both true: drop one"));
        }
        match adapted.messages.last_mut().and_then(|last| last.get_mut("content")) {
            Some(Value::String(content)) => content.push_str(CONTINUATION),
            _ => return Err(refusal("needs a last message with text")),
        }
        let text = template.run(&adapted, special)?;
        let end = text.rfind(CONTINUATION.trim_end());
        let (before, after) =
            text.split_at(end.ok_or(refusal("fails, since the template drops that message"))?);
        Ok(if after.starts_with(CONTINUATION) { before } else { before.trim_end() }.into())
    }

    fn run(&self, chat: &Chat, special: &SpecialTokens) -> Result<String> {
        let jinja = self.compiled.as_ref().map_err(|error| {
            no_chat(&format!("a chat template that does not compile ({error})"))
        })?;
        let or_none = |list: &[Value]| Serde(Some(list).filter(|list| !list.is_empty())).into();
        let fixed: [(&str, minijinja::Value); 4] = [
            ("messages", Serde(&chat.messages).into()),
            ("add_generation_prompt", chat.generation_prompt.unwrap_or(!chat.continues).into()),
            ("tools", or_none(&chat.tools)),
            ("documents", or_none(&chat.documents)),
        ];
        if let Some((name, _)) = fixed.iter().find(|(name, _)| chat.variables.contains_key(*name)) {
            let message = format!("the template variable {name} cannot be set: leave it out");
            return Err(InferenceError::invalid("chat_template_kwargs", message));
        }
        let special = special.iter().map(|(name, text)| (name.as_str(), text.as_str().into()));
        let variables =
            chat.variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into()));
        let context = minijinja::Value::from_pairs(special.chain(variables).chain(fixed));
        let mut output = Bounded(Vec::new());
        let written = jinja
            .get_template(NAME)
            .and_then(|template| template.render_captured_to(context, &mut output).map(drop));
        written.map(|()| String::from_utf8_lossy(&output.0).into()).map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::WriteFailure => {
                    format!("its output is over {} MiB", LONGEST_OUTPUT >> 20)
                }
                _ => error.detail().map_or_else(|| error.to_string(), str::to_owned),
            };
            let message =
                format!("the Model's chat template fails on these messages: {cause:.500}");
            InferenceError::invalid("messages", message)
        })
    }
}

/// Replaces each id of a call that Mistral's templates would refuse by a hash of it.
fn shorten_ids(message: &mut Message) {
    let shorten = |id: &mut Value| {
        let text = id.as_str().unwrap_or_default();
        if text.len() != ID_LENGTH || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            *id = hex::encode(Sha256::digest(text))[..ID_LENGTH].into();
        }
    };
    if is_from(message, "tool") {
        shorten(message.entry("tool_call_id").or_insert(Value::Null));
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter(|call| call.is_object()).for_each(|call| shorten(&mut call["id"]));
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(LONGEST_OUTPUT - self.0.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// transformers adds a `generation` block, which only marks what to train on.
fn without_training_tags(source: &str) -> String {
    let retag = |tag: &str| match tag
        .split_once("%}")
        .map(|(inside, _)| inside.trim_matches([' ', '-', '+']))
    {
        Some("generation") => tag.replacen("generation", "if true", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endif", 1),
        _ => tag.to_owned(),
    };
    source.split("{%").map(retag).collect::<Vec<_>>().join("{%")
}

/// The error for a Model that has `what` instead of a working template.
pub(crate) fn no_chat(what: &str) -> InferenceError {
    let message = format!("this Model has {what}: give it {PlainPrompt}");
    InferenceError::refused(Some("messages"), "no_chat_template", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        Template::new(source.into()).render(&Chat::new().message("user", "Hi"), &BTreeMap::new())
    }

    #[test]
    fn a_template_can_tell_the_date() {
        assert!(render("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() > 2000);
    }

    #[test]
    fn none_is_not_iterable_and_a_message_starts_with_its_role() {
        assert_eq!(
            render("{{ 1 if tools is iterable else messages[0] | first }}").unwrap(),
            "role"
        );
    }

    #[test]
    fn a_broken_or_endless_template_is_an_error() {
        let message = |source| render(source).unwrap_err().to_string();
        assert!(message("{% if %}").contains("does not compile"));
        assert!(message("{{ raise_exception('No ' + messages[0].role) }}").ends_with("No user"));
        let endless =
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        assert!(message(endless).contains("fuel"));
        assert!(
            message("{% for a in range(20) %}{{ 'a' * 1000000 }}{% endfor %}").contains("16 MiB")
        );
    }

    #[test]
    fn tojson_writes_what_python_does() {
        let value = r#"{"b": "it's a<b é", "a": [1.0, 1e-7, 1e16, none, {}]}"#;
        let written = |options| render(&format!("{{{{ {value} | tojson({options}) }}}}")).unwrap();
        assert_eq!(written(""), r#"{"b": "it's a<b é", "a": [1.0, 1e-07, 1e+16, null, {}]}"#);
        assert_eq!(
            written("ensure_ascii=true, sort_keys=true, separators=(',', ':')"),
            r#"{"a":[1.0,1e-07,1e+16,null,{}],"b":"it's a<b \u00e9"}"#
        );
        assert_eq!(
            render("{{ {'a': [1, 2]} | tojson(indent=1) }}").unwrap(),
            "{\n \"a\": [\n  1,\n  2\n ]\n}"
        );
    }
}
