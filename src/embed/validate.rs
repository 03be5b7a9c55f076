//! Encoding a request's texts and checking them against the Encoder, before the engine thread sees them.

use super::messages::Templated;
use super::request::{EncodeRequest, Inputs};
use crate::error::Remedy::Truncate;
use crate::error::{InferenceError, Result, require_within};
use crate::model::{EncoderInput, ModelKind, PoolingConfig};
use crate::runtime::EngineHandle;
use crate::text::Tokenizer;

const MOST_TEXTS: usize = 2048;

/// A template's output is tokenized whole, so the query is tokenized again for each document.
const MOST_REPEATED_BYTES: usize = 4 << 20;

/// The most bytes that are read of a text, for each Token that it may have, and in any case. Whitespace and
/// unknown words have few Tokens or none, so a text's bytes alone do not say that it is too long.
const BYTES_A_TOKEN: usize = 64;
const LEAST_READ: usize = 128 << 10;

/// A text's Tokens. Of a very long text only the start is encoded, which is more than the Model can take.
struct Encoded {
    /// As much of the text as was read.
    text: String,
    ids: Vec<u32>,
    /// About how many Tokens the whole text has, if `ids` are only its start.
    estimate: Option<usize>,
}

impl Encoded {
    fn length(&self) -> usize {
        self.estimate.unwrap_or(self.ids.len())
    }
}

/// What one request's inputs have in common.
struct Shaping<'a> {
    tokenizer: &'a Tokenizer,
    config: &'a PoolingConfig,
    vocabulary: usize,
    /// The request's field that holds the inputs.
    field: &'static str,
    truncation: Option<usize>,
    /// How many special Tokens each input gets, or how many Tokens the `template` adds.
    special: usize,
    template: Option<Templated<'a>>,
}

pub(super) fn check(
    request: &EncodeRequest,
    engine: &EngineHandle,
    config: &PoolingConfig,
) -> Result<Vec<EncoderInput>> {
    let (field, count) = match &request.inputs {
        Inputs::Texts(texts) => ("input", texts.len()),
        Inputs::Tokens(lists) => ("input", lists.len()),
        Inputs::Pairs { documents, .. } => ("documents", documents.len()),
    };
    let (kind, own) = (request.kind, config.kind);
    if !config.serves(kind) {
        let message = format!("the Model is {}, not {}", own.with_article(), kind.with_article());
        return Err(InferenceError::refused(Some("model"), "wrong_model_kind", message));
    }
    if count > MOST_TEXTS {
        let message =
            format!("{field} has {count} texts, but may have {MOST_TEXTS}: split the request");
        return Err(InferenceError::invalid(field, message));
    }
    require_within("dimensions", request.dimensions.unwrap_or(1), 1..=config.dimensions)?;
    let (tokenizer, vocabulary) = (engine.tokenizer(), engine.vocabulary_size());
    let (has_pairs, classifies) = (kind == ModelKind::Reranker, kind == ModelKind::Classifier);
    let special = tokenizer.frame(&[], has_pairs.then_some(&[]))?.0.len();
    let mut shaping = Shaping {
        tokenizer,
        config,
        vocabulary,
        field,
        truncation: request.truncation,
        special,
        template: None,
    };
    // transformers' pipeline classifies the text alone.
    let mut prompt = if classifies && request.prompt_name.is_none() {
        ""
    } else {
        shaping.prompt(request.prompt_name.as_ref())?
    };
    if let Some(format) = &config.input.messages
        && !classifies
        && !matches!(request.inputs, Inputs::Tokens(_))
    {
        let instruction =
            shaping.encode("", request.instruction.as_deref().unwrap_or(prompt), "instruction")?;
        let template = Templated::new(tokenizer, format, &instruction.text, has_pairs)?;
        if template.overhead >= config.input.longest {
            let problem = "the instruction and the Model's template leave no room for a text: shorten the instruction";
            return Err(InferenceError::too_long(
                "instruction",
                problem.into(),
                config.input.longest,
            ));
        }
        let query = if let Inputs::Pairs { query, .. } = &request.inputs { query.len() } else { 0 };
        if (query + instruction.text.len()) * count > MOST_REPEATED_BYTES {
            let message = format!(
                "the query and the instruction, once for each of {count} texts, are over {} MiB: split the request",
                MOST_REPEATED_BYTES >> 20
            );
            return Err(InferenceError::invalid(field, message));
        }
        (prompt, shaping.special, shaping.template) = ("", template.overhead, Some(template));
    }
    if let Some(asked) = request.truncation.filter(|&asked| asked <= shaping.special) {
        let message = format!(
            "truncate_prompt_tokens must be over the {} special Tokens, not {asked}",
            shaping.special
        );
        return Err(InferenceError::invalid("truncate_prompt_tokens", message));
    }
    match &request.inputs {
        Inputs::Texts(texts) => shaping.texts(prompt, texts),
        Inputs::Tokens(_) if request.prompt_name.is_some() => {
            Err(InferenceError::invalid("prompt_name", "prompt_name needs text, not Token ids"))
        }
        Inputs::Tokens(lists) => shaping.tokens(lists),
        Inputs::Pairs { query, documents } => shaping.pairs(prompt, query, documents),
    }
}

