//! How an encoder's texts become Tokens: its maximum length, and whether they go through a chat template.

use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::modules::noted_config;
use crate::error::{InferenceError, Result};
use crate::hub::config::Config;
use crate::hub::files::TokenizerFiles;
use crate::hub::source::ModelSource;
use crate::model::architecture::Architecture;
use crate::model::head::Task;
use crate::model::kind::ModelKind;
use crate::text::{Chat, Tokenizer, tokenizer_class};

/// The most Tokens in a text for any encoder. A text's hidden states are all in memory at once.
const LONGEST_TEXT: usize = 32_768;

/// The words that Qwen3-Reranker was trained on.
const QWEN3_RERANKER_TEMPLATE: &str = concat!(
    "{% set has_instruction = messages[0].role == 'system' %}<|im_start|>system\n",
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. ",
    "Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: ",
    "{{ messages[0].content if has_instruction else ",
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n",
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n",
    // Jinja drops a template's last newline.
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n",
);

pub(crate) struct InputFormat {
    /// The most Tokens in an input, special ones included.
    pub longest: usize,
    /// Whether `max_seq_length` is set, which overrides the Tokenizer's `model_max_length`.
    has_own_length: bool,
    lowers_case: bool,
    /// Whether the Model gets `token_type_ids`, which tell the two texts of a pair apart.
    pub has_segments: bool,
    /// If set, texts to embed or rerank are messages for the chat template.
    pub messages: Option<MessageFormat>,
    is_decoder: bool,
}

/// How sentence-transformers calls a chat template.
#[derive(Default)]
pub(crate) struct MessageFormat {
    /// Whether a message's content is a list of parts, and not a string.
    is_structured: bool,
    variables: Map<String, Value>,
}

impl MessageFormat {
    /// The conversation for a text, or for a query with a `document`. A `prompt` is its system message.
    pub fn chat(&self, prompt: &str, text: &str, document: Option<&str>) -> Chat {
        let mut chat = Chat::new().add_generation_prompt(false);
        for (name, value) in &self.variables {
            chat = match name.as_str() {
                "add_generation_prompt" => chat.add_generation_prompt(*value == true),
                _ => chat.variable(name, value.clone()),
            };
        }
        let own = (if document.is_some() { "query" } else { "user" }, Some(text));
        let all =
            [("system", Some(prompt).filter(|text| !text.is_empty())), own, ("document", document)];
        for (role, text) in all.into_iter().filter_map(|(role, text)| Some((role, text?))) {
            let content = if self.is_structured {
                json!([{"type": "text", "text": text}])
            } else {
                text.into()
            };
            chat = chat.message_with(Map::from_iter([
                ("role".into(), role.into()),
                ("content".into(), content),
            ]));
        }
        chat
    }

    /// Whether the template renders both texts of a pair. An ordinary chat template drops them.
    pub fn shows_pairs(&self, tokenizer: &Tokenizer) -> bool {
        let rendered = tokenizer.render(&self.chat("", "probe_query", Some("probe_document")));
        rendered.is_ok_and(|text| text.contains("probe_query") && text.contains("probe_document"))
    }
}

impl InputFormat {
    pub(super) fn new(architecture: &Architecture, task: &Task) -> Self {
        let is_decoder = architecture.lm_head.is_some();
        let may_have_template =
            is_decoder && task.kind == ModelKind::Reranker && task.modules.is_none();
        Self {
            longest: architecture.limits.context.min(LONGEST_TEXT),
            has_own_length: false,
            lowers_case: false,
            has_segments: false,
            messages: may_have_template.then(MessageFormat::default),
            is_decoder,
        }
    }

    /// Whether the files of a generator's Tokenizer are needed.
    pub fn needs_template(&self) -> bool {
        self.is_decoder || self.messages.is_some()
    }

