//! From the flags to what answers a job's rows.

use std::sync::Arc;

use serde_json::{Value, json};
use vllm_inferencer::{InferenceError, ModelKind, Request, Result, StructuredOutput};

use super::embedding::Embedding;
use super::entry::ModelName;
use super::generating::{CHAT_MAX_TOKENS, Generating};
use super::outcome::Answerer;
use crate::api::json::{self, Rest};
use crate::api::sampling::Given;
use crate::cli::args::Args;
use crate::cli::job_flags::Format;
use crate::cli::job_flags::Quotes;
use crate::cli::{embed, hints};
use crate::setup::Setup;

/// Rows read ahead, as a multiple of the batch: enough to keep it full while a long Generation holds up the output.
const READ_AHEAD: usize = 4;

pub struct Plan {
    pub answerer: Arc<dyn Answerer>,
    pub model: ModelName,
    pub description: String,
    /// How many rows may be under way.
    pub ahead: usize,
    /// As [`settings`], for what only the loaded Model can tell.
    pub settings: Rest,
    /// Whether the checkpoint has sampling settings of its own for a batch file's lines.
    pub recommends_sampling: bool,
}

/// The flags that decide a job's output, under the journal's keys.
pub fn settings(args: &Args) -> Result<Rest> {
    let (schema, regex, choice) = match args.form.read()? {
        Some(StructuredOutput::JsonSchema(schema)) => (Some(schema.to_string()), None, None),
        Some(StructuredOutput::Regex(regex)) => (None, Some(regex), None),
        Some(StructuredOutput::Choice(labels)) => (None, None, Some(labels)),
        _ => (None, None, None),
    };
    let own = json!({
        "json_schema": schema, "regex": regex, "choice": choice, "max_tokens": args.max_tokens,
        "prompt_column": args.job.prompt_column, "prompt_template": args.job.prompt_template,
        "literal_quotes": args.job.quotes == Some(Quotes::Literal),
        "chat": args.chat, "logprobs": args.logprobs, "embed": args.embed, "truncate": args.embed && args.truncate,
    });
    let groups = [
        json::fields_of(&own),
        json::fields_of(&args.setting),
        json::fields_of(&args.sampling),
        json::fields_of(&args.vectors),
    ];
    let false_as_null =
        |(key, value): (String, Value)| (key, if value == false { Value::Null } else { value });
    Ok(groups
        .into_iter()
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .map(false_as_null)
        .collect())
}

impl Plan {
    /// Loads the Model. `created` is there if the output is to be the same in every run. `chosen_limit` is
    /// the `--max-tokens` that the job was begun with, which only a retry may override.
    pub fn new(
        args: &Args,
        format: Format,
        created: Option<u64>,
        chosen_limit: Option<usize>,
    ) -> Result<Self> {
        let mut setup =
            args.models.one(if args.embed { ModelKind::Embedder } else { ModelKind::Generator })?;
        let options = &mut setup.options;
        let ahead = (READ_AHEAD * options.max_batch).min(1 << 16);
        // As many again, and a few, are on their way between the threads.
        (options.max_queue, options.queue_timeout) = (2 * ahead + 4, None);
        // Hashing the weights takes as long as loading them.
        let is_hashed = created.is_some() || format == Format::Batch;
        match args.embed {
            true => Self::embedding(args, setup, ahead, is_hashed),
            false => {
                Self::generating(args, setup, ahead, (is_hashed, created), format, chosen_limit)
            }
        }
    }

    fn embedding(args: &Args, setup: Setup, ahead: usize, is_hashed: bool) -> Result<Self> {
        let encoder = setup.loader.load_encoder()?;
        let system_fingerprint =
            is_hashed.then(|| encoder.system_fingerprint()).transpose()?.unwrap_or_default();
        let settings = json::fields_of(&json!({"model_fingerprint": system_fingerprint}))?;
        let model = ModelName::new(encoder.name(), encoder.revision());
        let (description, engine) = (encoder.to_string(), embed::start(args, &setup, encoder)?);
        let (defaults, truncates) = (args.vectors.clone(), args.truncate);
        let answerer =
            Arc::new(Embedding { setup, engine, defaults, truncates, system_fingerprint });
        Ok(Self { answerer, model, description, ahead, settings, recommends_sampling: false })
    }

    fn generating(
        args: &Args,
        setup: Setup,
        ahead: usize,
        (is_hashed, created): (bool, Option<u64>),
        format: Format,
        chosen_limit: Option<usize>,
    ) -> Result<Self> {
        let max_tokens = args.max_tokens.or(chosen_limit);
        let defaults = match args.chat {
            true => args.request("-")?.ceiling(max_tokens.or(Some(CHAT_MAX_TOKENS))),
            false => args.request("-")?.given(max_tokens, Request::max_tokens),
        };
        defaults.check_without_model(&setup.options)?;
        let (model, mut fingerprints) = (setup.loader.load()?, Vec::new());
        if is_hashed {
            fingerprints.push((None, model.system_fingerprint()?));
            for adapter in model.adapters() {
                fingerprints.push((
                    Some(adapter.name().to_owned()),
                    model.system_fingerprint_with(adapter)?,
                ));
            }
        }
        let name = ModelName::new(model.name(), model.revision());
        let (description, base) = (model.to_string(), setup.start_engine(model)?);
        let usual = args.models.default_engine(&base)?;
        // What is wrong with every row is said once.
        let probe = if args.chat {
            defaults.clone().prompt(args.setting.chat().message("user", "-"))
        } else {
            defaults.clone()
        };
        match usual
            .prepare(probe, 1)
            .and_then(|prepared| futures::executor::block_on(prepared.compiled()))
        {
            Err(
                error @ InferenceError::InvalidInput {
                    code: "no_chat_template" | "invalid_grammar",
                    ..
                },
            ) => return Err(error),
            _ if !args.chat && matches!(format, Format::Text | Format::Csv) => {
                hints::if_it_could_chat(&usual, "")
            }
            _ => {}
        }
        let usual_adapter = args.models.default_adapter().map(str::to_owned);
        let adapters = fingerprints.get(1..).filter(|adapters| !adapters.is_empty());
        let settings = json::fields_of(&json!({
            "model_fingerprint": fingerprints.first().map(|(_, fingerprint)| fingerprint),
            "adapter_fingerprints": adapters,
            "lora": usual_adapter,
            "max_tokens_limit": setup.options.ceiling_limit,
            "context_tokens": base.max_sequence_length(),
        }))?;
        let recommends_sampling = base.recommends_sampling();
        let answerer = Arc::new(Generating {
            setup,
            base,
            usual,
            defaults,
            max_tokens,
            has_chosen_limit: chosen_limit.is_some(),
            sampling: args.sampling.clone(),
            is_structured: args.form.is_given(),
            setting: args.chat.then(|| args.setting.clone()),
            labels: args.labels().map(Vec::from),
            is_repeatable: created.is_some(),
            created: created.unwrap_or_else(crate::api::clock::now),
            fingerprints,
            usual_adapter,
        });
        Ok(Self { answerer, model: name, description, ahead, settings, recommends_sampling })
    }
}