impl<'a> Shaping<'a> {
    fn prompt(&self, name: Option<&String>) -> Result<&'a str> {
        let PoolingConfig { prompts, default_prompt, .. } = self.config;
        let Some(name) = name.or(default_prompt.as_ref()) else { return Ok("") };
        prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = Vec::from_iter(prompts.keys().map(String::as_str)).join(", ");
            let known = if known.is_empty() { "none" } else { &known };
            let message = format!(
                "prompt_name \"{name:.60}\" is not among the Model's prompts: it has {known}"
            );
            InferenceError::invalid("prompt_name", message)
        })
    }

    fn texts(&self, prompt: &str, texts: &[String]) -> Result<Vec<EncoderInput>> {
        let Self { tokenizer, config, .. } = self;
        let mut skipped = 0;
        if !prompt.is_empty() && !config.pools_prompt {
            let ids = tokenizer.encode(prompt, true)?;
            skipped =
                ids.len() - usize::from(ids.last().is_some_and(|&id| tokenizer.is_special(id)));
        }
        let shape = |(index, text): (usize, &String)| {
            let input = self.fit(index, &self.encode(prompt, text, &self.place(index))?, None)?;
            Ok(EncoderInput { skipped: skipped.min(input.ids.len() - 1), ..input })
        };
        texts.iter().enumerate().map(shape).collect()
    }

    /// Another Tokenizer's ids would give a wrong vector. They are recognised by lacking this Tokenizer's special Tokens.
    fn tokens(&self, lists: &[Vec<u32>]) -> Result<Vec<EncoderInput>> {
        let (frame, _) = self.tokenizer.frame(&[u32::MAX], None)?;
        let mut sides = frame.split(|&id| id == u32::MAX);
        let (before, after) = (sides.next().unwrap_or_default(), sides.next().unwrap_or_default());
        let shape = |(index, ids): (usize, &Vec<u32>)| {
            let vocabulary = self.vocabulary;
            let inner = ids.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
            match inner.filter(|inner| inner.iter().all(|&id| (id as usize) < vocabulary)) {
                Some(ids) => self.fit(
                    index,
                    &Encoded { text: String::new(), ids: ids.into(), estimate: None },
                    None,
                ),
                None => Err(InferenceError::invalid(
                    self.field,
                    format!(
                        "{} is not this Model's Token ids, which lie below {vocabulary}, between {before:?} and \
                     {after:?}: send text. LangChain's OpenAIEmbeddings sends tiktoken's ids unless it has \
                     check_embedding_ctx_length=False",
                        self.place(index)
                    ),
                )),
            }
        };
        lists.iter().enumerate().map(shape).collect()
    }

    fn pairs(&self, prompt: &str, query: &str, documents: &[String]) -> Result<Vec<EncoderInput>> {
        let query = self.encode(prompt, query, "query")?;
        let shape = |(index, document): (usize, &String)| {
            self.fit(index, &query, Some(&self.encode("", document, &self.place(index))?))
        };
        documents.iter().enumerate().map(shape).collect()
    }

    fn place(&self, index: usize) -> String {
        format!("{}[{index}]", self.field)
    }

    fn encode(&self, prompt: &str, text: &str, place: &str) -> Result<Encoded> {
        let (mut text, longest) = ([prompt, text].concat(), self.config.input.longest);
        let most = LEAST_READ.max(BYTES_A_TOKEN * longest);
        let (ids, read) = self.tokenizer.encode_start(&text, longest, most)?;
        if read < text.len() && ids.len() < longest {
            let message = format!(
                "{place} has hardly a Token in its first {most} bytes: remove its padding, or split it"
            );
            return Err(InferenceError::invalid(place.split('[').next().unwrap_or(place), message));
        }
        let estimate = (read < text.len()).then(|| ids.len() * text.len() / read);
        text.truncate(read);
        Ok(Encoded { text, ids, estimate })
    }

    /// The most Tokens that an input is left with.
    fn limit(&self) -> usize {
        self.truncation.unwrap_or(usize::MAX).min(self.config.input.longest)
    }

    fn too_long(
        &self,
        index: usize,
        length: usize,
        (first, second): (&Encoded, Option<&Encoded>),
    ) -> InferenceError {
        let about =
            first.estimate.or(second.and_then(|text| text.estimate)).map_or("", |_| "about ");
        let with = if second.is_some() { " with the query" } else { "" };
        let problem = format!(
            "{} has {about}{length} Tokens{with}: split it, or have its end cut off ({Truncate})",
            self.place(index)
        );
        InferenceError::too_long(self.field, problem, self.config.input.longest)
    }

    /// Of a pair without a template, the longer text is cut first, as in transformers.
    fn fit(&self, index: usize, first: &Encoded, second: Option<&Encoded>) -> Result<EncoderInput> {
        let Self { tokenizer, config, vocabulary, .. } = self;
        let (a, b, room) =
            (first.length(), second.map_or(0, Encoded::length), self.limit() - self.special);
        let (whole, shorter) = (a + b + self.special, a.min(b).min(room / 2));
        let longer = a.max(b).min(room - shorter);
        let (a, b) = if a > b { (longer, shorter) } else { (shorter, longer) };
        let (ids, segments) = match &self.template {
            None if whole > self.limit() && self.truncation.is_none() => {
                return Err(self.too_long(index, whole, (first, second)));
            }
            None => tokenizer.frame(&first.ids[..a], second.map(|text| &text.ids[..b]))?,
            Some(template) => {
                // The document is cut, as in sentence-transformers, but a query must leave it an eighth of the room.
                let a = first.length().min(room - b.min(room / 8));
                // Tokens can merge where a text meets the template, so only the rendered whole has the true length.
                let is_cut = second.is_some() && a < first.length() && self.truncation.is_some();
                let text = if is_cut { &tokenizer.decode(&first.ids[..a])? } else { &first.text };
                let mut ids = template.encode(text, second.map(|document| &*document.text))?;
                if ids.len() > self.limit() && self.truncation.is_none() {
                    let is_whole = first.estimate.is_none()
                        && second.is_none_or(|text| text.estimate.is_none());
                    return Err(self.too_long(
                        index,
                        if is_whole { ids.len() } else { whole },
                        (first, second),
                    ));
                }
                template.truncate(&mut ids, self.limit());
                (ids, Vec::new())
            }
        };
        let problem = match ids.iter().find(|&&id| id as usize >= *vocabulary) {
            Some(id) => format!("holds Token {id}, but the Model has only {vocabulary} embeddings"),
            None if ids.is_empty() => "has no Tokens".into(),
            None if !config.input.has_segments || segments.is_empty() => {
                return Ok(EncoderInput { segments: vec![0; ids.len()], ids, skipped: 0 });
            }
            None => return Ok(EncoderInput { ids, segments, skipped: 0 }),
        };
        Err(InferenceError::invalid(self.field, format!("{} {problem}", self.place(index))))
    }
}
