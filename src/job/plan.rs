//! From the flags to what answers a job's rows.

use std::sync::Arc;

use futures::executor::block_on;
use serde_json::{Value, json};
use vllm_inferencer::{
    Chat, Drafts, Engine, InferenceError, ModelKind, Request, Result, StructuredOutput,
};

use super::deciding::Deciding;
use super::encoding::Encoding;
use super::generating::{CHAT_MAX_TOKENS, Generating};
use super::outcome::Answerer;
use crate::api::dialect::Defaults;
use crate::api::json::{self, Rest};
use crate::api::sampling::Given;
use crate::cli::args::Args;
use crate::cli::job_flags::{Format, Quotes};
use crate::cli::{encode, hints};
use crate::service::loading::Hashing;
use crate::service::registry::{ModelRegistry, ServedModel};

/// Rows read ahead, as a multiple of the batch: enough to keep it full while a long Generation holds up the output.
const READ_AHEAD: usize = 4;

pub struct Plan {
    pub answerer: Arc<dyn Answerer>,
    /// The base Model.
    pub model: Arc<ServedModel>,
    /// The base Model, or the adapter that answers by default.
    pub answering: Arc<ServedModel>,
    /// How many rows may be under way.
    pub ahead: usize,
    /// As [`settings`], for what only the loaded Model can tell.
    pub settings: Rest,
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
        "chat": args.chat, "logprobs": args.logprobs, "embed": args.embed, "classify": args.classify,
        "truncate": (args.embed || args.classify) && args.truncate,
        // As text, since the order of questions and options counts.
        "questions": args.questions.as_ref().map(|questions| questions.json.to_string()),
        "shard": args.job.shard, "encoding": args.job.encoding().map(|encoding| encoding.name()),
    });
    let mut settings = json::fields_of(&own)?;
    settings.extend(json::fields_of(&args.setting)?);
    settings.extend(json::fields_of(&args.sampling)?);
    settings.extend(json::fields_of(&args.vectors)?);
    // A switch that is off counts as absent.
    settings.values_mut().filter(|value| **value == false).for_each(|value| *value = Value::Null);
    Ok(settings)
}

impl Plan {
    /// Loads the Model. `created` is the journal's start time, if the job has a journal. `chosen_limit` is
    /// the `--max-tokens` that the job was begun with, which only a retry may override.
    pub fn new(
        args: &'static Args,
        format: Format,
        created: Option<u64>,
        chosen_limit: Option<usize>,
    ) -> Result<Self> {
        let mut setup = args.models.one(args.model_kind())?;
        let options = &mut setup.options;
        let ahead = match args.questions {
            // A few rows' Prompts fill every pass. With more, each question would queue behind all other rows,
            // and its state could leave the prefix cache meanwhile.
            Some(_) => (options.max_batch / 8).max(2),
            None => READ_AHEAD * options.max_batch,
        };
        let ahead = ahead.min(1 << 16);
        // Up to `ahead` more rows, and a few, are on their way between the threads.
        (options.max_queue, options.queue_timeout) = (2 * ahead + 4, None);
        let max_tokens = args.max_tokens.or(chosen_limit);
        let request = match args.chat {
            true => args.request("-")?.ceiling(max_tokens.or(Some(CHAT_MAX_TOKENS))),
            false => args.request("-")?.given(max_tokens, Request::max_tokens),
        };
        request.check_without_model(options)?;
        let max_tokens_limit = options.ceiling_limit;
        let mut is_hashed = created.is_some() || format == Format::Batch;
        if let Some(questions) = &args.questions {
            if format == Format::Batch {
                let message =
                    "--questions cannot be asked of a batch file, whose lines are requests";
                return Err(InferenceError::invalid("input", message));
            }
            options.drafts = Drafts::None;
            is_hashed |= questions.is_calibrated() || args.job.calibrate.is_some();
        }
        let models =
            ModelRegistry::load(setup, if is_hashed { Hashing::System } else { Hashing::None })?;
        let model = Arc::clone(models.first());
        let model_fingerprint = model.loaded()?.provenance.system_fingerprint.clone();
        if args.model_kind() != ModelKind::Generator {
            encode::check_flags(args, model.encoder()?)?;
            let settings =
                Rest::from_iter([("model_fingerprint".into(), model_fingerprint.into())]);
            return Ok(Self {
                answerer: Arc::new(Encoding { models, args }),
                answering: Arc::clone(&model),
                model,
                ahead,
                settings,
            });
        }

        let default_adapter = args.models.default_adapter();
        let answering = Arc::clone(models.find(default_adapter)?);
        let engine = answering.generator()?.clone();
        let chat = args.chat.then(|| args.setting.chat());
        check_every_row(&engine, request.clone(), chat.clone())?;
        if !args.chat && args.questions.is_none() && matches!(format, Format::Text | Format::Csv) {
            hints::if_it_could_chat(&engine, "");
        }
        let fingerprint = |adapter: &Arc<ServedModel>| {
            Ok((adapter.name.clone(), adapter.loaded()?.provenance.system_fingerprint.clone()))
        };
        let adapters: Vec<_> = models.all().skip(1).map(fingerprint).collect::<Result<_>>()?;
        let mut settings = json!({
            "model_fingerprint": model_fingerprint,
            "adapter_fingerprints": Some(adapters).filter(|adapters| !adapters.is_empty()),
            "lora": default_adapter,
            "max_tokens_limit": max_tokens_limit,
            "context_tokens": engine.max_sequence_length(),
        });
        if let Some(questions) = &args.questions {
            // Reports once a fault that every row would have.
            questions.decide(&answering, "-".into())?;
            settings["decision_fingerprint"] = engine.decision_fingerprint()?.into();
            let answerer = Arc::new(Deciding { model: Arc::clone(&answering), questions });
            return Ok(Self {
                answerer,
                model,
                answering,
                ahead,
                settings: json::fields_of(&settings)?,
            });
        }
        let openai_sampling = Some(args.sampling.clone());
        let answerer = Generating {
            models,
            args,
            defaults: Defaults { request, max_tokens, chat, openai_sampling },
            has_chosen_limit: chosen_limit.is_some(),
            is_repeatable: created.is_some(),
            created: created.unwrap_or_else(crate::api::clock::now),
        };
        Ok(Self {
            answerer: Arc::new(answerer),
            model,
            answering,
            ahead,
            settings: json::fields_of(&settings)?,
        })
    }
}

/// Reports once a fault that every row would have: a missing chat template, or a bad grammar.
fn check_every_row(engine: &Engine, request: Request, chat: Option<Chat>) -> Result<()> {
    let probe = request.given(chat.map(|chat| chat.message("user", "-")), Request::prompt);
    match engine.prepare(probe, 1).and_then(|prepared| block_on(prepared.compiled())) {
        Err(
            error @ InferenceError::InvalidInput {
                code: "no_chat_template" | "invalid_grammar",
                ..
            },
        ) => Err(error),
        _ => Ok(()),
    }
}
