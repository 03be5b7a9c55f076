//! A conversation, and the checkpoint's Jinja template that makes a Prompt of it.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value};

use super::config::Config;
use super::files::{Files, read_text};
use crate::error::{InferenceError, Result};

const NAME: &str = "chat_template";

/// Instructions that one rendering may take: a second or so, and far more than real templates need.
const FUEL: u64 = 20_000_000;

/// Messages, to which the Model writes the assistant's next one.
///
/// ```
/// use vllm_inferencer::{Chat, Request};
///
/// let request = Request::new(Chat::new().message("user", "Name a colour."));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Chat {
    pub(crate) messages: Vec<Message>,
    variables: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Message {
    role: String,
    content: String,
}

impl Chat {
    /// A conversation with no messages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a message. The usual roles are `system`, `user` and `assistant`.
    pub fn message(mut self, role: &str, content: impl Into<String>) -> Self {
        self.messages.push(Message { role: role.into(), content: content.into() });
        self
    }

    /// Sets a variable of the template, such as Qwen3's `enable_thinking`. A request is refused if
    /// that is `messages`, `add_generation_prompt`, `tools` or `documents`.
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }
}

pub(super) struct Template {
    pub source: String,
    /// A template that does not compile costs the Model only its chat.
    compiled: Result<Environment<'static>, String>,
}

impl Template {
    /// From `chat_template.jinja`, else from the `settings` in `tokenizer_config.json`.
    pub fn find(files: &Files, settings: Option<&Config>) -> Result<Option<Self>> {
        if let Some(path) = &files.chat_template {
            // Python reads the file in text mode.
            return Ok(Some(Self::new(read_text(path)?.replace("\r\n", "\n"))));
        }
        let found: Value = settings.map_or(Ok(None), |file| file.get(NAME))?.unwrap_or_default();
        // Either the template, or several with their names.
        let default =
            found.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
        Ok(default
            .map_or(&found, |one| &one["template"])
            .as_str()
            .map(|source| Self::new(source.into())))
    }

    /// Sets Jinja up as transformers does.
    fn new(source: String) -> Self {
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
            jinja.add_template_owned(NAME, without_training_tags(&source))?;
            Ok::<_, Error>(jinja)
        };
        let compiled = compile().map_err(|error| error.to_string());
        if let Err(error) = &compiled {
            tracing::warn!("the chat template does not compile, so there is no chat: {error}");
        }
        Self { source, compiled }
    }

    pub fn render(&self, chat: &Chat, special_tokens: &BTreeMap<&str, String>) -> Result<String> {
        let jinja = self.compiled.as_ref().map_err(|error| {
            no_chat(&format!("a chat template that does not compile ({error})"))
        })?;
        let fixed: [(&str, minijinja::Value); 4] = [
            ("messages", Serde(&chat.messages).into()),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ];
        if let Some((name, _)) = fixed.iter().find(|(name, _)| chat.variables.contains_key(*name)) {
            let message = format!("the template variable {name} cannot be set: leave it out");
            return Err(InferenceError::invalid("chat_template_kwargs", message));
        }
        let special = special_tokens.iter().map(|(&role, text)| (role, text.as_str().into()));
        let variables =
            chat.variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into()));
        let context = minijinja::Value::from_pairs(special.chain(variables).chain(fixed));
        jinja.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            let message =
                format!("the Model's chat template fails on these messages: {cause:.500}");
            InferenceError::invalid("messages", message)
        })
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
pub(super) fn no_chat(what: &str) -> InferenceError {
    let message = format!("this Model has {what}: give it a Prompt::Text");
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
    }
}