    pub(super) fn read_transformer_config(
        &mut self,
        source: &ModelSource,
        config: &Config,
        architecture: &Architecture,
        paths: &mut Vec<Option<PathBuf>>,
    ) -> Result<()> {
        let own = config.get::<String>("model_type")?.filter(|family| family == "distilbert");
        let mut families = ["bert", "roberta", "xlm-roberta"].into_iter().chain(own.as_deref());
        let read = |family| {
            noted_config(source, &format!("sentence_{family}_config.json"), paths).transpose()
        };
        let Some(input) = families.find_map(read).transpose()? else { return Ok(()) };
        let passed_on =
            "tokenizer_args processor_kwargs config_args config_kwargs model_args model_kwargs";
        for key in
            passed_on.split(' ').chain(["query_length", "document_length", "query_expansion"])
        {
            input.require_unset(key)?;
        }
        let processing = input.part(&["processing_kwargs"])?;
        if processing.entries().any(|(key, _)| key != "chat_template") {
            return Err(input.unsupported("processing_kwargs"));
        }
        input.choice(
            "transformer_task",
            &["feature-extraction", "sequence-classification", "text-generation"],
        )?;
        let modalities = input.part(&["modality_config"])?;
        modalities
            .part(&["text"])?
            .choice("method_output_name", &["last_hidden_state", "logits"])?;
        if modalities.mentions("message") {
            let format =
                modalities.part(&["message"])?.choice("format", &["flat", "structured"])?;
            let template = processing.part(&["chat_template"])?;
            for key in ["max_length", "truncation", "restore_suffix", "continue_final_message"] {
                if template.mentions(key) {
                    return Err(input.unsupported(key));
                }
            }
            let variables = processing.get("chat_template")?.unwrap_or_default();
            self.messages =
                Some(MessageFormat { is_structured: format == "structured", variables });
        }
        self.has_own_length = input.get::<usize>("max_seq_length")?.is_some();
        let most = if architecture.extrapolates { LONGEST_TEXT } else { self.longest };
        self.longest = most.min(input.size(&["max_seq_length"], self.longest)?);
        self.lowers_case = input.get("do_lower_case")? == Some(true);
        Ok(())
    }

    /// Configures the `tokenizer`, and takes its length limit and segment setting.
    pub(in crate::model) fn configure_tokenizer(
        &mut self,
        tokenizer: &mut Tokenizer,
        files: &TokenizerFiles,
        config: &Config,
        task: &Task,
    ) -> Result<()> {
        let settings = match self.needs_template() {
            true => tokenizer.configure(files, config, &[])?,
            false => tokenizer.read_settings(files, config)?,
        };
        self.has_segments = tokenizer_class::gives_segments(config, &settings)?;
        if self.lowers_case {
            tokenizer.lower_case()?;
        }
        let shows_pairs =
            self.messages.as_ref().is_some_and(|format| format.shows_pairs(tokenizer));
        if task.is_qwen3_reranker && task.kind == ModelKind::Reranker && !shows_pairs {
            tokenizer.set_template(QWEN3_RERANKER_TEMPLATE.into());
            self.messages = Some(MessageFormat::default());
        } else if tokenizer.chat_template().is_none()
            && self.messages.take().is_some()
            && task.modules.is_some()
        {
            let problem =
                "its texts go through a chat template, but it has none: copy the whole folder";
            return Err(InferenceError::ModelLoadingError(problem.into()));
        }
        settings.choice("truncation_side", &["right"])?;
        // Where there is no limit, this is 1e30.
        let limit = settings.get::<f64>("model_max_length")?.filter(|_| !self.has_own_length);
        self.longest = self.longest.min(limit.map_or(usize::MAX, |limit| limit as usize));
        let second = (task.kind == ModelKind::Reranker).then_some(&[][..]);
        match tokenizer.frame(&[], second)?.0.len() < self.longest {
            true => Ok(()),
            false => Err(InferenceError::ModelLoadingError(format!(
                "the Model's limit of {} Tokens leaves no room for a text: raise max_seq_length or model_max_length",
                self.longest
            ))),
        }
    }
}
