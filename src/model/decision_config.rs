//! A checkpoint's settings for decisions: `decision.json` and `decision_template.jinja`.

use std::collections::BTreeMap;

use crate::error::{InferenceError, Result};
use crate::hub::config::Config;
use crate::hub::files::read_text;
use crate::hub::source::ModelSource;

/// The files of heads that read hidden states, and not the labels' logits.
const OTHER_HEADS: [&str; 4] =
    ["head.safetensors", "readout.safetensors", "decision_config.json", "judge_config.json"];

#[derive(Clone, Debug, Default)]
pub(crate) struct DecisionConfig {
    /// By the question's type.
    pub labels: BTreeMap<String, Vec<String>>,
    pub temperature: BTreeMap<String, f64>,
    /// Jinja that renders the whole Prompt.
    pub template: Option<String>,
    /// Whether the template gets a yes-or-no question's options with `false` first.
    pub is_false_first: bool,
    /// Whether the template keeps control Tokens out of a request's text by itself.
    pub escapes_itself: bool,
    /// The subfolder of a LoRA adapter that decisions need.
    pub adapter: Option<String>,
}

impl DecisionConfig {
    /// `None` if the checkpoint says nothing of decisions.
    pub(super) fn read(source: &ModelSource) -> Result<Option<Self>> {
        if let Some(name) = OTHER_HEADS.into_iter().find(|name| source.has(name) == Some(true)) {
            let message = format!(
                "{source} has a decision head of its own, {name}, which is not supported: use a Model that answers \
                 with its labels' logits, as any chat Model does"
            );
            return Err(InferenceError::refused(Some("model"), "wrong_model_kind", message));
        }
        let settings =
            source.file_if_known("decision.json")?.map(|path| Config::read(&path)).transpose()?;
        let template = source
            .file_if_known("decision_template.jinja")?
            .map(|path| read_text(&path))
            .transpose()?;
        if settings.is_none() && template.is_none() {
            return Ok(None);
        }
        let settings = settings.unwrap_or_default();
        let order: Vec<String> =
            settings.get("noul_options")?.unwrap_or_else(|| vec!["true".into(), "false".into()]);
        if order != ["true", "false"] && order != ["false", "true"] {
            return Err(settings.error("noul_options must list true and false"));
        }
        let temperature: BTreeMap<String, f64> = settings.get("temperature")?.unwrap_or_default();
        if temperature.values().any(|&value| value < 1e-6) {
            return Err(settings.error("each temperature must be a positive number"));
        }
        Ok(Some(Self {
            labels: settings.get("labels")?.unwrap_or_default(),
            temperature,
            // Python reads the file in text mode.
            template: template
                .map(|text| text.replace("\r\n", "\n"))
                .or(settings.get("chat_template")?),
            is_false_first: order[0] == "false",
            escapes_itself: settings.get("sanitize_control_tokens")? == Some(false),
            adapter: settings.get("adapter")?,
        }))
    }
}
